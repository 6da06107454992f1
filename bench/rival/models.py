"""Builds transformers models with random weights, and random tokens for them."""

import copy
import importlib
from typing import Any

import torch

from rival.settings import Settings

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


def random_model(settings: Settings, weight_dtype: str) -> Any:
    # Imported by name, so that `machine` does not wait for it and linting does not need it.
    transformers = importlib.import_module("transformers")
    config = transformers.AutoConfig.for_model(**copy.deepcopy(settings.config))
    with torch.device(settings.device):  # a large model never has to fit the host's memory
        return transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation="sdpa", dtype=DTYPES[weight_dtype]
        )


def random_tokens(model: Any, sequences: int, length: int) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, (sequences, length), device=model.device)
