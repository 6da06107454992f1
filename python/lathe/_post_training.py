"""Each call does what the command of its name does, and treats Ctrl-C as `finetune` does."""

import os
from collections.abc import Sequence
from typing import Unpack

from lathe import _native
from lathe._rewards import RewardFunction, RewardRunner, name_of
from lathe._training import Finetuned
from lathe._types import Distillation, Dpo, Grpo, Kto, StrPath


def dpo(model: StrPath, data: StrPath | Sequence[StrPath], out: StrPath, **options: Unpack[Dpo]) -> Finetuned:
    """Trains on pairs of a chosen and a rejected answer."""
    return Finetuned(*_native.dpo(os.fspath(model), {"data": data, "out": out, **options}))


def kto(model: StrPath, data: StrPath | Sequence[StrPath], out: StrPath, **options: Unpack[Kto]) -> Finetuned:
    """Trains on single answers that are labelled good or bad."""
    return Finetuned(*_native.kto(os.fspath(model), {"data": data, "out": out, **options}))


def distill(
    model: StrPath, data: StrPath | Sequence[StrPath], out: StrPath, **options: Unpack[Distillation]
) -> Finetuned:
    """Trains `model` toward the token probabilities of the model that `teacher` names."""
    return Finetuned(*_native.distill(os.fspath(model), {"data": data, "out": out, **options}))


def grpo(
    model: StrPath,
    data: StrPath | Sequence[StrPath],
    out: StrPath,
    reward_funcs: RewardFunction | Sequence[RewardFunction] = (),
    **options: Unpack[Grpo],
) -> Finetuned:
    """Reinforcement learning. `reward_funcs` have TRL's signature, and come first in `reward_weights`."""
    functions = [reward_funcs] if callable(reward_funcs) else list(reward_funcs)
    if not all(map(callable, functions)):
        raise TypeError("reward_funcs takes functions. Name a built-in reward with reward=.")
    runner, names = RewardRunner(functions), [name_of(function) for function in functions]
    try:
        return Finetuned(
            *_native.grpo(os.fspath(model), {"data": data, "out": out, **options}, names, runner)
        )
    except _native.Error as error:
        if isinstance(runner.failure, KeyboardInterrupt | SystemExit):
            raise runner.failure from None
        raise error from runner.failure
    finally:
        runner.close()
