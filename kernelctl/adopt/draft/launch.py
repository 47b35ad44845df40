"""This module drafts a kernel's grid, block and shared memory: from the source's own launch, or else by convention."""

import ast
from collections.abc import Iterator
from contextlib import suppress

from kernelctl.adopt.cuda.expressions import Untranslatable, constant, translate, without_casts
from kernelctl.adopt.cuda.launches import Use
from kernelctl.adopt.cuda.pointers import KernelBody
from kernelctl.adopt.cuda.signature import DTYPES, CudaSignature
from kernelctl.adopt.cuda.source import CudaSource
from kernelctl.adopt.cuda.structs import is_variable
from kernelctl.adopt.cuda.tokens import Tokens, split, text_of
from kernelctl.adopt.draft.arguments import Arguments
from kernelctl.adopt.draft.tunables import BLOCK_EXTENT, Tunable, Tunables, evaluate
from kernelctl.spec import dtypes

_AXES = "xyz"
_THREADS = (256, 128, 512, 1024)
_SIDE = 16
_SHARED_GUESS = "16384"


class Launch:
    """A `Launch` is a draft's launch keys. It adds the params and the sizes that they turn out to need."""

    def __init__(
        self, source: CudaSource, kernel: CudaSignature, body: KernelBody, tunables: Tunables, arguments: Arguments
    ) -> None:
        self._source, self._body, self._tunables, self._arguments = source, body, tunables, arguments
        self._kernel = kernel
        self._use = next((use for use in tunables.uses if use.configuration), Use([], [], [], []))
        self._names = {name: name for name in tunables.params} | tunables.aliases
        self._names |= {"".join(key): size for key, size in arguments.size_passed_as.items() if is_variable(key)}
        self._own_sizes: list[str] = []  # of the launcher, that no argument is known to be
        self._block_names: list[str] = []  # of the launcher, that have become params
        self._part = ""  # being translated, which decides what an unknown name becomes
        bounds = split(source.lex(kernel.launch_bounds or ""))
        self._most_threads = self._translated(bounds[0]) if bounds else None
        cluster = [self._translated(extent) for extent in split(source.lex(kernel.cluster or ""))]
        self.cluster = [ast.unparse(extent) for extent in cluster if extent]

        grid, block, shared = [*self._use.configuration, None, None, None][:3]
        self.block = self._extents("block", block)
        self.grid = self._extents("grid", grid) if self.block else []
        self.is_from_source = bool(self.grid)
        self.block = self._tied_to_param(self.block) or self._usual_block()
        self.grid = self.grid or list(self._usual_grid())
        self.shared = "".join(self._extents("shared", shared)[:1]).removeprefix("0")
        self.is_shared_guessed = not self.shared and body.has("extern", "__shared__")
        self.shared = _SHARED_GUESS if self.is_shared_guessed else self.shared
        self._part = ""
        conditions = filter(None, map(self._translated, self._use.assertions()))
        self.require = [
            ast.unparse(each) for each in conditions if any(isinstance(n, ast.Name) for n in ast.walk(each))
        ]

    def possible_twins(self, size: str) -> list[str]:
        """Return the arguments' sizes that a size of the launch's own may equal, though the source does not show it."""
        return self._arguments.untraced if size in self._own_sizes else []

    def _extents(self, part: str, tokens: Tokens | None) -> list[str]:
        """Return a `dim3` or an integer of the source's launch as extents, or none if it cannot be translated."""
        self._part = part
        trees = [self._translated(each) for each in self._dimensions(tokens)] if tokens else []
        extents = [ast.unparse(tree) for tree in trees if tree] if all(trees) else []
        while len(extents) > 1 and extents[-1] == "1":
            extents.pop()
        return extents

    def _dimensions(self, tokens: Tokens) -> list[Tokens]:
        """Return the three extents of a `dim3`, or the one of anything else."""
        name = tokens[0] if len(tokens) == 1 and tokens[0] not in self._names else ""
        value = (name and self._use.definition(name)) or tokens
        if value[0] not in ("dim3", "{"):
            return [tokens]
        given = [*split(value[2 if value[0] == "dim3" else 1 : -1]), ["1"], ["1"], ["1"]]
        return [(name and self._use.definition(f"{name}.{axis}")) or given[i] for i, axis in enumerate(_AXES)]

    def _translated(self, tokens: Tokens) -> ast.expr | None:
        with suppress(Untranslatable, RecursionError):
            return self._translate(tokens)
        return None

    def _translate(self, tokens: Tokens) -> ast.expr:
        if size := self._arguments.size_passed_as.get(tuple(without_casts(tokens))):
            return ast.Name(size)
        return translate(self._source.expanded(tokens, self._names), self._resolve)

    def _resolve(self, name: str) -> ast.expr:
        """Return the value of a name in the launcher. One that it is given becomes a param or a problem size."""
        variable, _, member = name.partition(".")
        if name in self._names:
            return ast.Name(self._names[name])
        if name.startswith("sizeof("):
            return self._size_of(name[len("sizeof(") : -1])
        if member:
            extents = self._dimensions([variable])
            if member not in tuple(_AXES) or len(extents) == 1:
                raise Untranslatable
            return self._translate(extents[_AXES.index(member)])
        definition = self._use.definition(name) or self._source.definition(name)
        tree = self._translated(definition) if definition else None
        threads = tree and constant(tree)
        is_tunable = self._part == "block" and BLOCK_EXTENT.fullmatch(name) and self._body.has("blockDim")
        if tree and not (threads and is_tunable and self._use.definition(name)):
            return tree
        if self._part == "block":
            named = None if self._block_names else self._block_param("x")
            self._names[name] = named or self._add_block_param(name, threads or self._usual_extent(name))
            self._block_names.append(name)
        elif self._part == "grid" or (self._part and not definition):
            self._names[name] = self._arguments.add_size(name)
            self._own_sizes.append(self._names[name])
        else:
            raise Untranslatable
        return ast.Name(self._names[name])

    def _usual_extent(self, name: str) -> int:
        """Return a value for a name in the block: a whole block's threads, or a side if the block has several."""
        extents = [text_of(each) for each in self._dimensions(self._use.configuration[1]) if each != ["1"]]
        return _SIDE if (len(extents) > 1 and name in extents) or "sqrt" in name else _THREADS[0]

    def _size_of(self, spelled: str) -> ast.expr:
        spelled = self._tunables.types.get(spelled, spelled)
        known = self._source.type_named(spelled)
        if (dtype := DTYPES.get(known.type if known else spelled)) in dtypes.DTYPES:
            return ast.Constant(dtypes.DTYPES[dtype].size)
        name, *rest = self._source.lex(spelled) or [""]
        if self._part != "shared" or not self._source.type_named(name):
            raise Untranslatable
        # The compiler measures a struct, which is named from outside the kernel's namespace.
        scope = self._kernel.name.removesuffix(self._kernel.short_name) * self._source.declares_beside(
            self._kernel, name
        )
        return ast.Name(f"sizeof({scope}{text_of([name, *map(self._in_type, rest)])})")

    def _in_type(self, word: str) -> str:
        """Return a word of a type as the manifest writes it: a param in braces, and a constant as its value."""
        if self._names.get(word) in self._tunables.params:
            return f"{{{self._names[word]}}}"
        value = evaluate([word], self._source, self._use) if word.isidentifier() else None
        return self._tunables.types.get(word, word) if value is None else str(value)

    def _block_param(self, axis: str) -> str | None:
        """Return the param that `__launch_bounds__` or its own name makes the block's extent on an axis."""
        if axis == "x" and isinstance(self._most_threads, ast.Name):
            return self._most_threads.id
        found = {name: match for name in self._tunables.params if (match := BLOCK_EXTENT.fullmatch(name))}
        return next((name for name, match in found.items() if (match["axis"] or "x").lower() == axis), None)

    def _add_block_param(self, name: str, default: int) -> str:
        most = (self._most_threads and constant(self._most_threads)) or max(_THREADS)
        others = _THREADS if default >= 64 else (default // 2 or 1, 2 * default)
        values = [each for each in dict.fromkeys([min(default, most), *others]) if each <= most]
        self._tunables.params[name := self._arguments.unique_name(name)] = Tunable(values, "runtime")
        return name

    def _tied_to_param(self, block: list[str]) -> list[str]:
        """Return the block, with the param in place of a number that a launch such as `f<256><<<n, 256>>>` repeats."""
        param = self._block_param("x")
        return [param] if param and block == [str(self._tunables.params[param].values[0])] else block

    def _usual_block(self) -> list[str]:
        named = [param for axis in _AXES if (param := self._block_param(axis))]
        if named:
            return named
        if self._most_threads:
            return [ast.unparse(self._most_threads)]
        if self._body.has("threadIdx", ".", "y"):
            return [str(_SIDE)] * 2
        return [self._add_block_param("THREADS", _THREADS[0]) if self._body.has("blockDim") else str(_THREADS[0])]

    def _usual_grid(self) -> Iterator[str]:
        """Yield extents that give each thread one element, or one tile under Kernel Tuner's names."""
        arguments = self._arguments
        sizes = list(arguments.sizes) or [arguments.add_size("n")]
        used = [axis for axis in _AXES if axis == "x" or self._body.has("blockIdx", ".", axis)]
        for index, axis in enumerate(_AXES[: _AXES.index(used[-1]) + 1]):
            tile = [name for name in self._tunables.params if name.lower() == f"tile_size_{axis}"]
            step = " * ".join([*self.block[index : index + 1], *tile])
            if self._body.has("=", "blockIdx", ".", axis, ";") or not step:
                yield arguments.add_size(f"blocks_{axis}", None if axis == "x" else 1)
            else:
                yield f"cdiv({sizes[min(index, len(sizes) - 1)]}, {step})"
