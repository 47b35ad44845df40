"""This helper parses expressions outside any manifest."""

from kernelctl.spec.document import DocValue
from kernelctl.spec.expr.parser import SymbolTable


def parse(text, *kinds):
    names = SymbolTable()
    for name in "xyz":
        names.declare(name)
    names.declare("dtype", ["f16", "bf16"])
    return names.parse(DocValue(text, "file", "key"), *kinds)
