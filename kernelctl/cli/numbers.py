"""These are the types of numeric options. Each refuses NaN, infinity and values out of range as bad usage."""

import math
from typing import Any

import click

MAX_COUNT = 2**31 - 1
MAX_SECONDS = 365 * 24 * 3600


class Count(click.IntRange):
    """This is a whole number within limits, by default from 1 to the largest 32-bit integer."""

    def __init__(self, min: int = 1, max: int = MAX_COUNT) -> None:
        super().__init__(min, max)

    def _describe_range(self) -> str:
        return f"x>={self.min}" if self.max == MAX_COUNT else super()._describe_range()

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if (number := click.INT.convert(value, param, ctx)) > MAX_COUNT == self.max:
            self.fail(f"{number} is above the limit of {MAX_COUNT}.", param, ctx)
        return super().convert(number, param, ctx)


class Number(click.FloatRange):
    """This is a finite number within limits. click's own FloatRange lets NaN through, as it compares false."""

    def __init__(self, min: float, max: float, min_open: bool = False, max_open: bool = False) -> None:
        super().__init__(min, max, min_open, max_open)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not math.isfinite(number := click.FLOAT.convert(value, param, ctx)):
            self.fail(f"{value!r} is not a finite number.", param, ctx)
        return super().convert(number, param, ctx)


class Seconds(Number):
    """This is a time of up to a year, in seconds. It must be above zero, unless `allow_zero` is set."""

    def __init__(self, allow_zero: bool = False) -> None:
        super().__init__(0, MAX_SECONDS, min_open=not allow_zero)
