"""An epilogue as CUDA: the header that include/fused builds on."""

from kernelctl.kernels.epilogue.language import Epilogue, Term

Inputs = dict[str, tuple[str, str]]  # each one's form and element type
Outputs = dict[str, str]  # each one's element type


def device_code(epilogue: Epilogue, inputs: Inputs, outputs: Outputs) -> str:
    """One function template, which the kernels run on floats and the reference on intervals. No name is the user's."""
    lines: dict[str, str] = {}

    def emit(term: Term) -> str:
        if term.op in ("acc", "input"):
            return "acc" if term.op == "acc" else f"in[{list(inputs).index(term.value)}]"
        code = f"op::{term.op}_({', '.join(map(emit, term.args))})" if term.args else f"V(float({term.value}))"
        return lines.setdefault(code, f"t{len(lines)}")

    def c_type(dtype: str) -> str:
        return "float" if dtype == "f32" else dtype

    results = [f"out[{index}] = {emit(each.term)};" for index, each in enumerate(epilogue.outputs.values())]
    members = [f"{form.title()}<{c_type(dtype)}> in{i};" for i, (form, dtype) in enumerate(inputs.values())]
    members += [f"Sink<{c_type(dtype)}> out{i};" for i, dtype in enumerate(outputs.values())]
    return "\n".join(
        [
            "template <template <class> class Sink>",
            "struct Expression {",
            f"static constexpr int INPUTS = {len(inputs)}, OUTPUTS = {len(outputs)};",
            f"static constexpr bool FIRST_IS_D = {str('d' in outputs).lower()};",
            "int m, n;",
            *members,
            "template <class F> KC_DEVICE void each_input(F f) const {",
            *(f"f({i}, in{i});" for i in range(len(inputs))),
            "}",
            "template <class F> KC_DEVICE void each_output(F f) const {",
            *(f"f({i}, out{i});" for i in range(len(outputs))),
            "}",
            "template <class V> static KC_DEVICE void compute(V acc, const V* in, V* out) {",
            *(f"const V {name} = {code};" for code, name in lines.items()),
            *results,
            "}",
            "};\n",
        ]
    )
