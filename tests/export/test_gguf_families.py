"""Each family's GGUF file, as the gguf package reads it. test_llama_cpp.py runs them."""

import pytest
import torch
from gguf import MODEL_ARCH_NAMES, MODEL_TENSORS, TENSOR_NAMES
from gguf_families import REFUSED, RUNNABLE
from gguf_files import export, settings_of, tensors_of
from program import lathe, refusal

ARCHITECTURES = {name: architecture for architecture, name in MODEL_ARCH_NAMES.items()}


@pytest.mark.parametrize("name", [name for name in RUNNABLE if name != "gemma3-62-layers"])
def test_llama_cpp_knows_every_tensors_name(tmp_path, name):
    file = export(RUNNABLE[name].save(tmp_path / "model"), tmp_path / "model.gguf")
    settings = settings_of(file)
    architecture = settings["general.architecture"]
    known = {
        TENSOR_NAMES[tensor].format(bid=block)
        for tensor in MODEL_TENSORS[ARCHITECTURES[architecture]]
        for block in range(settings[f"{architecture}.block_count"])
    }
    assert {name.removesuffix(".weight").removesuffix(".bias") for name in tensors_of(file)} <= known


@pytest.mark.parametrize(("setting", "family"), REFUSED, ids=[setting for setting, _ in REFUSED])
def test_what_llama_cpp_would_run_differently_is_refused(tmp_path, setting, family):
    message = refusal("export", model=family.save(tmp_path / "model"), out=tmp_path / "model.gguf")
    assert setting in message
    assert "llama.cpp" in message
    assert not (tmp_path / "model.gguf").exists()


def test_gemma3s_norms_gain_their_one_and_the_scale_of_the_scores(tmp_path):
    family = RUNNABLE["gemma3-capped"]
    layer = family.load(family.save(tmp_path / "model")).model.layers[1]
    ours = tensors_of(export(tmp_path / "model", tmp_path / "model.gguf"))
    torch.testing.assert_close(ours["blk.1.ffn_norm.weight"][1], layer.pre_feedforward_layernorm.weight + 1)
    queries = (layer.self_attn.q_norm.weight + 1) * layer.self_attn.scaling
    torch.testing.assert_close(ours["blk.1.attn_q_norm.weight"][1] * 24**-0.5, queries)


def test_neoxs_queries_come_first_and_its_tied_head_is_written_out(tmp_path):
    family = RUNNABLE["gpt_neox-tied"]
    model = family.load(family.save(tmp_path / "model")).gpt_neox
    ours = tensors_of(export(tmp_path / "model", tmp_path / "model.gguf"))
    by_head = model.layers[0].attention.query_key_value.weight.unflatten(0, (6, 3, 16))
    assert torch.equal(ours["blk.0.attn_qkv.weight"][1], by_head.transpose(0, 1).flatten(0, 2))
    assert torch.equal(ours["output.weight"][1], model.embed_in.weight)


def test_a_program_of_a_multimodal_model_gives_the_same_file_as_its_folder(tmp_path):
    folder, program = RUNNABLE["gemma4"].save(tmp_path / "model"), tmp_path / "model.lathe"
    lathe("export", model=folder, format="program", out=program)
    files = [export(model, tmp_path / f"{i}/model.gguf") for i, model in enumerate([folder, program])]
    assert files[0].read_bytes() == files[1].read_bytes()


def test_experts_are_quantized_as_stacks_and_routers_are_not(tmp_path):
    family = RUNNABLE["qwen3_moe"]
    experts = family.load(family.save(tmp_path / "model")).model.layers[1].mlp.experts
    ours = tensors_of(export(tmp_path / "model", tmp_path / "model.gguf", quantize="int8"))
    gate, up = experts.gate_up_proj.chunk(2, dim=1)
    for name, values in {"gate": gate, "up": up, "down": experts.down_proj}.items():
        kind, rounded = ours[f"blk.1.ffn_{name}_exps.weight"]
        assert kind == "Q8_0"
        torch.testing.assert_close(rounded, values, atol=values.abs().max().item() / 127, rtol=0)
    assert ours["blk.1.ffn_gate_inp.weight"][0] == "F32"
