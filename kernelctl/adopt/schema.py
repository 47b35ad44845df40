"""JSON Schemas, for editors. They describe the spelling in the docs; the readers accept more and check more."""

import json
from pathlib import Path

from kernelctl.spec import yaml_text

KINDS = ("manifest", "workload")


def schema_text(kind: str) -> str:
    return json.dumps(yaml_text.load(Path(__file__).with_name(f"{kind}.schema.yaml")), indent=1) + "\n"
