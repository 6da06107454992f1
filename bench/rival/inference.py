"""Prefill and greedy decoding with transformers."""

import torch

from rival.models import random_model, random_tokens
from rival.settings import Settings
from rival.timing import Benchmark

PROMPT_TOKENS, NEW_TOKENS = 32, 128


def without_autograd(settings: Settings) -> torch.no_grad | torch.inference_mode:
    """Inference mode makes each eager op cheaper, but torch.compile works best with no_grad."""
    return torch.no_grad() if settings.compile else torch.inference_mode()


def prefill(settings: Settings) -> Benchmark:
    """Fills an empty KV cache from new prompts, and computes the logits of their last tokens alone."""
    model = random_model(settings, settings.dtype).eval()
    if settings.compile:
        model.compile()

    def step() -> int:
        prompts = random_tokens(model, settings.batch, settings.sequence_length)
        with without_autograd(settings):
            model(input_ids=prompts, use_cache=True, logits_to_keep=1)
        return int(prompts.numel())

    return Benchmark(step, warmup_steps=2)


def generate(settings: Settings) -> Benchmark:
    """The time includes the prompts, and only the new tokens count."""
    model = random_model(settings, settings.dtype).eval()
    # With no end-of-sequence token every sequence runs to its full length, and no logits need masking.
    model.generation_config.update(
        do_sample=False, max_new_tokens=NEW_TOKENS, eos_token_id=None, pad_token_id=None, use_cache=True
    )
    if settings.compile:
        # On a GPU, a static KV cache makes transformers compile the decode step into a CUDA graph.
        model.generation_config.cache_implementation = "static"

    def step() -> int:
        prompts = random_tokens(model, settings.batch, PROMPT_TOKENS)
        with without_autograd(settings):
            sequences = model.generate(input_ids=prompts)
        return int(sequences.numel() - prompts.numel())

    # A step is already 128 forward passes, so only compiling needs a second one.
    return Benchmark(step, warmup_steps=2 if settings.compile else 1)
