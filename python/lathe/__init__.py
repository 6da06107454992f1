"""Train, sample and score language models. Options are named after the flags of the `lathe` command."""

from lathe import _native
from lathe._cache import Cache, Sequence
from lathe._evaluation import Estimate, Evaluated, evaluate
from lathe._model import Model, Sample
from lathe._native import Error, InputError
from lathe._post_training import distill, dpo, grpo, kto
from lathe._training import Example, Finetuned, Pretrained, Step, Trainer, finetune, pretrain
from lathe._types import Array

__version__ = _native.version
__all__ = [
    "Array",
    "Cache",
    "Error",
    "Estimate",
    "Evaluated",
    "Example",
    "Finetuned",
    "InputError",
    "Model",
    "Pretrained",
    "Sample",
    "Sequence",
    "Step",
    "Trainer",
    "distill",
    "dpo",
    "evaluate",
    "finetune",
    "grpo",
    "kto",
    "pretrain",
]
