"""Tiny models of every family, with their unusual settings on. The files in families/ list them."""

import dataclasses
import runpy
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from tiny_models import DECODER, END, VOCABULARY, byte_tokenizer

# The settings that every tiny text model starts from.
TEXT = DECODER | {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": END, "pad_token_id": None}


@dataclasses.dataclass
class Family:
    config: Callable[[], transformers.PreTrainedConfig]
    auto: str = "AutoModelForCausalLM"  # the class that loads it
    saved_by: str | None = None  # the class that saves it, if that is another
    targets: str | list[str] = "all-linear"  # of an adapter that PEFT makes
    lora: dict = dataclasses.field(default_factory=dict)  # more of that adapter's settings
    adjust: Callable[[torch.nn.Module], None] | None = None  # changes the random weights
    short_length: int | None = None  # decoding gives transformers' results only up to this length
    stddev: float = 0.15  # far larger than a new model's, whose even attention and logits would hide mistakes

    def save(self, folder):
        torch.manual_seed(0)
        model = getattr(transformers, self.saved_by or self.auto).from_config(self.config())
        with torch.no_grad():
            for weight in model.parameters():
                if weight.ndim == 1:
                    weight += 0.15 * torch.randn_like(weight)  # around 1 or 0, as the family starts them
                else:
                    weight.normal_(0, self.stddev)
            if self.adjust:
                self.adjust(model)
        model.save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
        return folder

    def load(self, folder):
        """The model in f32 with plain attention. A tensor that transformers did not place is an error."""
        model, report = getattr(transformers, self.auto).from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
        )
        assert not any(report.values()), report
        return model.eval()


def all_families():
    files = sorted((Path(__file__).parent / "families").glob("*.py"))
    return {name: family for file in files for name, family in runpy.run_path(file)["FAMILIES"].items()}
