"""Builds transformers models with random weights, and random tokens for them."""

import copy
import importlib
from typing import Any

import torch

from rival.settings import Settings
from rival.shapes import Config

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


def random_model(settings: Settings, weight_dtype: str) -> Any:
    # Imported by name, so that `machine` does not wait for it and linting does not need it.
    transformers = importlib.import_module("transformers")
    config = transformers.AutoConfig.for_model(**copy.deepcopy(settings.config))
    with torch.device(settings.device):  # a large model never has to fit the host's memory
        return transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation="sdpa", dtype=DTYPES[weight_dtype]
        )


def active_weights(config: Config) -> float:
    """How many weights multiply each token: those of the chosen experts, and none that are only looked up."""
    model = random_model(Settings(config, device="meta"), "f32")
    chosen = config.get("num_experts_per_tok", 1) / config.get("num_experts", 1)
    layers = sum(layer.weight.numel() for layer in model.modules() if isinstance(layer, torch.nn.Linear))
    experts = sum(weight.numel() for name, weight in model.named_parameters() if ".experts." in name)
    return float(layers + chosen * experts)


def random_tokens(model: Any, sequences: int, length: int) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, (sequences, length), device=model.device)
