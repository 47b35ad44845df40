"""This is `kernelctl workload`, which derives a workload from a model's config."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from kernelctl.adopt.models.source import find_model
from kernelctl.adopt.models.workload import FUSED, ModelWorkload, ServingConfig
from kernelctl.cli import destination, options
from kernelctl.cli.numbers import Count
from kernelctl.cli.output import note, print_json
from kernelctl.errors import InputError
from kernelctl.spec.document import DocValue
from kernelctl.spec.number_lists import ambiguous_comma


def _sizes(_: click.Context, option: click.Parameter, text: str) -> list[int]:
    if message := ambiguous_comma(text):
        raise InputError(f"{option.opts[0]} {text}: {message}")
    return sorted({DocValue(part, option.opts[0]).integer(1) for part in text.split(",")})


def _sizes_option(name: str, default: str, text: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return click.option(name, default=default, show_default=True, callback=_sizes, metavar="N[,...]", help=text)


@click.command("workload")
@click.option(
    "--model",
    required=True,
    type=click.Path(),
    metavar="MODEL",
    help="A Hugging Face config.json, its folder, or a hub name (owner/name).",
)
@click.option("--tp", type=Count(), default=1, show_default=True, help="Ranks of tensor parallelism.")
@click.option("--expert-parallel", is_flag=True, help="Give each rank whole experts, instead of a slice of each.")
@_sizes_option("--tokens", "1,16,128,1024,4096", "Tokens in a step, for the linear layers.")
@_sizes_option("--batch", "1,16,128", "Requests in a step, for attention and lm_head.")
@_sizes_option("--context", "1024,8192", "Cached tokens of a request.")
@click.option("--kv", type=click.Choice(["fp8", "i8"]), help="The KV cache's type.  [default: the model's]")
@click.option(
    "--expert-layout",
    "expert_layouts",
    type=click.Choice([FUSED, "contiguous", "masked", "offsets"]),
    multiple=True,
    default=[FUSED, "contiguous"],
    show_default=True,
    help="How experts run: fused is one call of moe, and the others are grouped GEMMs. It may be repeated.",
)
@destination.out
@options.as_json
def command(
    model: str,
    tp: int,
    expert_parallel: bool,
    tokens: list[int],
    batch: list[int],
    context: list[int],
    kv: str | None,
    expert_layouts: tuple[str, ...],
    out: Path | None,
    as_json: bool,
) -> None:
    """Derive the GEMM, expert and attention problems of a model, and list what is not covered. Needs no GPU."""
    serving = ServingConfig(tp, expert_parallel, tokens, batch, context, kv, expert_layouts)
    workload = ModelWorkload(find_model(model), serving)
    if out or not as_json:
        destination.deliver(workload.text(), out)
    if as_json:
        print_json({"problems": workload.problems, "uncovered": workload.uncovered})
    elif out:
        for reason in workload.uncovered:
            note(f"not covered: {reason}", "yellow")
