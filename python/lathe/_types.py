"""The types of arguments. An option that is left out, or None, has the command line's default."""

import os
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypedDict


class Array(Protocol):
    """Anything that speaks DLPack. `numpy.from_dlpack` and `torch.from_dlpack` take one without a copy."""

    # Libraries differ in the keywords that they accept.
    @property
    def __dlpack__(self) -> Callable[..., Any]: ...
    def __dlpack_device__(self) -> tuple[Any, int]: ...


StrPath: TypeAlias = str | os.PathLike[str]
Ids: TypeAlias = Sequence[int] | Array

# scripts/python_types.py writes the rest of this file from the tables of options.


class Hardware(TypedDict, total=False):
    device: Literal["auto", "cpu", "cuda"] | None
    dtype: Literal["auto", "f32", "bf16", "fp16", "fp8"] | None
    threads: int | None


class Loading(Hardware, total=False):
    adapter: StrPath | None
    any_base: bool
    quantize: Literal["int8", "int4"] | None
    prompt_style: StrPath | None


class Sampling(TypedDict, total=False):
    n: int
    max_new_tokens: int
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float
    frequency_penalty: float
    stop: str | Sequence[str] | None
    ignore_eos: bool
    seed: int
    logprobs: Literal["raw", "tempered", "filtered"]
    batch: int


class Training(Hardware, total=False):
    method: Literal["lora", "full", "adapter", "adapter-v2"]
    quantize: Literal["int8", "int4"] | None
    prompt_style: StrPath | None
    lora_rank: int
    lora_alpha: float
    lora_dropout: float
    lora_targets: list[str] | None
    lr: float | None
    weight_decay: float
    clip: float
    max_length: int | None
    seed: int


class Finetuning(Training, total=False):
    val_data: StrPath | None
    prompt_key: str | None
    completion_key: str | None
    text_key: str | None
    steps: int | None
    epochs: float | None
    batch: int
    warmup: int | None
    schedule: Literal["cosine", "linear", "constant"]
    overwrite: bool
