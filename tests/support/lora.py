"""LoRA adapters made by Lathe and by PEFT, and rows to score with them."""

import torch
from peft import LoraConfig, get_peft_model
from program import lathe, write_rows
from scoring import random_rows
from tiny_models import load

ROWS = random_rows((2, 17, 70))
# Four query heads, two key-value heads, and heads that are not width / heads wide.
GROUPED = "llama-wide-heads"


def tune(base, folder, **flags):
    data = write_rows(folder / "rows.jsonl", [{"prompt": "Turn the", "completion": " handle slowly."}])
    lathe("finetune", model=base, data=data, out=folder, steps=3, batch=1, lr=1e-2, **flags)
    return folder


def save_peft_adapter(base, folder, **settings):
    torch.manual_seed(0)
    config = LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    model = get_peft_model(load(base), config).eval()
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.1)
    model.save_pretrained(folder)
    return model
