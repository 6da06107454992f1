import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Unpack

from lathe import _native
from lathe._model import Model
from lathe._types import Finetuning, Ids, Pretraining, StrPath, Training


@dataclass(frozen=True)
class Finetuned:
    steps: int
    loss: float  # of the last step
    val_loss: float | None
    test_loss: float | None = None
    stopped_early: bool = False  # by stop_after or stop_minutes; the same call again resumes
    report: str = ""  # of a dry run
    val_metric: float | None = None  # the one that val_metric names
    # Of the step that OUT/best holds, if the run had validation.
    best_step: int | None = None
    best_val_loss: float | None = None
    best_val_metric: float | None = None
    out_of_patience: bool = False  # patience ended the run
    got_worse: bool = False  # its last validation was worse than its first


Pretrained = Finetuned


def finetune(
    model: StrPath, data: StrPath | Sequence[StrPath], out: StrPath, **options: Unpack[Finetuning]
) -> Finetuned:
    """Does what `lathe finetune` does. On Ctrl-C it saves as the command does, and then raises."""
    return Finetuned(*_native.finetune(os.fspath(model), {"data": data, "out": out, **options}))


def pretrain(
    data: StrPath | Sequence[StrPath | float], out: StrPath, **options: Unpack[Pretraining]
) -> Pretrained:
    """Does what `lathe pretrain` does. `data` may weight its sources, as in [0.7, "web", 0.3, "code"]."""
    return Pretrained(*_native.pretrain({"data": data, "out": out, **options}))


@dataclass(frozen=True)
class Example:
    prompt: Ids  # not trained
    completion: Ids
    weight: float = 1.0  # multiplies its gradient: an advantage, say


@dataclass(frozen=True)
class Step:
    loss: float  # the mean over the completions' tokens, without the weights
    grad_norm: float  # before clipping; if it is not finite, the step changed nothing


class Trainer:
    """Trains a model that can be sampled meanwhile."""

    def __init__(self, model: StrPath, **options: Unpack[Training]) -> None:
        self._native = _native.Trainer(os.fspath(model), options)

    @property
    def model(self) -> Model:
        """Runs on the trainer's own weights, so it sees each step at once."""
        model = Model.__new__(Model)
        model._native = self._native.model()
        return model

    def step(self, examples: Iterable[Example], *, lr: float | None = None) -> Step:
        """One AdamW step down sum(weight * loss of each completion token) / completion tokens."""
        rows = [(example.prompt, example.completion, float(example.weight)) for example in examples]
        return Step(*self._native.step(rows, lr))

    def save(self, folder: StrPath, *, overwrite: bool = False) -> None:
        """An adapter or a transformers folder, by the method."""
        self._native.save(folder, overwrite)
