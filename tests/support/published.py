"""Published models and reference data. A download that fails is a failure, and not a reason to skip."""

import functools
import os
from importlib.metadata import distribution
from pathlib import Path

from huggingface_hub import snapshot_download
from prerequisites import require

GPT2 = "openai-community/gpt2"
GRANITE = "ibm-granite/granite-4.0-350m"
PYTHIA = "EleutherAI/pythia-160m"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def shared_data(name: str) -> Path:
    require("shared")
    return Path(os.environ["SHARED"]) / "data" / name


@functools.cache
def hub_tokenizer(name: str) -> Path:
    patterns = ["tokenizer*", "special_tokens_map.json", "config.json"]
    return Path(snapshot_download(name, allow_patterns=patterns))


@functools.cache
def hub_model(name: str) -> Path:
    """The model's folder in the standard cache, whose locks make it safe for several processes."""
    patterns = ["*config.json", "tokenizer*", "chat_template.jinja", "model.safetensors"]
    folder = Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    assert (folder / "model.safetensors").exists(), f"{name} cannot be downloaded, and is not in the cache"
    return folder


def stock_templates() -> list[Path]:
    """Every NAME.jinja in the folder CHAT_TEMPLATES, or else the published models' that TRL ships."""
    folder = os.environ.get("CHAT_TEMPLATES") or distribution("trl").locate_file("trl/chat_templates")
    return sorted(Path(str(folder)).glob("*.jinja"))
