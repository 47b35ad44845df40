"""This module renders a report as one HTML page, which needs no other file and runs no script."""

import base64
from collections.abc import Sequence

import jinja2

from kernelctl.report.page import Section, one_line
from kernelctl.version import __version__


def html(sections: Sequence[Section]) -> str:
    """Return the page for these sections, with their charts embedded."""
    loader = jinja2.PackageLoader("kernelctl.report", "")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"base64": lambda text: base64.b64encode(text.encode()).decode(), "one_line": one_line}
    return environment.get_template("page.html").render(sections=sections, version=__version__) + "\n"
