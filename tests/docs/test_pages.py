"""The docs agree with the results and with the files that they point to."""

import json
import re
import sys

import pytest
from support import ROOT
from support.docs import PAGES

from kernelctl.bench.results import peer_times, score

GENERATED = re.compile(r"(<!-- results/(\w+)\.json -->\n).*?(<!-- end -->)", re.DOTALL)


def table_of(rows):
    varying = [key for key in rows[0]["problem"] if len({row["problem"][key] for row in rows}) > 1]
    keys = [key for key in varying if key in "epilogue dtype layout groups batch length heads kv m n k".split()]  # noqa: SIM905
    lines = [[*keys, "µs", "Without PDL", "Default", "Best peer", "Peer's µs", "Speed-up"], ["---"] * (len(keys) + 6)]
    for row in rows:
        name, us = min(peer_times(row).items(), key=lambda pair: pair[1], default=(None, None))
        times = [f"{row.get(key, row['us']):.1f}" for key in ("us", "no_pdl_us", "default_us")]
        peer = name if name in row["peers"] else f"{name} (recorded)"
        against = [peer, f"{us:.1f}", f"{us / row['us']:.2f}"] if name else ["-"] * 3
        lines.append([*(row["problem"][key] for key in keys), *times, *against])
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def section_of(suite):
    """The scores, and a table for each kernel. Fused GEMMs share one."""
    results = json.loads((ROOT / f"docs/results/{suite}.json").read_text())
    summary = f"Score: **{results['score']:.3f}**."
    if results["score_no_pdl"]:
        summary += f" Without PDL: {results['score_no_pdl']:.3f}."
    for name, ratio in results["live_over_recorded"].items():
        summary += f" {name} took {ratio:.3f} of its recorded time."
    groups = {}
    for row in results["rows"]:
        groups.setdefault("With an epilogue" if "epilogue" in row["problem"] else f"`{row['kernel']}`", []).append(row)
    if len(groups) == 1:
        return f"{summary}\n\n{table_of(results['rows'])}"
    tables = (f"\n{name}: **{score(rows, 'us'):.3f}**.\n\n{table_of(rows)}" for name, rows in groups.items())
    return f"{summary}\n{''.join(tables)}"


def regenerated(text):
    return GENERATED.sub(lambda found: found[1] + section_of(found[2]) + found[3], text)


def test_the_tables_of_figures_are_those_of_the_results():
    """`python tests/test_docs.py` writes them again."""
    text = (ROOT / "docs/performance.md").read_text()
    assert len(GENERATED.findall(text)) >= 3
    assert regenerated(text) == text


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


if __name__ == "__main__":
    page = ROOT / "docs/performance.md"
    sys.exit(not page.write_text(regenerated(page.read_text())))
