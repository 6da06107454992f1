"""A 7B model is exported, and run and tuned in int4, in little memory. This needs 28 GB of disk."""

import json
import math
import shutil
import struct
import subprocess
import sys
import time

import pytest
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from program import command_line, write_rows
from safetensors.torch import save_file
from tiny_models import byte_tokenizer
from transformers import AutoModelForCausalLM, LlamaConfig

pytestmark = pytest.mark.long

# A small process in between, because a child of this one would count our memory as its own.
METER = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds llama-7b in bf16, whose tensors all start the same random values, and an adapter for it."""
    folder, config = tmp_path_factory.mktemp("7b"), LlamaConfig(dtype="bfloat16")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    config.save_pretrained(folder / "base")
    byte_tokenizer().save_pretrained(folder / "base")
    header, end = {}, 0
    for name, weight in model.named_parameters():
        start, end = end, end + 2 * weight.numel()
        header[name] = {"dtype": "BF16", "shape": list(weight.shape), "data_offsets": [start, end]}
    values = (torch.randn(999_983) * 0.02).bfloat16().view(torch.int16).repeat(132).numpy()
    text = json.dumps(header).encode()
    with (folder / "base/model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for entry in header.values():
            file.write(values[: math.prod(entry["shape"])])

    lora = LoraConfig(r=8, target_modules="all-linear")
    shapes = get_peft_model_state_dict(get_peft_model(model, lora))
    lora.save_pretrained(folder / "adapter")
    tensors = {name: torch.randn(weight.shape) * 0.01 for name, weight in shapes.items()}
    save_file(tensors, folder / "adapter/adapter_model.safetensors")
    yield folder
    shutil.rmtree(folder)


def peak_gigabytes(*words, **flags):
    line, start = command_line(*words, dtype=None, **flags), time.monotonic()
    done = subprocess.run([sys.executable, "-c", METER, *line], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    peak = int(done.stdout.split()[-1]) * 1024 / 1e9
    print(f"\n{' '.join(line[1:])}: {peak:.2f} GB, {time.monotonic() - start:.0f} s")
    return peak


@pytest.mark.parametrize(
    "flags", [{"format": "hf"}, {"format": "gguf", "quantize": "int4"}], ids=["hf", "gguf"]
)
def test_exporting_takes_under_2_gb(folder, flags):
    source = {"model": folder / "base", "adapter": folder / "adapter"}
    assert peak_gigabytes("export", out=folder / "out/model", **source, **flags) < 2
    shutil.rmtree(folder / "out")


def test_generating_in_int4_takes_under_5_gb(folder):
    source = {"model": folder / "base", "adapter": folder / "adapter", "quantize": "int4"}
    prompt = write_rows(folder / "prompt.jsonl", [{"ids": list(range(3, 35))}])
    assert (
        peak_gigabytes("generate", input=prompt, max_new_tokens=16, ignore_eos=True, json=True, **source) < 5
    )


def test_a_qlora_step_in_int4_takes_under_8_gb(folder):
    data = write_rows(folder / "examples.jsonl", [{"text": "x" * 256}] * 2)  # fills a micro-batch
    flags = {"model": folder / "base", "data": data, "out": folder / "tuned", "quantize": "int4"}
    assert peak_gigabytes("finetune", steps=1, batch=2, **flags) < 8
