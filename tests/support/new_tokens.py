"""Models and adapters with tokens that their base lacks."""

import torch
from peft import LoraConfig, get_peft_model
from tiny_models import load
from transformers import AutoTokenizer

# Each turn ends with the tokenizer's end token.
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def save_changed_adapter(base, folder, rows=None, saving=None, **settings):
    """An adapter of PEFT in which everything that it trains has moved, on a base resized to `rows`."""
    torch.manual_seed(0)
    model = load(base)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings
    model = get_peft_model(model, LoraConfig(**settings)).eval()
    with torch.no_grad():
        # Tied LoRA has two parameters over the same memory.
        for weight in {w.data_ptr(): w for w in model.parameters() if w.requires_grad}.values():
            weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder, **saving or {})
    return model


def tokenizer_with_end(base, token, rows):
    """It has `rows` tokens, of which the last is `token`, the end of its own chat template."""
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens([f"<spare{i}>" for i in range(rows - len(tokenizer) - 1)])
    tokenizer.add_special_tokens({"eos_token": token, "pad_token": token})
    tokenizer.chat_template = TEMPLATE
    return tokenizer
