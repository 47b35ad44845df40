"""This module reads the config that `kernelctl run` is asked to launch."""

import re
from collections.abc import Sequence

from kernelctl.errors import InputError
from kernelctl.spec.document import DocValue, match
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.problem import Case

_NEXT_PAIR = re.compile(r"[,\s]+(?=\w+\s*=)")  # a value may be a type, with commas and spaces of its own


def read_pairs(option: str, texts: Sequence[str]) -> DocValue:
    """Return the mapping that an option's texts, such as `TILE=32,PAD=1`, spell."""
    given: dict[str, str] = {}
    for pair in (pair for text in texts for pair in _NEXT_PAIR.split(text.strip(" ,"))):
        name, equals, value = map(str.strip, pair.partition("="))
        if not equals or name in given:
            raise InputError(f"{option} {pair}: expected NAME=VALUE, once for each name")
        given[name] = value
    return DocValue(given, option)


def read_config(case: Case, variant_name: str | None, texts: Sequence[str]) -> Candidate:
    """Return the config that texts such as `TILE=32,PAD=1` name. The params that they leave out take their defaults.

    With no variant named, it is the first for the case's target that has all these params.
    """
    given, variants = read_pairs("--config", texts), case.manifest.variants
    if variant_name:
        variant = variants[DocValue(variant_name, "--variant").choice(variants, "variant")]
    else:
        usable = case.manifest.variants_for(case.gpu.target) or list(variants.values())
        variant = max(usable, key=lambda each: sum(match(name, each.params) is not None for name in given.pairs()))
    fields = given.fields(optional=variant.params, what="parameter")
    chosen = {name: item.choice(variant.params[name].values) for name, item in fields.items()}
    return Candidate(variant, {**variant.default, **chosen})
