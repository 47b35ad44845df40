"""This module flattens a manifest, by writing out its `extends`, shared `let`s, named rules and named structs.

The reader, the `specialize` hook and bundles see only the flat form. Each part of it keeps the file and the key where
it was written, for error messages.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from kernelctl.errors import unknown
from kernelctl.spec.document import IDENTIFIER, DocValue, match
from kernelctl.spec.expr.parser import MAX_CHARACTERS, names_in, replace_names
from kernelctl.spec.manifest.assembled import assemble_list, assemble_mapping, keys_of, parts_of
from kernelctl.spec.manifest.definitions import DEFINITION_KEYS, read_definitions
from kernelctl.spec.manifest.interface import DEVICE_NAMES
from kernelctl.spec.manifest.named_structs import StructExpander

MAX_DEPTH = 25  # of a chain of `extends`, or of `let`s that use each other
MAX_ADDED = 500_000  # characters that flattening may add to a manifest

_MERGED_KEYS = ("let", "defines", "tensor_maps")  # `extends` merges these by name, and replaces all others
_BEFORE_SHAPE = re.compile(r"\s*(in|out|inout)\s+\w+\s*\[", re.IGNORECASE)  # in a tensor's `in f32[m, n]`
_REFERENCES = ("reference", "peer_reference")

# Where expressions lie in the kernel's interface, and in a variant. "*" is any key or element.
_IN_INTERFACE = ["problem.*.default", "tensors.*", "tensors.*.type", "tensors.*.strides", "tensors.*.fill"]
_IN_INTERFACE += ["tensors.*.when", "tensors.*.inside.offset", "work.*"]
_IN_INTERFACE += ["tolerance.relative", "tolerance.of_scale", "tolerance.*.*"]
_IN_LAUNCH = ["grid", "block", "cluster", "shared", "args", "when"]
_IN_VARIANT = ["let.*", "cost", "summation.when", "defines.*.value", "workspaces.*.bytes", *_IN_LAUNCH]
_IN_VARIANT += [f"launches.*.{key}" for key in _IN_LAUNCH]
_IN_VARIANT += [f"tensor_maps.*.{key}" for key in ("box", "swizzle", "shape", "strides")]


def expand(document: DocValue, folder: Path | None) -> DocValue:
    """Return the flat form of a manifest. One that is flat already is returned as it is.

    Fragments are looked for in `folder`.
    """
    fields = keys_of(document)
    uses = [*(fields[key] for key in DEFINITION_KEYS if key in fields), *_uses_of_extends(fields)]
    if not uses:
        return document
    if "format" in fields and fields["format"].integer(1) < 2:
        raise uses[0].error("this key needs `format: 2`")
    return _Expander(document, folder).flat_manifest()


class _Expander:
    def __init__(self, document: DocValue, folder: Path | None) -> None:
        self._document, self._fields = document, keys_of(document)
        self._shared = read_definitions(document, folder)
        self._added = 0
        self._interface_names = {
            name for key in ("problem", "tensors", "scalars") for name in _names(self._fields, key)
        }
        variants = self._fields["variants"].named().values() if "variants" in self._fields else ()
        self._params = {name for item in variants for name in _names(keys_of(item), "params")}
        for name in _names(self._fields, "let"):
            if name in self._interface_names:
                raise self._shared.lets[name].error(f"the name {name!r} is already in use")

    def flat_manifest(self) -> DocValue:
        fields = {key: item for key, item in self._fields.items() if key not in DEFINITION_KEYS}
        if "tensors" in fields:
            fields["tensors"] = assemble_mapping(fields["tensors"], self._extended(fields["tensors"].named(), "tensor"))
        if "require" in fields:
            rules = self._rules(fields["require"], self._interface_names).elements()
            fields["require"] = assemble_list(fields["require"], [_on_condition(each, self._inline) for each in rules])
        references = {key: fields[key] for key in _REFERENCES if key in fields}
        for key, item in self._extended(references, "reference").items():
            fields[key] = self._variant(item) if isinstance(item.value, dict) else item
        if "variants" in fields:
            variants = self._extended(fields["variants"].named(), "variant")
            fields["variants"] = assemble_mapping(
                fields["variants"], {name: self._variant(item) for name, item in variants.items()}
            )
        flat = assemble_mapping(self._document, fields)
        for path in _IN_INTERFACE:
            is_shape = path in ("tensors.*", "tensors.*.type")  # where partial sums use params
            flat = _rewrite(flat, path, partial(self._inline, params=self._params if is_shape else ()))
        return flat

    def _extended(self, siblings: Mapping[str, DocValue], what: str) -> dict[str, DocValue]:
        """Return the entries of one mapping, each with what it inherits from the sibling that it extends."""
        done: dict[str, DocValue] = {}

        def resolve(name: str, chain: tuple[str, ...]) -> DocValue:
            item = siblings[name]
            if name in done or (link := _extends(item)) is None:
                return done.get(name, item)
            parent = link.choice(siblings, what)
            if parent in chain:
                raise link.error(f"{parent} extends itself: {' -> '.join([*chain[chain.index(parent) :], parent])}")
            if len(chain) > MAX_DEPTH:
                raise link.error(f"`extends` is nested deeper than the limit of {MAX_DEPTH}")
            base = resolve(parent, (*chain, parent))
            if what == "tensor" and isinstance(base.value, str):
                base = assemble_mapping(base, {"type": base})
            if not isinstance(base.value, dict):
                raise link.error(f"{parent} has no keys to inherit")
            self._count(link, base.value)
            done[name] = assemble_mapping(item, _inherit(keys_of(base), keys_of(item)))
            return done[name]

        return {name: resolve(name, (name,)) for name in siblings}

    def _variant(self, item: DocValue) -> DocValue:
        """Return a variant or a CUDA reference with its rules and structs written out, and the `let`s that it uses."""
        fields = keys_of(item)
        own_names = self._interface_names.union(
            *(_names(fields, key) for key in ("params", "let", "workspaces", "tensor_maps"))
        )
        if "tensor_maps" in fields:
            maps = self._extended(fields["tensor_maps"].named(), "tensor map")
            fields["tensor_maps"] = assemble_mapping(fields["tensor_maps"], maps)
        rules = {key: self._rules(fields[key], own_names) for key in ("require", "consider") if key in fields}
        variant = assemble_mapping(item, fields | rules)
        if self._shared.structs:
            for path in ("args", "launches.*.args"):
                variant = _rewrite(variant, path, StructExpander(self._shared.structs, self._count).flat_args)

        expressions = [each for path in _IN_VARIANT for each in _find(variant, path)]
        expressions += [_condition(rule) for each in rules.values() for rule in each.elements()]
        if not (lets := self._lets_used_by(expressions, own_names)):
            return variant
        own = fields.get("let", item.child("let", None))
        return assemble_mapping(item, keys_of(variant) | {"let": assemble_mapping(own, lets | parts_of(own))})

    def _rules(self, item: DocValue, own_names: Collection[str]) -> DocValue:
        """Return a list of rules with the named ones written out. A lone name may also be a condition of its own."""
        rules, named = [], self._shared.rules
        for element in item.elements():
            name = element.value.strip() if isinstance(element.value, str) else ""
            is_value = name in own_names or name in self._shared.lets or name in DEVICE_NAMES
            if name in named and is_value:
                raise element.error(f"{name!r} names both a rule and a value; rename one of them")
            if name in named:
                self._count(element, named[name].value)
            elif named and IDENTIFIER.fullmatch(name) and not is_value:
                raise element.error(unknown("rule", name, named))
            rules.append(named.get(name, element))
        return assemble_list(item, rules)

    def _lets_used_by(self, expressions: list[DocValue], own_names: Collection[str]) -> dict[str, DocValue]:
        """Return the shared `let`s that the expressions need. The others may use params that this variant lacks."""
        used: dict[str, DocValue] = {}
        while expressions:
            item = expressions.pop()
            for name in names_in(item):
                if name in self._shared.lets and name not in own_names and name not in used:
                    used[name] = self._shared.lets[name]
                    self._count(item, used[name].value)
                    expressions.append(used[name])
        return used

    def _inline(self, item: DocValue, chain: tuple[str, ...] = (), params: Collection[str] = ()) -> DocValue:
        """Return an expression from outside the variants, with each shared one replaced by its text."""
        if isinstance(item.value, list):
            return assemble_list(item, [self._inline(each) for each in item.elements()])
        if not isinstance(item.value, str) or ".py:" in item.value:
            return item

        def text_of(name: str) -> str:
            if name in self._interface_names or name not in self._shared.lets:
                if chain and name not in self._interface_names and name not in params:
                    known = sorted({*self._interface_names, *self._shared.lets})
                    raise item.error(f"used outside a variant, it cannot have an {unknown('name', name, known)}")
                return name
            let = self._shared.lets[name]
            if name in chain:
                raise let.error(f"{name} is defined in terms of itself")
            if len(chain) >= MAX_DEPTH:
                raise let.error(f"`let`s are nested deeper than the limit of {MAX_DEPTH}")
            text = f"({self._inline(let, (*chain, name), params).value})"
            if len(text) > MAX_CHARACTERS:
                raise let.error(f"written out, it is longer than the limit of {MAX_CHARACTERS} characters")
            self._count(item, text)
            return text

        start = found.end() if (found := _BEFORE_SHAPE.match(item.value)) else 0
        return item.holding(item.value[:start] + replace_names(item.holding(item.value[start:]), text_of).value)

    def _count(self, place: DocValue, copied: object) -> None:
        self._added += len(str(copied))
        if self._added > MAX_ADDED:
            raise place.error(f"written out, the manifest grows past the limit of {MAX_ADDED:,} characters")


def _inherit(base: dict[Any, DocValue], own: dict[Any, DocValue]) -> dict[Any, DocValue]:
    """Return the keys of something that extends `base`."""
    merged = base | own
    for key in _MERGED_KEYS:
        if key in base and key in own:
            merged[key] = assemble_mapping(own[key], parts_of(base[key]) | parts_of(own[key]))
    return {key: item for key, item in merged.items() if key != "extends"}


def _extends(item: DocValue) -> DocValue | None:
    return keys_of(item).get("extends") if isinstance(item.value, dict) else None


def _uses_of_extends(fields: Mapping[str, DocValue]) -> Iterator[DocValue]:
    paths = {"tensors": ["*"], "variants": ["*", "*.tensor_maps.*"]}
    places = [each for key in paths if key in fields for path in paths[key] for each in _find(fields[key], path)]
    places += [fields[key] for key in _REFERENCES if key in fields]
    return (link for item in places if (link := _extends(item)))


def _names(fields: Mapping[str, DocValue], key: str) -> list[str]:
    return list(fields[key].named()) if key in fields else []


def _condition(rule: DocValue) -> DocValue:
    """Return the condition of a rule, which stands alone or as `condition: message`."""
    return rule.holding(next(iter(rule.value))) if isinstance(rule.value, dict) and len(rule.value) == 1 else rule


def _on_condition(rule: DocValue, change: Callable[[DocValue], DocValue]) -> DocValue:
    """Return a rule with its condition changed."""
    if (condition := _condition(rule)) is rule:
        return change(rule)
    return rule.holding({change(condition).value: rule.value[condition.value]})


def _steps(item: DocValue, step: str) -> dict[Any, DocValue]:
    """Return the parts of a value that one step of a path selects. Values of the wrong form are left to the reader."""
    if isinstance(item.value, list) and step == "*":
        return dict(enumerate(item.elements()))
    parts = parts_of(item) if isinstance(item.value, dict) else {}
    return parts if step == "*" else {key: parts[key] for key in [match(step, parts)] if key in parts}


def _find(item: DocValue, path: str) -> list[DocValue]:
    """Return the values at a path such as `launches.*.grid`."""
    found = [item]
    for step in path.split("."):
        found = [part for each in found for part in _steps(each, step).values()]
    return found


def _rewrite(item: DocValue, path: str, change: Callable[[DocValue], DocValue]) -> DocValue:
    """Return a value in which those at a path are changed."""
    step, _, rest = path.partition(".")
    changed = {key: _rewrite(each, rest, change) if rest else change(each) for key, each in _steps(item, step).items()}
    if not changed:
        return item
    if isinstance(item.value, list):
        return assemble_list(item, list(changed.values()))
    return assemble_mapping(item, parts_of(item) | changed)
