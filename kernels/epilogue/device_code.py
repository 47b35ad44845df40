"""This module writes an epilogue as the CUDA header that include/fused builds on."""

from kernelctl.kernels.epilogue.language import HALVES, Epilogue, Term

Inputs = dict[str, tuple[str, str]]  # each one's form and element type
Outputs = dict[str, str]  # each one's element type

# These use the hardware's approximations unless an output is fp32. See include/fused/operations.cuh.
_HAVE_FAST_FORMS = {"div", "exp", "log", "sigmoid", "silu", "gelu", "gelu_tanh"}

# For a peer that is a GEMM and then an elementwise kernel. Its sums have eight times our error, as any peer's may,
# and then pass through memory in the GEMM's type, which moves each by up to half a unit in its last place.
_SUM_OF_PEERS = """\
#ifdef ROUNDED_SUMS
{0} = {0}.widened(0, 7 * ({0}.high - {0}.low) / 2);
{0} = {0}.widened(sizeof(dtype) == 4 ? 0 : is_same<dtype, f16> ? 0x1p-11 : 0x1p-8);
#endif"""


def device_code(epilogue: Epilogue, inputs: Inputs, outputs: Outputs) -> str:
    """Return the header, whose one function template the kernels run on floats and the reference on intervals.

    None of the user's names appear in it.
    """
    lines: dict[str, str] = {}
    # A stacked input is the last, and gives a value for each half.
    slots = [f"in{i}" for i in range(len(inputs))]
    if epilogue.stacked:
        slots[-1:] = [f"{slots[-1]}.from(0)", f"{slots[-1]}.from(n)"]
    sums = [f"acc.{half}" for half in HALVES] if epilogue.is_gated else ["acc"]

    def emit(term: Term) -> str:
        if term.op in HALVES:
            bias = f"in[{len(inputs) - 1 + HALVES.index(term.op)}]"
            return f"op::add_(acc.{term.op}, {bias})" if epilogue.stacked else f"acc.{term.op}"
        if term.op in ("acc", "input"):
            return "acc" if term.op == "acc" else f"in[{list(epilogue.inputs).index(term.value)}]"
        function = f"op::{term.op}_{'<PRECISE>' if term.op in _HAVE_FAST_FORMS else ''}"
        code = f"{function}({', '.join(map(emit, term.args))})" if term.args else f"V(float({term.value}))"
        return lines.setdefault(code, f"t{len(lines)}")

    results = [f"out[{index}] = {emit(each.term)};" for index, each in enumerate(epilogue.outputs.values())]
    types = [f"{form.title()}<{dtype}>" for form, dtype in inputs.values()]
    narrow = [f"(sizeof({dtype}) == 2)" for form, dtype in inputs.values() if form == "matrix"]
    members = [f"{each} in{i};" for i, each in enumerate(types)]
    members += [f"Sink<{dtype}> out{i};" for i, dtype in enumerate(outputs.values())]
    return "\n".join(
        [
            "template <template <class> class Sink>",
            "struct Expression {",
            f"static constexpr int INPUTS = {len(slots)}, OUTPUTS = {len(outputs)};",
            f"static constexpr int WORDS = {' + '.join(f'{each}::WORDS' for each in types) or 0};",
            f"static constexpr int NARROW_MATRICES = {' + '.join(narrow) or 0};",
            f"static constexpr bool FIRST_IS_D = {str(next(iter(epilogue.outputs.values())).dtype is None).lower()};",
            f"enum : bool {{ PRECISE = {' || '.join(f'sizeof({dtype}) == 4' for dtype in outputs.values())} }};",
            "int m, n;",
            *members,
            "template <class F> KC_DEVICE void each_input(F f) const {",
            *(f"f({i}, {slot});" for i, slot in enumerate(slots)),
            "}",
            "template <class F> KC_DEVICE void each_output(F f) const {",
            *(f"f({i}, out{i});" for i in range(len(outputs))),
            "}",
            "template <class V>",
            f"static KC_DEVICE void compute({'Halves<V>' if epilogue.is_gated else 'V'} acc, const V* in, V* out) {{",
            *map(_SUM_OF_PEERS.format, sums),
            *(f"const V {name} = {code};" for code, name in lines.items()),
            *results,
            "}",
            "};\n",
        ]
    )
