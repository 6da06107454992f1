"""Model folders that transformers saved, and that were then damaged or given settings Lathe lacks."""

import shutil

import pytest
from program import refusal
from safetensors.torch import load_file, save_file
from scoring import assert_scores_like
from tiny_models import LFS_POINTER, VARIANTS, edit_json, load, save_tiny_model


def refusal_of(folder):
    return refusal("generate", model=folder, prompt="a")


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("llama", "model_type", "gemma2"),
        ("llama", "hidden_act", "relu2"),
        ("llama", "partial_rotary_factor", 0.5),
        ("llama", "rope_scaling", {"type": "dynamic", "factor": 2.0}),
        ("llama", "rope_parameters", {"rope_type": "longrope", "rope_theta": 1e4}),
        ("llama", "quantization_config", {"quant_method": "gptq", "bits": 4}),
        ("llama", "num_key_value_heads", 4),
        ("llama", "is_causal", False),
        ("qwen3", "layer_types", ["full_attention", "linear_attention"]),
        ("gpt2", "add_cross_attention", True),
        ("gpt2", "activation_function", "mish"),
    ],
)
def test_unsupported_settings_are_refused_by_name(tiny, tmp_path, name, key, value):
    folder = shutil.copytree(tiny(name), tmp_path / "model")
    edit_json(folder / "config.json", **{key: value})
    message = refusal_of(folder)
    assert "config.json" in message
    assert key in message


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        pytest.param(lambda shard: shard.write_bytes(shard.read_bytes()[:-1]), "bytes", id="cut"),
        pytest.param(lambda shard: shard.write_text(LFS_POINTER), "git lfs pull", id="pointer"),
        pytest.param(lambda shard: shard.unlink(), "missing", id="removed"),
    ],
)
def test_a_damaged_shard_is_named(tmp_path, damage, cause):
    save_tiny_model(tmp_path, shard_size="200KB", **VARIANTS["llama"])
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    damage(shard)
    message = refusal_of(tmp_path)
    assert shard.name in message
    assert cause in message.replace(str(tmp_path), "")


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"num_hidden_layers": 3}, "missing: model.layers.2."),
        ({"num_hidden_layers": 1}, "unused: model.layers.1."),
        ({"intermediate_size": 144}, "has shape"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings"),
    ],
    ids=str,
)
def test_weights_that_do_not_fit_the_config_are_refused(tiny, tmp_path, changes, fault):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    edit_json(folder / "config.json", **changes)
    assert fault in refusal_of(folder)


def test_a_second_copy_of_a_tied_head_is_accepted(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama-tied"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors, folder / "model.safetensors")
    assert_scores_like(load(tiny("llama-tied")), model=folder)
