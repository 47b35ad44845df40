"""This module writes the tables of scores in the README and the manual, from docs/results.

Run `python tests/support/score_tables.py` after measuring a suite again.
"""

import json
import re
from collections import defaultdict
from pathlib import Path

from kernelctl.bench.results_reader import in_model_score, load_run, mean_speed_up

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "docs/results"
PAGES = [ROOT / "README.md", ROOT / "docs/performance.md", ROOT / "docs/moe.md"]
GENERATED = re.compile(r"(<!-- scores: (headline|all|experts) -->\n).*?(<!-- end -->)", re.DOTALL)

HEADINGS = {
    "headline": ["Peers", "In-model", "Worst in-model", "Chained"],
    "all": ["Peers", "In-model", "Worst in-model", "Chained", "Worst chained", "Without PDL"],
}
HEADLINE = {
    "gemm": "bf16 GEMM, Llama 3 8B's layers",
    "epilogue": "GEMM with a fused epilogue",
    "fp8": "Block-scaled FP8 GEMM, DeepSeek-V3's layers",
    "grouped": "Grouped FP8 GEMM",
    "attention": "Paged decode attention",
    "quant": "4-bit weights in groups of 128",
    "w8a8": "Int8 or FP8 weights and activations",
    "moe": "Whole expert layers",
}
UNTUNED = {
    "gemm": "bf16 GEMM",
    "gemm_fp8": "Block-scaled FP8 GEMM",
    "attention_decode": "Paged decode attention",
    "gemm_quant": "4-bit weights",
}
OTHERS = {
    "attention_layouts": "Decode attention on each engine's cache",
    "quant_prefill": "4-bit weights at M = 1,024 and 4,096",
    "gemm_ranges": "bf16 GEMM at odd M, from the shipped ranges",
    "gemm_forms": "Transposed operands, other types and a batch",
    "gemm_fp32": "Exact fp32, by its selector",
    "gemm_portable": "The portable `mma` variant alone",
    "gemm_h200": "The `gemm` suite on an H200",
}

LAYERS = {
    (128, 768): "Qwen3-30B-A3B",
    (8, 14336): "Mixtral 8x7B",
    (256, 256): "DeepSeek-V3, tensor parallel",
    (32, 2048): "DeepSeek-V3, expert parallel",
    (32, 2880): "gpt-oss-20b",
}


def figures(rows):
    """Return a suite's cells by their headings. A suite that needs a peer's recorded time gets no score."""
    peers = {"Peers": ", ".join(sorted({name for row in rows for name in row.peers.keys() - row.recorded}))}
    if any(row.recorded for row in rows):
        return peers
    rows = [row for row in rows if row.peers]
    worst_in_model = (row.best_peer_in_model_us / row.in_model_us for row in rows if row.in_model_us)
    without_pdl = [(row.best_peer_us, row.no_pdl_us or row.us) for row in rows]
    scores = {
        "In-model": in_model_score(rows),
        "Worst in-model": min(worst_in_model, default=None),
        "Chained": mean_speed_up([(row.best_peer_us, row.us) for row in rows]),
        "Without PDL": any(row.no_pdl_us for row in rows) and mean_speed_up(without_pdl),
        "Worst chained": min(row.best_peer_us / row.us for row in rows),
    }
    return peers | {heading: f"{score:.2f}" for heading, score in scores.items() if score}


def measured(kind):
    """Yield the suite, title and rows of each line of a table. The suite `untuned` has a line for each kernel."""
    for suite, title in HEADLINE.items():
        yield suite, title, load_run(RESULTS / f"{suite}.json").rows
    untuned = load_run(RESULTS / "untuned.json").rows
    for kernel, title in UNTUNED.items():
        yield "untuned", f"{title}, at random shapes with no tuning", [row for row in untuned if row.kernel == kernel]
    if kind == "all":
        for suite, title in OTHERS.items():
            yield suite, title, load_run(RESULTS / f"{suite}.json").rows


def table(kind):
    """Return the lines of a table of scores. A dash stands for a figure that a suite's results lack."""
    headings = HEADINGS[kind]
    lines = [["Suite", *headings], ["---"] * (1 + len(headings))]
    for suite, title, rows in measured(kind):
        cells = figures(rows)
        name = f"[`{suite}`](results/{suite}.json): {title}" if kind == "all" else title
        lines.append([name, *(cells.get(heading, "-") for heading in headings)])
    return lines


def experts_table():
    """Return a line for each expert layer, with its in-model score and its share of the floor at each size."""
    by_layer = defaultdict(dict)
    for row in json.loads((RESULTS / "moe.json").read_text())["rows"]:
        problem, us = row["problem"], row["in_model_us"]
        cell = f"{min(row['peers_in_model'].values()) / us:.2f} ({row['floor_us'] / us:.0%})"
        by_layer[LAYERS[problem["experts"], problem["width"]], problem["weight_type"]][f"{problem['m']:,}"] = cell
    headings = ["Layer", "`weight_type`", *next(iter(by_layer.values()))]
    return [headings, ["---"] * len(headings), *([*layer, *cells.values()] for layer, cells in by_layer.items())]


def regenerated(text):
    def markdown(found):
        lines = experts_table() if found[2] == "experts" else table(found[2])
        return found[1] + "".join(f"| {' | '.join(line)} |\n" for line in lines) + found[3]

    return GENERATED.sub(markdown, text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(regenerated(page.read_text()))
