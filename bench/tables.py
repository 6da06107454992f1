"""Medians, verdicts and Markdown tables."""

import statistics
import sys
from collections.abc import Sequence


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def summary(values: Sequence[float], form: str = "") -> str:
    """The median, and half the range as a share of it."""
    if not values:
        return "-"
    median = statistics.median(values)
    spread = f" ±{(max(values) - min(values)) / 2 / median:.0%}" if len(values) > 1 else ""
    return (form or ("{:,.1f}" if median < 1000 else "{:,.0f}")).format(median) + spread


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def print_table(heading: list[str], rows: list[list[str]]) -> None:
    if not rows:
        return
    widths = [max(map(len, column)) for column in zip(heading, *rows, strict=True)]
    print()
    for row in (heading, ["-" * width for width in widths], *rows):
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |")
    sys.stdout.flush()
