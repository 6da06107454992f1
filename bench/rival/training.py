"""Pretraining with transformers, and LoRA fine-tuning with PEFT."""

import importlib
import itertools
from typing import Any

import torch

from rival.models import random_model, random_tokens
from rival.settings import Settings
from rival.timing import Benchmark

# Those of `lathe bench`.
LEARNING_RATE, WEIGHT_DECAY, MAX_GRAD_NORM = 1e-4, 0.01, 1.0
LORA_RANK, LORA_ALPHA = 8, 16
IGNORED_LABEL = -100
# "all-linear" would also adapt the routers, which Lathe does not.
WITH_EXPERTS = {
    "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"],
    "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
}


def micro_batches(lengths: list[int], size: int, sort: bool) -> list[list[int]]:
    """Sorting saves padding. The longest come first, so that later micro-batches fit in memory they freed."""
    ordered = sorted(lengths, reverse=True) if sort else lengths
    return [ordered[first : first + size] for first in range(0, len(ordered), size)]


def random_examples(model: Any, lengths: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
    """Tokens and their targets, padded on the right. As in `lathe bench`, every real token has a target."""
    tokens, targets = (random_tokens(model, len(lengths), max(lengths)) for _ in range(2))
    for row, length in enumerate(lengths):
        if length < max(lengths):
            targets[row, length:] = IGNORED_LABEL
    return tokens, targets


class Trainer:
    """Gradient accumulation over micro-batches, clipping and fused AdamW, with autocast for bf16."""

    def __init__(self, model: Any, settings: Settings) -> None:
        self.model, self.settings = model.train(), settings
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(
            self.parameters, lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True
        )

    def mean_loss(self, lengths: list[int]) -> torch.Tensor:
        tokens, targets = random_examples(self.model, lengths)
        # No real token attends to the padding on its right, so there is no attention mask. With one,
        # scaled_dot_product_attention could not use its causal flash attention kernel.
        with torch.autocast(self.settings.device, torch.bfloat16, enabled=self.settings.dtype == "bf16"):
            return self.model(input_ids=tokens, labels=targets, shift_labels=targets, use_cache=False).loss

    def step(self, lengths: list[int]) -> int:
        """Trains on examples of these lengths. Padding is not counted."""
        tokens = sum(lengths)
        for part in micro_batches(lengths, self.settings.micro_batch, self.settings.sort):
            (self.mean_loss(part) * (sum(part) / tokens)).backward()
        torch.nn.utils.clip_grad_norm_(self.parameters, MAX_GRAD_NORM, foreach=True)
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=True)
        return tokens


def lora_model(settings: Settings) -> Any:
    """Frozen weights in the compute dtype, and f32 adapters on every linear layer of the blocks."""
    peft = importlib.import_module("peft")
    targets = WITH_EXPERTS if "num_experts" in settings.config else {"target_modules": "all-linear"}
    config = peft.LoraConfig(r=LORA_RANK, lora_alpha=LORA_ALPHA, **targets)
    model = peft.get_peft_model(random_model(settings, settings.dtype), config)
    # PEFT would copy each adapter's input to f32, only for autocast to copy it back and keep that copy.
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.cast_input_dtype_enabled = False
    return model


def finetune(settings: Settings) -> Benchmark:
    model = lora_model(settings)
    if settings.compile:
        model.compile(dynamic=True)
    trainer, lengths = Trainer(model, settings), itertools.cycle(settings.lengths)
    # Lathe also warms up with one step, so the timed steps of both take the same examples.
    return Benchmark(lambda: trainer.step([next(lengths) for _ in range(settings.batch)]), warmup_steps=1)


def pretrain(settings: Settings) -> Benchmark:
    """The master weights and AdamW's moments are in f32."""
    model = random_model(settings, "f32")
    if settings.compile:
        model.compile()
    trainer = Trainer(model, settings)
    # The second step is the first that runs with the optimizer's state in memory.
    return Benchmark(lambda: trainer.step([settings.sequence_length] * settings.batch), warmup_steps=2)
