"""GGUF files as --model. test_gguf_of_llama_cpp.py has the files that llama.cpp writes."""

import json
import shutil

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType, GGUFReader, quants
from gguf_editing import rewrite
from gguf_families import RUNNABLE, family
from gguf_files import BYTE_LEVEL, export, save_byte_level, settings_of, tensors_of
from lora import tune
from program import lathe, refusal
from safetensors.torch import load_file
from scoring import assert_close, lathe_log_probs, random_rows, reference_log_probs
from tiny_families import Family
from tiny_models import LFS_POINTER, VARIANTS, edit_json, load, save_tiny_model

ROWS = random_rows((2, 70))
SHORT_ROWS = random_rows((2, 9))  # within the windows that llama.cpp ignores, and that files therefore lack
WINDOWED = ("phi3", "ministral", "mistral")
OLDER = ["llama-biases", "llama-wide-heads", "mistral", "qwen2", "qwen3", "gpt2"]
OLDER += [name for name in VARIANTS if name.startswith("rope-")]
QUICK = {"gemma3-capped", "gemma4-e", "gpt_neox", "gpt_oss-tied", "qwen3_5_moe", "gpt2", "rope-llama3"}


def case(name):
    return pytest.param(name, marks=[] if name in QUICK else [pytest.mark.long])


def save(name, folder):
    return RUNNABLE[name].save(folder) if name in RUNNABLE else save_tiny_model(folder, **VARIANTS[name])


@pytest.mark.parametrize("name", [case(name) for name in (*RUNNABLE, *OLDER)])
def test_every_family_reads_back_and_goes_on_to_transformers(tmp_path, name):
    folder = save(name, tmp_path / "model")
    file, rows = export(folder, tmp_path / "model.gguf"), SHORT_ROWS if name in WINDOWED else ROWS
    expected = lathe_log_probs(rows, model=folder)
    assert_close(lathe_log_probs(rows, model=file), expected, 2e-4)
    lathe("export", model=file, format="hf", out=tmp_path / "hf")
    assert_close(reference_log_probs(Family(None).load(tmp_path / "hf"), rows), expected)


def unpacked(file):
    values = {name: tensor.numpy() for name, (_, tensor) in tensors_of(file).items()}
    return rewrite(file, file.with_name("unpacked.gguf"), tensors=values)


def hf_tensors(file):
    lathe("export", model=file, format="hf", out=file.with_suffix(""))
    return load_file(file.with_suffix("") / "model.safetensors")


SMALL_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "full_attention_interval": 2}
IN_BLOCKS = {
    "llama": family("llama", intermediate_size=64),
    "gpt_oss": family("gpt_oss", num_local_experts=4, intermediate_size=32, head_dim=16),
    # The value heads of the first are whole blocks, and those of the second are halves.
    **{
        f"qwen3_5-{width}": family(
            "qwen3_5_text",
            **SMALL_DELTA,
            intermediate_size=64,
            head_dim=32,
            linear_key_head_dim=width,
            linear_value_head_dim=width,
        )
        for width in (32, 16)
    },
}


@pytest.mark.parametrize("name", IN_BLOCKS)
def test_blocks_are_reordered_and_never_rounded_again(tmp_path, name):
    plain = export(IN_BLOCKS[name].save(tmp_path / "model"), tmp_path / "plain.gguf")
    kinds = [GGMLQuantizationType[kind] for kind in ("Q4_1", "Q5_0", "Q8_0", "MXFP4", "Q5_1")]
    matrices = [t for t in GGUFReader(plain).tensors if t.name.endswith("weight") and t.data.ndim > 1]
    blocks = {
        t.name: (quants.quantize(t.data, kinds[i % 5]), kinds[i % 5])
        for i, t in enumerate(matrices)
        if t.data.shape[-1] % 32 == 0
    }
    file = rewrite(plain, tmp_path / "blocks.gguf", tensors=blocks)
    floats = unpacked(file)
    torch.testing.assert_close(hf_tensors(file), hf_tensors(floats), rtol=0, atol=0)
    # Products with blocks round their activations to 8 bits.
    difference = lathe_log_probs(ROWS, model=file) - lathe_log_probs(ROWS, model=floats)
    assert difference.abs().median() < 0.05


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    folder = save_byte_level(tmp_path_factory.mktemp("chatty"), **BYTE_LEVEL["llama-bpe"])
    edit_json(folder / "generation_config.json", do_sample=True, suppress_tokens=[3])
    return export(folder, folder / "model.gguf")


def sample(model, **flags):
    return json.loads(
        lathe("generate", model=model, prompt="Hi", max_new_tokens=12, json=True, **flags).stdout
    )


def test_the_template_the_stop_tokens_and_the_defaults_come_from_the_file(chatty, tmp_path):
    assert sample(chatty)["ids"] == sample(chatty.parent, temperature=0.5)["ids"]
    assert sample(chatty)["prompt_ids"] == sample(chatty.parent)["prompt_ids"]
    lathe("export", model=chatty, format="hf", out=tmp_path)
    generation = json.loads((tmp_path / "generation_config.json").read_text())
    assert generation.pop("suppress_tokens") == [3]
    assert generation == {"temperature": 0.5, "do_sample": True, "eos_token_id": [2, 0, 4]}


def test_a_greedy_model_stays_greedy(chatty, tmp_path):
    folder = shutil.copytree(chatty.parent, tmp_path / "model")
    edit_json(folder / "generation_config.json", do_sample=False)
    assert sample(export(folder, tmp_path / "model.gguf"))["ids"] == sample(folder, temperature=0)["ids"]


def test_an_adapter_finds_its_gguf_base_again(chatty, tmp_path):
    adapter = tune(chatty, tmp_path)
    tuned = lathe_log_probs(ROWS, adapter=adapter)
    assert (tuned - lathe_log_probs(ROWS, model=chatty)).abs().max() > 0.01
    lathe("export", adapter=adapter, format="hf", out=tmp_path / "merged")
    assert_close(tuned, reference_log_probs(load(tmp_path / "merged"), ROWS))
    assert sample(chatty, adapter=adapter)["prompt_ids"] == sample(chatty)["prompt_ids"]


def test_a_file_is_exported_again_as_it_was(chatty, tmp_path):
    again = export(chatty, tmp_path / "model.gguf")
    assert settings_of(again) == settings_of(chatty)
    torch.testing.assert_close(*({n: t[1] for n, t in tensors_of(f).items()} for f in (again, chatty)))


def test_split_files_load_from_any_part_and_need_them_all(chatty, tmp_path):
    rewrite(chatty, tmp_path / "model.gguf", split_max_tensors=5)
    parts = sorted(tmp_path.glob("model-*.gguf"))
    assert len(parts) == 3
    assert torch.equal(lathe_log_probs(ROWS, model=parts[1]), lathe_log_probs(ROWS, model=chatty))
    assert "one of 3 parts" in refusal("explain", model=shutil.copy(parts[0], tmp_path / "renamed.gguf"))
    shutil.copy(parts[1], parts[2])
    assert "is not part 3 of 3" in refusal("explain", model=parts[0])
    parts[2].unlink()
    assert f"{parts[2]}: this part is missing" in refusal("explain", model=parts[0])


def test_fused_experts_and_layers_of_multi_token_prediction(tmp_path):
    file = export(RUNNABLE["qwen3_5_moe"].save(tmp_path / "model"), tmp_path / "model.gguf")
    old = {name: values.numpy() for name, (_, values) in tensors_of(file).items()}
    halves, blocks = [f"blk.0.ffn_{half}_exps.weight" for half in ("gate", "up")], "qwen35moe.block_count"
    layers = settings_of(file)[blocks]
    tensors = dict.fromkeys(halves) | {f"blk.{layers}.nextn.enorm.weight": np.ones(96, "f4")}
    tensors["blk.0.ffn_gate_up_exps.weight"] = np.concatenate([old[half] for half in halves], axis=1)
    keys = {blocks: layers + 1, "qwen35moe.nextn_predict_layers": 1}
    changed = rewrite(file, tmp_path / "changed.gguf", keys, tensors)
    assert torch.equal(lathe_log_probs(ROWS, model=changed), lathe_log_probs(ROWS, model=file))


Q2_K = (np.zeros((96, 84), "u1"), GGMLQuantizationType.Q2_K)
REFUSED = [
    ("general.architecture", {"general.architecture": "mamba"}, {}),
    ("general.type", {"general.type": "adapter"}, {}),
    ("tokenizer.ggml.pre", {"tokenizer.ggml.pre": "falcon"}, {}),
    ("tokenizer.ggml.pre", {"tokenizer.ggml.pre": None}, {}),
    ("tokenizer.ggml.model", {"tokenizer.ggml.model": "bert"}, {}),
    ("tokenizer.ggml.token_type", {"tokenizer.ggml.token_type": [1, 1]}, {}),
    ("tokenizer is damaged", {"tokenizer.ggml.merges": ["no such"]}, {}),
    ("normalizer.lowercase", {"tokenizer.ggml.normalizer.lowercase": True}, {}),
    ("llama.expert_count", {"llama.expert_count": 8}, {}),
    ("llama.attention.causal", {"llama.attention.causal": False}, {}),
    ("llama.attention.clamp_kqv", {"llama.attention.clamp_kqv": 8.0}, {}),
    ("llama.rope.freq_base", {"llama.rope.freq_base": float("nan")}, {}),
    ("llama.rope.scaling.type", {"llama.rope.scaling.type": "other"}, {}),
    ("llama.block_count", {"llama.block_count": 2**31 - 1}, {}),
    ("prism.hadamard.version", {"prism.hadamard.version": 1}, {}),
    ("blk.0.attn_k.weight has shape", {"llama.attention.head_count_kv": 3}, {}),
    ("lacks the tensor blk.1.", {"llama.block_count": 2}, {}),
    ("lacks the tensor output_norm.weight", {}, {"output_norm.weight": None}),
    ("blk.0.attn_q.scale", {}, {"blk.0.attn_q.scale": np.ones(1, "f4")}),
    ("blk.0.attn_q.weight is stored as Q2_K", {}, {"blk.0.attn_q.weight": Q2_K}),
    ("rope_freqs.weight", {}, {"rope_freqs.weight": np.zeros(8, "f4")}),
]


@pytest.mark.parametrize(("named", "keys", "tensors"), REFUSED, ids=[case[0] for case in REFUSED])
def test_what_would_run_differently_is_refused_by_name(chatty, tmp_path, named, keys, tensors):
    message = refusal("generate", model=rewrite(chatty, tmp_path / "bad.gguf", keys, tensors), prompt="a")
    assert "bad.gguf" in message
    assert named in message


def test_a_cut_file_and_a_pointer_are_refused(chatty, tmp_path):
    file = tmp_path / "model.gguf"
    for content, cause in [(chatty.read_bytes()[:-40], "cut short"), (LFS_POINTER.encode(), "git lfs pull")]:
        file.write_bytes(content)
        assert cause in refusal("generate", model=file, prompt="a")
