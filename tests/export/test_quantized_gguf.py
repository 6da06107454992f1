"""GGUF's mixes of block formats, merging into a quantized base, GGUF adapters and export's own check."""

import re

import gguf_families
import pytest
import torch
from gguf import GGUFReader
from gguf_files import (
    BYTE_LEVEL,
    PROSE,
    expected_tensors,
    export,
    lathe_ids,
    save_byte_level,
    settings_of,
    tensors_of,
)
from lora import ROWS, save_peft_adapter, tune
from program import lathe, metrics_of, refusal, write_rows
from scoring import assert_close, lathe_log_probs
from tiny_models import POSITIONS, llama, load, save_tiny_model
from transformers import AddedToken, AutoTokenizer

WIDE = llama(hidden_size=256, num_attention_heads=8, intermediate_size=288, num_hidden_layers=3)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("wide") / "base", **WIDE)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("calibration") / "text.txt"
    path.write_text(PROSE[: 6 * POSITIONS])
    return path


def types_of(file):
    return {tensor.name: tensor.tensor_type.name for tensor in GGUFReader(file).tensors}


def reported_divergence(done):
    return float(re.search(r"KL divergence from the source is (\S+),", done.stdout)[1])


@pytest.mark.parametrize(
    ("mix", "number", "types", "error"),
    [
        ("q8_0", 7, "Q8_0 Q8_0 Q8_0 Q8_0 Q8_0", 0.006),
        ("q4_0", 2, "Q4_0 Q4_0 Q4_0 Q4_0 Q6_K", 0.09),
        ("iq4_nl", 25, "IQ4_NL Q5_K IQ4_NL IQ4_NL Q6_K", 0.08),
        ("q4_k_m", 15, "Q4_K Q6_K Q5_0 Q8_0 Q6_K", 0.08),
        ("q5_k_m", 17, "Q5_K Q6_K Q5_1 Q8_0 Q6_K", 0.04),
        ("q6_k", 18, "Q6_K Q6_K Q8_0 Q8_0 Q6_K", 0.02),
    ],
)
def test_a_mix_has_its_types_and_is_what_loading_makes(tmp_path, base, mix, number, types, error):
    file = export(base, tmp_path / "model.gguf", quantize=mix)
    tensors = tensors_of(file)
    names = ["blk.0.attn_q", "blk.2.attn_v", "blk.0.ffn_down", "blk.2.ffn_down", "output"]
    assert [tensors[name + ".weight"][0] for name in names] == types.split()
    assert settings_of(file)["general.file_type"] == number
    for name, weight in expected_tensors(load(base)).items():
        assert (tensors[name][1] - weight).norm() <= error * weight.norm(), name
    assert torch.equal(lathe_log_probs(ROWS, model=file), lathe_log_probs(ROWS, model=base, quantize=mix))


@torch.no_grad()
def divergence(file, base, ids):
    """From the base, by transformers with the weights that the gguf package unpacks."""
    model, rounded = load(base), tensors_of(file)
    source = model(ids).logits.log_softmax(-1)
    for name, weight in zip(expected_tensors(model), model.parameters(), strict=True):
        values = rounded[name][1]
        if re.search("attn_[qk]", name):
            values = values.unflatten(0, (-1, model.config.head_dim // 2, 2)).transpose(1, 2)
        weight.copy_(values.reshape(weight.shape))
    return (source.exp() * (source - model(ids).logits.log_softmax(-1))).sum(-1).mean().item()


@pytest.mark.parametrize("mix", ["iq4_nl", "q4_k_m"])
def test_calibration_lowers_the_divergence_at_no_larger_size(tmp_path, base, text, mix):
    plain = export(base, tmp_path / "a.gguf", quantize=mix)
    calibrated = export(base, tmp_path / "b.gguf", quantize=mix, calibration=text)
    assert calibrated.stat().st_size <= plain.stat().st_size
    held_out = torch.tensor([lathe_ids(base, PROSE[6 * POSITIONS :][:POSITIONS])[:POSITIONS]])
    assert divergence(calibrated, base, held_out) < 0.8 * divergence(plain, base, held_out)


def test_bits_go_to_the_matrices_that_matter(tmp_path, base, text):
    model = load(base)
    with torch.no_grad():
        for layer in model.model.layers[1:]:
            layer.self_attn.o_proj.weight *= 1e-3
            layer.mlp.down_proj.weight *= 1e-3
    changed = save_tiny_model(tmp_path / "changed", **WIDE)
    model.save_pretrained(changed)
    types = types_of(export(changed, tmp_path / "model.gguf", quantize="q4_k_m", calibration=text))
    small = {"Q4_K", "IQ4_NL", "F32"}
    assert all(kind in small for name, kind in types.items() if re.match(r"blk\.[12]\.(ffn|attn_[qo])", name))
    assert types["blk.0.attn_v.weight"] not in small


@pytest.mark.parametrize("name", ["qwen3_5", "gpt_neox", "granitemoehybrid", "qwen3_moe"])
def test_calibrated_blocks_follow_the_files_order_of_rows_and_columns(tmp_path, text, name):
    model = gguf_families.RUNNABLE[name].save(tmp_path / "model")
    exact = tensors_of(export(model, tmp_path / "exact.gguf"))
    rounded = tensors_of(export(model, tmp_path / "rounded.gguf", quantize="q8_0", calibration=text))
    assert any(kind == "Q8_0" for kind, _ in rounded.values())
    for tensor, (_, values) in exact.items():
        assert (rounded[tensor][1] - values).norm() <= 0.03 * values.norm(), tensor


def test_merging_keeps_the_bases_types_and_the_adapters_effect(tmp_path, base):
    file, adapter = export(base, tmp_path / "base.gguf", quantize="q4_k_m"), tmp_path / "adapter"
    save_peft_adapter(base, adapter, target_modules=["q_proj", "down_proj"], lora_alpha=0.1)
    exact = tensors_of(export(file, tmp_path / "exact.gguf", adapter=adapter, any_base=True, dtype="f32"))
    merged = export(file, tmp_path / "merged.gguf", adapter=adapter, any_base=True, dtype=None)
    before, after = tensors_of(file), tensors_of(merged)
    assert types_of(merged) == types_of(file)
    assert settings_of(merged)["general.file_type"] == 15
    adapted = [name for name in before if re.search("attn_q|ffn_down", name)]
    update, change = (
        torch.cat([(tensors[name][1] - before[name][1]).flatten() for name in adapted])
        for tensors in (exact, after)
    )
    assert update @ change / (update @ update) == pytest.approx(1, abs=0.15)
    assert all(torch.equal(after[name][1], before[name][1]) for name in before.keys() - adapted)


def test_a_gguf_adapter_holds_the_update_of_each_tensor(tmp_path):
    for name in ("qwen3_5", "granitemoehybrid", "qwen3_moe"):
        model, adapter = gguf_families.RUNNABLE[name].save(tmp_path / name), tmp_path / f"{name}-adapter"
        rows = tmp_path / "rows.jsonl"
        rows.write_text('{"text": "Turn the handle slowly."}\n')
        lathe("finetune", model=model, data=rows, out=adapter, steps=2, batch=1, lr=0.05, lora_alpha=5)
        lathe("export", adapter=adapter, format="gguf-lora", out=tmp_path / f"{name}.lora.gguf")
        low_rank = tensors_of(tmp_path / f"{name}.lora.gguf")
        settings = settings_of(tmp_path / f"{name}.lora.gguf")
        assert (settings["general.type"], settings["adapter.type"]) == ("adapter", "lora")
        before = tensors_of(export(model, tmp_path / f"{name}.gguf"))
        merged = tensors_of(export(model, tmp_path / f"{name}.merged.gguf", adapter=adapter))
        for tensor, (_, values) in before.items():
            if f"{tensor}.lora_a" in low_rank:
                a, b = (low_rank.pop(f"{tensor}.lora_{half}")[1] for half in "ab")
                values += settings["adapter.lora.alpha"] / a.shape[-2] * b @ a
            assert_close(values, merged[tensor][1], 1e-5)
        assert not low_rank


def test_a_gguf_adapter_refuses_what_it_cannot_hold(tmp_path, base):
    save_peft_adapter(base, tmp_path / "dora", use_dora=True)
    flags = {"format": "gguf-lora", "out": tmp_path / "lora.gguf"}
    assert "lora_magnitude_vector" in refusal("export", adapter=tmp_path / "dora", **flags)
    assert "needs --adapter" in refusal("export", model=base, **flags)
    assert "needs --format gguf" in refusal("export", model=base, quantize="q6_k", out=tmp_path / "folder")
    assert not (tmp_path / "lora.gguf").exists()


def test_export_reports_how_far_the_result_is_from_its_source(tmp_path, base):
    for name, kind in (("folder", "hf"), ("exact.gguf", "gguf"), ("model.lathe", "program")):
        done = lathe("export", model=base, format=kind, out=tmp_path / name)
        assert "has the same tokens" in done.stdout
        assert reported_divergence(done) < 1e-9
    done = lathe("export", model=base, quantize="q4_0", out=tmp_path / "rounded.gguf")
    ids = torch.tensor([lathe_ids(base, PROSE[:127])])
    assert 0.5 < reported_divergence(done) / divergence(tmp_path / "rounded.gguf", base, ids) < 2
    assert "KL" not in lathe("export", model=base, no_check=True, out=tmp_path / "unchecked.gguf").stdout


@pytest.mark.parametrize("kind", ["gguf", "gguf-lora"])
def test_the_adapters_base_is_not_replaced(tmp_path, base, kind):
    file = export(base, tmp_path / "base.gguf", quantize="q8_0")
    (tmp_path / "adapter").mkdir()
    before, adapter = file.read_bytes(), tune(file, tmp_path / "adapter")
    message = refusal("export", adapter=adapter, format=kind, out=file, overwrite=True)
    assert "is the adapter's base model" in message
    assert file.read_bytes() == before


def test_a_head_that_the_adapter_unties_gets_the_embeddings_type(tmp_path):
    base = save_tiny_model(tmp_path / "base", **WIDE | {"tie_word_embeddings": True})
    file = export(base, tmp_path / "base.gguf", quantize="q4_k_m")
    model = save_peft_adapter(base, tmp_path / "adapter", modules_to_save=["lm_head"])
    with torch.no_grad():
        model.get_output_embeddings().modules_to_save["default"].weight += 0.1
    model.save_pretrained(tmp_path / "adapter")
    merged = export(file, tmp_path / "merged.gguf", adapter=tmp_path / "adapter", any_base=True, dtype=None)
    assert types_of(merged) == types_of(file) | {"output.weight": "Q6_K"}


def test_the_name_mentions_phi_3_only_if_the_tokenizer_strips_as_it_does(tmp_path):
    model = save_byte_level(tmp_path / "model", **BYTE_LEVEL["gpt-2"])
    assert settings_of(export(model, tmp_path / "Phi-3-phi3.gguf"))["general.name"] == "Phi 3-phi 3"
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens([AddedToken("<|end|>", rstrip=True, special=True)], special_tokens=True)
    tokenizer.save_pretrained(model)
    file = export(model, tmp_path / "tuned.gguf")
    assert settings_of(file)["general.name"] == "tuned (Phi-3)"
    assert lathe_ids(file, "<|end|>\n a") == lathe_ids(model, "<|end|>\n a")


def test_full_preference_tuning_of_a_quantized_base_starts_at_its_reference(tmp_path, base):
    file = export(base, tmp_path / "base.gguf", quantize="q4_k_m")
    data = write_rows(
        tmp_path / "pairs.jsonl", [{"prompt": "Turn the", "chosen": " key.", "rejected": " page."}]
    )
    lathe("dpo", model=file, method="full", data=data, steps=1, batch=1, out=tmp_path / "out")
    assert metrics_of(tmp_path / "out")[0]["reward_margin"] == pytest.approx(0, abs=1e-4)
