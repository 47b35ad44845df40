"""This module draws a report's charts as SVG. The same results always give the same bytes."""

import io
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import wraps
from typing import ParamSpec

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from kernelctl.bench.results_reader import Machine, Measurement, mean_speed_up
from kernelctl.report.journal_summary import ParamSensitivity
from kernelctl.report.labels import ProblemLabels
from kernelctl.report.page import Chart, one_line
from kernelctl.spec.fitted.model import HeldOutProblem, mean_and_worst_loss
from kernelctl.spec.target import targets

P = ParamSpec("P")
BLUE, ORANGE, GREY = "#1f6feb", "#d9730d", "#7b8794"
WIDTH, HALF_SIZE = 11.0, (5.5, 3.8)  # inches
MAX_BARS, MAX_LINES, MAX_TICKS = 60, 10, 6
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "kernelctl",
    "text.parse_math": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.axisbelow": True,
    "grid.color": "#e4e7eb",
    "legend.frameon": False,
    "legend.fontsize": 8,
    "figure.constrained_layout.use": True,
}


def _chart(draw: Callable[P, tuple[Figure, str] | None]) -> Callable[P, Chart | None]:
    """Turn a function that returns a figure and its caption, or None, into one that returns a Chart, or None."""

    @wraps(draw)
    def render(*args: P.args, **kwargs: P.kwargs) -> Chart | None:
        with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type,unused-ignore]
            if not (drawn := draw(*args, **kwargs)):
                return None
            text = io.StringIO()
            drawn[0].savefig(text, format="svg", metadata={"Date": None, "Creator": None})
        return Chart(drawn[1], text.getvalue())

    return render


@_chart
def speed_ups(rows: Sequence[Measurement], title: str = "") -> tuple[Figure, str] | None:
    """Draw each problem's speed-up over the best peer and over the default config, as bars."""
    timed = [row for row in rows if row.us]
    peers = sorted({row.peer_label(row.best_peer) for row in timed if row.best_peer})
    comparisons = {
        peers[0] if len(peers) == 1 else "the best peer": [(row.best_peer_us, row.us) for row in timed],
        "the default config": [(row.default_us, row.us) for row in timed],
    }
    comparisons = {name: pairs for name, pairs in comparisons.items() if mean_speed_up(pairs)}
    if not comparisons:
        return None
    shown = timed[:MAX_BARS]
    figure = Figure((WIDTH, 0.9 + 0.21 * len(shown)))
    panels = figure.subplots(1, len(comparisons), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (name, pairs) in zip(panels, comparisons.items(), strict=True):
        _bars(axes, [theirs / ours if theirs and ours else None for theirs, ours in pairs[:MAX_BARS]])
        axes.set_title(one_line(f"Speed-up over {name}: {mean_speed_up(pairs):.2f}x (geometric mean)"))
    labels = ProblemLabels([row.problem for row in rows])
    panels[0].set_yticks(range(len(shown)), [one_line(labels(row.problem))[:70] for row in shown])
    panels[0].set_ylim(len(shown) - 0.4, -0.6)
    if title:
        figure.suptitle(one_line(title), fontweight="bold")
    cut = f" The first {MAX_BARS} of {len(timed)} shapes are drawn." if len(timed) > MAX_BARS else ""
    return figure, f"Their time over the chosen config's, on a log scale. To the right of the line is faster.{cut}"


def _bars(axes: Axes, ratios: Sequence[float | None]) -> None:
    """Draw a labelled bar for each ratio, on a log scale."""
    logs = {place: math.log(ratio) for place, ratio in enumerate(ratios) if ratio}
    bars = axes.barh(list(logs), list(logs.values()), 0.7, color=[BLUE if x >= 0 else ORANGE for x in logs.values()])
    axes.bar_label(bars, [f"{math.exp(x):.2f}x" for x in logs.values()], padding=3, fontsize=8)
    axes.axvline(0, color=GREY, linewidth=0.8)
    axes.use_sticky_edges = False
    axes.update_datalim([(0.1, 0)])  # so that a tie does not fill the panel
    axes.margins(x=0.14)
    axes.set_xticks([])
    axes.tick_params(left=False)
    axes.spines[["left", "bottom"]].set_visible(False)


@_chart
def roofline(rows: Sequence[Measurement], machine: Machine) -> tuple[Figure, str] | None:
    """Draw each problem's TFLOPS against its flops per byte, under the GPU's limits."""

    def points(time: Callable[[Measurement], float | None]) -> list[tuple[float, float]]:
        return [(r.flops / r.bytes, r.flops / us / 1e6) for r in rows if r.flops and r.bytes and (us := time(r))]

    ours = points(lambda row: row.us)
    if not ours or not machine.bandwidth_gbs or machine.target not in targets():
        return None
    figure, axes = _log_axes("Roofline", "flops per byte", "TFLOPS")
    slope, rates = machine.bandwidth_gbs / 1e3, targets()[machine.target].flops_per_clock
    to_tflops = (machine.sms_cap or machine.sms) * machine.clock_mhz / 1e6
    peaks = {bits: rates[f"bits{bits}"] * to_tflops for bits in (8, 16)}
    left = min(*(x for x, _ in ours), peaks[16] / slope) / 2
    right = max(*(x for x, _ in ours), peaks[8] / slope * 8) * 2
    for peak, bits in {peak: bits for bits, peak in peaks.items()}.items():
        axes.plot([left, peak / slope, right], [left * slope, peak, peak], color=GREY, linewidth=1)
        axes.annotate(f"{bits}-bit: {peak:.0f}", (right, peak), ha="right", va="bottom", color=GREY, fontsize=8)
    if theirs := points(lambda row: row.best_peer_us):
        axes.scatter(
            [x for x, _ in theirs], [y for _, y in theirs], 40, facecolors="none", edgecolors=ORANGE, label="best peer"
        )
    axes.scatter([x for x, _ in ours], [y for _, y in ours], 14, color=BLUE, label="chosen config", zorder=3)
    axes.legend(loc="lower right")
    return figure, (
        f"The roofs are {machine.bandwidth_gbs} GB/s and the dense tensor rates at {machine.clock_mhz} MHz, "
        "a clock that a card at its power limit does not hold."
    )


@_chart
def scaling(rows: Sequence[Measurement]) -> tuple[Figure, str] | None:
    """Draw time against `m`, or else against the first size that varies while the others stay the same."""
    for key in sorted(rows[0].problem, key=lambda key: key.lower() != "m"):
        if lines := _lines_along(key, rows)[:MAX_LINES]:
            break
    else:
        return None
    figure, axes = _log_axes(f"Time against {key}", key, "µs")
    others = [{name: value for name, value in line[0].problem.items() if name != key} for line in lines]
    labels = ProblemLabels(others)
    for line, rest in zip(lines, others, strict=True):
        sizes, label = [row.problem[key] for row in line], one_line(labels(rest))[:44]
        [curve] = axes.plot(sizes, [row.us or math.nan for row in line], "o-", markersize=3.5, label=label)
        axes.plot(sizes, [row.best_peer_us or math.nan for row in line], ":", color=curve.get_color())
    axes.set_xscale("log", base=2)
    _plain_ticks(axes)
    if len(ticks := sorted({float(row.problem[key]) for line in lines for row in line})) <= MAX_TICKS:
        axes.set_xticks(ticks)
    low, high = axes.get_ylim()
    room = max(1, math.sqrt(5 * low / high))  # a narrower axis would have no tick, and make noise look like a trend
    axes.set_ylim(low / room, high * room)
    if len(lines) > 1:
        figure.set_figheight(HALF_SIZE[1] + 0.09 * len(lines))
        figure.legend(loc="outside lower center", ncols=2, fontsize=7)
    return figure, f"Solid: the chosen config. Dotted: the best peer, where there is one. At most {MAX_LINES} shapes."


def _lines_along(key: str, rows: Sequence[Measurement]) -> list[list[Measurement]]:
    """Return the groups of timed rows that differ only in the size `key`, each sorted by it."""
    lines = defaultdict(list)
    for row in rows:
        if row.us and isinstance(size := row.problem.get(key), int) and size > 0:
            lines[frozenset(row.problem.items() - {(key, size)})].append(row)
    return [sorted(line, key=lambda row: row.problem[key]) for line in lines.values() if len(line) > 1]


@_chart
def tunables(sensitivities: Sequence[ParamSensitivity]) -> tuple[Figure, str] | None:
    """Draw a panel for each tunable, with the slowdown that each of its values costs."""
    if not sensitivities:
        return None
    columns = min(len(sensitivities), 5)
    lines = math.ceil(len(sensitivities) / columns)
    figure = Figure((WIDTH * columns / 5 + 0.4 * (columns < 5), 1.8 * lines))
    for index, sensitivity in enumerate(sensitivities):
        axes = figure.add_subplot(lines, columns, index + 1)
        costs = [100 * (ratio - 1) for ratio in sensitivity.ratios.values()]
        axes.bar_label(axes.bar(range(len(costs)), costs, 0.6, color=BLUE), fmt="%+.0f%%", fontsize=7)
        axes.set_xticks(range(len(costs)), [one_line(str(value)) for value in sensitivity.ratios])
        axes.set_ylim(0, 1.25 * max(*costs, 10))
        axes.set_yticks([])
        axes.spines["left"].set_visible(False)
        axes.set_title(one_line(f"{sensitivity.variant}: {sensitivity.param}"), fontsize=8)
    return figure, "What holding a tunable at one value costs. Each panel has its own scale."


@_chart
def selector_losses(held_out: Sequence[HeldOutProblem]) -> tuple[Figure, str] | None:
    """Draw a fitted selector's loss at each held-out problem, against the best config's time there."""
    figure, axes = _log_axes("Loss at held-out problems", "best config's µs", "loss")
    axes.set_yscale("linear")
    axes.scatter(
        [each.best_us for each in held_out], [each.us / each.best_us - 1 for each in held_out], color=BLUE, s=16
    )
    mean = mean_and_worst_loss(held_out)[0] - 1
    axes.axhline(mean, color=ORANGE, linewidth=1, label=f"mean {mean:.1%}")
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.1%}"))
    axes.legend()
    return figure, "How much slower the selector's config is than the best, at problems that it was not fitted on."


def _log_axes(title: str, x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure(HALF_SIZE)
    axes = figure.add_subplot(xscale="log", yscale="log", title=title, xlabel=x_label, ylabel=y_label)
    axes.grid()
    _plain_ticks(axes)
    return figure, axes


def _plain_ticks(axes: Axes) -> None:
    """Label log axes with plain numbers instead of powers of ten."""

    def between_powers(value: float, _: int) -> str:
        low, high = axes.get_ylim()
        return f"{value:g}" if high < 30 * low and f"{value:e}"[0] in "235" else ""

    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_minor_formatter(FuncFormatter(between_powers))  # a short axis may hold no power of ten
