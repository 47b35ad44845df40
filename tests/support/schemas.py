"""This helper checks documents against the JSON Schemas that `kernelctl schema` prints."""

import json

import pytest
from click.testing import CliRunner

from kernelctl.cli import main


def validator(kind):
    schema = json.loads(CliRunner().invoke(main, ["schema", kind]).stdout)
    jsonschema = pytest.importorskip("jsonschema")
    jsonschema.Draft7Validator.check_schema(schema)
    return jsonschema.Draft7Validator(schema)
