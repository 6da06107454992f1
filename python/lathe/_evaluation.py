import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Unpack

from lathe import _native
from lathe._types import Evaluation, StrPath


@dataclass(frozen=True)
class Estimate:
    """With its 95% confidence interval. The bounds of a single row's loss are NaN."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Evaluated:
    """The keys are the metric's name, with "perplexity" beside "loss" and "choice_norm" beside "choice"."""

    rows: int
    metrics: dict[str, Estimate]
    base: dict[str, Estimate]  # empty without an adapter
    difference: dict[str, Estimate]  # the adapter's value minus the base's; perplexity has none


def evaluate(
    model: StrPath,
    data: StrPath | Sequence[StrPath],
    out: StrPath | None = None,
    **options: Unpack[Evaluation],
) -> Evaluated:
    """Does what `lathe eval` does. `model` may be "" if `adapter` names its base."""
    rows, *parts = _native.evaluate(os.fspath(model), {"data": data, "out": out, **options})
    return Evaluated(rows, *({name: Estimate(*numbers) for name, numbers in part.items()} for part in parts))
