"""Meta's and lit-llama's checkpoints, adapters and packed data, against PyTorch code of their layout."""

import io
import json
import re
import shlex
import shutil
import struct

import numpy as np
import pytest
import sentencepiece
import torch
from interleaved_llama import (
    InterleavedLlama,
    Shape,
    random_weights,
    save_lit_llama,
    save_meta,
    save_transformers,
)
from program import ROOT, lathe, metrics_of, refusal, rows_of, write_rows
from scoring import assert_close, assert_scores_like, lathe_log_probs, random_rows, reference_log_probs
from tensor_ranks import GREEDY, assert_same_samples
from tiny_models import LFS_POINTER, byte_tokenizer, edit_json, load
from transformers import AutoTokenizer

SHAPE = Shape()
LLAMA_3 = Shape(kv_heads=2, eps=0.01, theta=5e5, scaled=True)
WEIGHTS = random_weights(SHAPE)
REFERENCE = InterleavedLlama(SHAPE, WEIGHTS)
TEXT = "The model reads a short text."


@pytest.fixture(scope="module")
def pieces():
    """A tokenizer.model of 300 tokens, which lit-llama pads to the model's 320."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        input=ROOT / "LICENSE",
        model_writer=model,
        model_type="bpe",
        vocab_size=300,
        character_coverage=1,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    return model.getvalue()


@pytest.fixture
def lit(tmp_path, pieces):
    (tmp_path / "tokenizer.model").write_bytes(pieces)
    return save_lit_llama(tmp_path / "7B", SHAPE, WEIGHTS)


@pytest.fixture
def meta(tmp_path, pieces):
    (tmp_path / "tokenizer.model").write_bytes(pieces)
    return save_meta(tmp_path / "13B", SHAPE, WEIGHTS, shards=2)


def refusal_of(model, **flags):
    return refusal("generate", model=model, prompt="a", **flags)


def test_three_layouts_give_the_same_bits(tmp_path, lit, meta):
    folder = save_transformers(tmp_path / "hf", SHAPE, WEIGHTS)
    rows = random_rows()
    expected = lathe_log_probs(rows, model=folder)
    assert_close(expected, reference_log_probs(REFERENCE, rows))
    whole = save_meta(tmp_path / "whole", SHAPE, WEIGHTS)
    by_rows = save_meta(tmp_path / "by-rows", SHAPE, WEIGHTS, shards=4, embedding_axis=0)
    for model in [lit, lit.parent, meta, meta / "consolidated.01.pth", whole, by_rows]:
        assert torch.equal(lathe_log_probs(rows, model=model), expected), model


@pytest.mark.long
@pytest.mark.needs("mpirun", "cpu")
def test_tensor_ranks_read_their_own_parts(lit, meta):
    for model in (lit, meta):
        assert_same_samples(2, model=model, prompt="Turn the handle", **GREEDY)


def test_llama_3_settings_reach_lathe_and_transformers(tmp_path):
    weights = random_weights(LLAMA_3, torch.bfloat16)
    reference = InterleavedLlama(LLAMA_3, weights)
    folder = save_meta(tmp_path / "meta", LLAMA_3, weights, shards=2, embedding_axis=0)
    assert_scores_like(reference, model=folder)
    lathe("export", model=folder, out=tmp_path / "hf", dtype=None)
    rows = random_rows()
    assert_close(reference_log_probs(load(tmp_path / "hf"), rows), reference_log_probs(reference, rows))
    assert json.loads((tmp_path / "hf/config.json").read_text())["dtype"] == "bfloat16"


def test_a_trainers_checkpoint_is_unwrapped(lit):
    wrapped = {f"_orig_mod.{name}": tensor for name, tensor in WEIGHTS.items()}
    state = {"model": wrapped, "optimizer": {"state": WEIGHTS, "lr": 0.1}, "step": 3}
    torch.save(state, lit)
    assert_scores_like(REFERENCE, model=lit)
    torch.save({"a": WEIGHTS, "b": WEIGHTS}, lit)
    assert "one model" in refusal_of(lit)


def test_heads_that_no_file_tells(tmp_path, lit):
    (lit.parent / "params.json").unlink()
    assert "n_heads" in refusal_of(lit)
    shape = Shape(width=256, heads=2, kv_heads=2, layers=1)
    weights = random_weights(shape)
    torch.save(weights, lit)
    assert_scores_like(InterleavedLlama(shape, weights), model=lit)
    assert "taken to have 2" in lathe("generate", model=lit, prompt="a", max_new_tokens=1).stderr


@pytest.mark.parametrize("bits", [4, 8])
def test_gptq(lit, bits):
    stored, restored = dict(WEIGHTS), dict(WEIGHTS)
    for name in [name for name in WEIGHTS if name.endswith("weight") and "wte" not in name]:
        weight, module = stored.pop(name), name.removesuffix(".weight")
        low, high = weight.aminmax(dim=1, keepdim=True)
        scales = (high - low) / (2**bits - 1)
        zeros = (-low / scales).round()
        codes = ((weight / scales).round() + zeros).clamp(0, 2**bits - 1).byte()
        restored[name] = (codes - zeros) * scales
        packed = codes if bits == 8 else codes[:, 0::2] | codes[:, 1::2] << 4
        stored[f"{module}.quant_weight"] = packed.t().contiguous().t()
        stored |= {f"{module}.scales": scales, f"{module}.zeros": zeros}
    file = lit.with_name(f"llama-gptq.{bits}bit.pth")
    torch.save(stored, file)
    assert_scores_like(InterleavedLlama(SHAPE, restored), model=file)
    torch.save(stored | {"lm_head.scales": stored["lm_head.scales"].repeat(1, 2)}, file)
    assert "one scale a row" in refusal_of(file)


@pytest.mark.parametrize("is_tied", [False, True])
def test_an_adapter_fits_its_base_in_every_layout(tmp_path, pieces, is_tied):
    weights = WEIGHTS | {"lm_head.weight": WEIGHTS["transformer.wte.weight"].clone()} if is_tied else WEIGHTS
    (tmp_path / "tokenizer.model").write_bytes(pieces)
    meta = save_meta(tmp_path / "meta", SHAPE, weights, shards=2)
    data = write_rows(tmp_path / "rows.jsonl", [{"text": TEXT}])
    lathe("finetune", model=meta, data=data, out=tmp_path / "lora", steps=2, lr=0.01)
    rows = random_rows([20])
    expected = lathe_log_probs(rows, adapter=tmp_path / "lora")
    for save in [save_lit_llama, save_transformers]:
        model = save(tmp_path / save.__name__, SHAPE, weights)
        assert torch.equal(lathe_log_probs(rows, model=model, adapter=tmp_path / "lora"), expected)


def test_a_full_fine_tune_loads_in_transformers(tmp_path, lit, pieces):
    data, out = write_rows(tmp_path / "rows.jsonl", [{"text": TEXT}]), tmp_path / "out"
    lathe("finetune", model=lit, data=data, out=out, method="full", steps=2, lr=1e-3)
    processor = sentencepiece.SentencePieceProcessor(model_proto=pieces)
    ids = processor.encode(TEXT, add_bos=True)
    start = -reference_log_probs(REFERENCE, [[*ids, processor.eos_id()]]).mean()
    assert_close(metrics_of(out)[0]["loss"], start)
    assert_scores_like(load(out), model=out)
    assert AutoTokenizer.from_pretrained(out).encode(TEXT) == ids


def test_llama_3_takes_the_tokenizer_of_its_repository(tmp_path):
    folder = save_meta(tmp_path / "original", SHAPE, WEIGHTS)
    (folder / "tokenizer.model").write_text("IQ== 0\nIg== 1\n")
    assert "tokenizer.json" in refusal_of(folder)
    byte_tokenizer().save_pretrained(tmp_path)
    row = rows_of(lathe("generate", model=folder, prompt=TEXT, max_new_tokens=1, json=True).stdout)[0]
    assert row["prompt_ids"] == byte_tokenizer().encode(TEXT)


def resave(path, change):
    torch.save(change(torch.load(path)), path)


def cut(path):
    path.write_bytes(path.read_bytes()[:-1])


FAULTS = {
    "consolidated.01.pth: is missing": lambda at: (at / "consolidated.01.pth").unlink(),
    "params.json: is missing": lambda at: (at / "params.json").unlink(),
    "holds no tokenizer": lambda at: (at.parent / "tokenizer.model").unlink(),
    '"n_heads" is 5': lambda at: edit_json(at / "params.json", n_heads=5),
    '"moe"': lambda at: edit_json(at / "params.json", moe={"num_experts": 8}),
    "unused: model.layers.2": lambda at: edit_json(at / "params.json", n_layers=2),
    "k_proj.weight has shape": lambda at: edit_json(at / "params.json", n_kv_heads=2),
    "shards from one model": lambda at: resave(
        at / "consolidated.01.pth", lambda shard: {name: shard[name].half() for name in shard}
    ),
    "git lfs pull": lambda at: (at / "consolidated.01.pth").write_text(LFS_POINTER),
    "consolidated.01.pth: is incomplete": lambda at: cut(at / "consolidated.01.pth"),
    "neither Meta's": lambda at: torch.save({"a": torch.ones(1)}, at / "consolidated.00.pth"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_faults_are_named(meta, fault):
    FAULTS[fault](meta)
    assert fault in refusal_of(meta)


def random_adapter(kind):
    torch.manual_seed(2)
    tensors, width = {}, SHAPE.width
    for layer in range(SHAPE.layers):
        at = f"transformer.h.{layer}.attn"
        if kind == "lora":
            tensors[f"{at}.c_attn.lora_A"] = 0.1 * torch.randn(2 * 3, width)
            tensors[f"{at}.c_attn.lora_B"] = 0.1 * torch.randn(2 * width, 3)
        elif layer >= (1 if kind == "scalar-gates" else 2):
            tensors[f"{at}.adapter_wte.weight"] = torch.randn(10, width)
            tensors[f"{at}.gating_factor"] = torch.randn(
                1 if kind == "scalar-gates" else (1, SHAPE.heads, 1, 1)
            )
    for name, weight in WEIGHTS.items() if kind == "v2" else []:
        if weight.ndim == 1:
            tensors[name] = weight + 0.1 * torch.randn_like(weight)
        elif "wte" not in name:
            tensors[name.replace("weight", "adapter_scale")] = 1 + 0.2 * torch.randn(len(weight))
            tensors[name.replace("weight", "adapter_bias")] = 0.2 * torch.randn(len(weight))
    return {name: tensor.bfloat16() for name, tensor in tensors.items()}


@pytest.mark.parametrize("kind", ["lora", "v1", "scalar-gates", "v2"])
def test_adapters(tmp_path, lit, kind):
    adapter, file = random_adapter(kind), tmp_path / "adapter.pth"
    torch.save(adapter, file)
    assert_scores_like(InterleavedLlama(SHAPE, WEIGHTS | adapter), model=lit, adapter=file)
    assert "--adapter" in refusal_of(file)
    adapter.popitem()
    torch.save(adapter, file)
    assert "missing: " in refusal_of(lit, adapter=file)


def test_lora_merges_and_needs_its_base(tmp_path, lit):
    adapter, file = random_adapter("lora"), tmp_path / "lora.pth"
    torch.save(adapter, file)
    assert "alpha" in lathe("export", model=lit, adapter=file, out=tmp_path / "merged").stderr
    assert_scores_like(InterleavedLlama(SHAPE, WEIGHTS | adapter), model=tmp_path / "merged")
    assert "--model" in refusal_of(None, adapter=file)
    assert "--model" in refusal_of(lit, adapter=lit)


def test_an_adapter_is_prompted_as_lit_llama_does(tmp_path, lit, pieces):
    torch.save(random_adapter("v1"), tmp_path / "adapter.pth")
    (tmp_path / "style.txt").write_text("Q {instruction} A")
    alpaca = (
        "Below is an instruction that describes a task. Write a response that appropriately completes the "
        f"request.\n\n### Instruction:\n{TEXT}\n\n### Response:"
    )
    source = {"model": lit, "adapter": tmp_path / "adapter.pth", "prompt": TEXT, "max_new_tokens": 1}
    styles = {alpaca: {}, TEXT: {"raw": True}, f"Q {TEXT} A": {"prompt_style": tmp_path / "style.txt"}}
    for prompt, flags in styles.items():
        row = rows_of(lathe("generate", json=True, **source, **flags).stdout)[0]
        assert row["prompt_ids"] == sentencepiece.SentencePieceProcessor(model_proto=pieces).encode(
            prompt, add_bos=True
        )


CHUNK = 500
TOKENS = np.random.default_rng(0).integers(2, 300, 2 * CHUNK + 7)


def write_chunks(prefix, tokens, code=8, dtype="<u2"):
    prefix.parent.mkdir(exist_ok=True)
    padded = np.pad(tokens, (0, -len(tokens) % CHUNK), constant_values=1).astype(dtype).reshape(-1, CHUNK)
    files = [prefix.with_name(f"{prefix.name}_{index:010}.bin") for index in range(len(padded))]
    for file, chunk in zip(files, padded, strict=True):
        file.write_bytes(b"LITPKDS" + struct.pack("<QBQ", 1, code, CHUNK) + chunk.tobytes())
    return files


def shown(path):
    return [row["ids"] for row in rows_of(lathe("corpus", "show", path, count=9, json=True).stdout)]


@pytest.mark.parametrize(("code", "dtype"), [(8, "<u2"), (4, "<i4")])
def test_chunks_are_read_without_their_padding(tmp_path, code, dtype):
    files = write_chunks(tmp_path / "c4", TOKENS, code, dtype)
    write_chunks(tmp_path / "book", TOKENS[:40], code, dtype)
    chunks = [TOKENS[at : at + CHUNK].tolist() for at in range(0, len(TOKENS), CHUNK)]
    assert shown(files[1]) == chunks[1:2]
    assert shown(tmp_path / "c4") == chunks
    assert shown(tmp_path) == [TOKENS[:40].tolist(), *chunks]
    assert json.loads(lathe("corpus", "info", tmp_path, json=True).stdout)["tokens"] == len(TOKENS) + 40


def test_pretraining_on_chunks(tmp_path, lit):
    files = write_chunks(tmp_path / "data/c4", TOKENS)
    lathe("corpus", "merge", tmp_path / "data", out=tmp_path / "merged")
    # One step covers every window, and windows cross from chunk to chunk.
    windows = [TOKENS[at : at + 65].tolist() for at in range(0, len(TOKENS) - 64, 64)]
    expected = -reference_log_probs(REFERENCE, windows).mean()
    for data in [[tmp_path / "data"], files, [tmp_path / "merged"]]:
        out = tmp_path / "out"
        lathe("pretrain", "--data", *data, model=lit, out=out, seq=64, batch=len(windows), steps=1)
        assert_close(metrics_of(out)[0]["loss"], expected)
        shutil.rmtree(out)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data[:-1], "do not fit"),
        (lambda data: b"", "does not start"),
        (lambda data: data[:7] + b"\2" + data[8:], "version 2"),
        (lambda data: data[:15] + b"\6" + data[16:], "not token ids"),
        (lambda data: data[:15] + b"\3" + data[16:], "int16"),
    ],
)
def test_a_damaged_chunk_is_named(tmp_path, change, cause):
    file = write_chunks(tmp_path / "c4", TOKENS)[1]
    file.write_bytes(change(file.read_bytes()))
    message = refusal("corpus", "info", tmp_path)
    assert file.name in message
    assert cause in message


def commands_of_the_guide():
    guide = (ROOT / "docs/lit-llama.md").read_text().replace("\\\n", "")
    shorthands = dict(re.findall(r"`([MD])` (?:stands )?for `(.*?)`", guide))
    in_block = re.findall(r"^lathe (.*)", guide, re.MULTILINE)
    in_table = re.findall(r"^\|.*?\| `(\w+ [^`]*--[^`]*)`", guide, re.MULTILINE)
    return [
        shlex.split(re.sub(r"\b[MD]\b", lambda word: shorthands[word[0]], command))
        for command in in_block + in_table
    ]


def test_the_guides_commands_run(tmp_path, pieces, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_meta(tmp_path / "checkpoints/llama/7B", SHAPE, WEIGHTS)
    lit = save_lit_llama(tmp_path / "checkpoints/lit-llama/7B", SHAPE, WEIGHTS)
    for folder in (".", "checkpoints/llama", "checkpoints/lit-llama"):
        (tmp_path / folder / "tokenizer.model").write_bytes(pieces)
    shutil.copy(lit, "TUNED.pth")
    shutil.copy(lit.with_name("params.json"), ".")
    (tmp_path / "out/lora/alpaca").mkdir(parents=True)
    for file in ("ADAPTER.pth", "out/lora/alpaca/lit-llama-lora-finetuned.pth"):
        torch.save(random_adapter("lora"), file)
    rows = [{"instruction": "Read.", "input": given, "output": TEXT} for given in ("", TEXT)]
    (tmp_path / "alpaca_data_cleaned.json").write_text(json.dumps(rows))
    (tmp_path / "input.txt").write_text(TEXT * 80)
    (tmp_path / "data").mkdir()
    write_chunks(tmp_path / "data/lit-redpajama/c4", np.tile(TOKENS, 3))

    commands = commands_of_the_guide()
    assert {words[0] for words in commands} == {
        "generate",
        "finetune",
        "pretrain",
        "score",
        "export",
        "corpus",
    }
    for index, words in enumerate(commands):
        places = {"OUT": f"result-{index}", "llama-7b": "llama-tiny"}
        line = [places.get(word, word) for word in words]
        assert lathe(*line, dry_run="llama-7b" in words or None).stdout, words
