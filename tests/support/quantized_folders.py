"""Folders in the layouts of other tools' quantizers, and checks of how Lathe reads them."""

import shutil

import torch
from program import lathe
from safetensors.torch import load_file, save_file
from scoring import lathe_log_probs, random_rows, reference_log_probs
from tiny_models import edit_json, load

ROWS = random_rows((2, 70))


def quantize_folder(source, folder, config, quantize):
    """`quantize` turns a weight into the tensors of its layer, and the values that they mean."""
    shutil.copytree(source, folder)
    torch.manual_seed(0)
    stored, expected = load_file(source / "model.safetensors"), load_file(source / "model.safetensors")
    for name in [name for name in stored if name.endswith("_proj.weight")]:
        tensors, expected[name] = quantize(stored.pop(name))
        stored |= {name.removesuffix("weight") + key: value.contiguous() for key, value in tensors.items()}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", quantization_config=config)
    return expected


def assert_loads_exactly(folder, expected):
    lathe("export", model=folder, out=folder / "unpacked")
    torch.testing.assert_close(load_file(folder / "unpacked/model.safetensors"), expected, rtol=0, atol=0)
    # Products with blocks round their activations to 8 bits.
    difference = lathe_log_probs(ROWS, model=folder) - reference_log_probs(load(folder / "unpacked"), ROWS)
    assert difference.abs().median() < 0.05


def grid(weight, group):
    """Scales in f16 and zero points, [out, groups]."""
    groups = weight.unflatten(1, (-1, group))
    return (groups.abs().amax(-1) / 7).half(), torch.randint(5, 12, groups.shape[:2])
