"""What is particular to one dense family: older configs and names, LongRoPE, and refusals."""

import functools
import json
import shutil

import pytest
import torch
from gradients import UNEVEN, finetune, loss_of
from peft import LoraConfig, PeftModel, get_peft_model
from program import lathe, metrics_of, refusal, rows_of, write_rows
from safetensors.torch import load_file, save_file
from scoring import assert_close, assert_scores_like, random_rows, reference_log_probs
from tiny_families import all_families
from tiny_models import VOCABULARY, edit_json

FAMILIES = all_families()
ROWS = random_rows((2, 70))
SHORT = FAMILIES["phi3-longrope"].short_length


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda name: FAMILIES[name].save(tmp_path_factory.mktemp(name)))


def changed(saved, name, folder, remove=(), **changes):
    shutil.copytree(saved(name), folder / "model")
    edit_json(folder / "model/config.json", remove, **changes)
    return folder / "model"


def rename_tensors(file, old, new):
    tensors = load_file(file)
    assert any(old in name for name in tensors)
    save_file({name.replace(old, new): tensor for name, tensor in tensors.items()}, file, {"format": "pt"})


LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 40}
OLDER_CONFIGS = [
    (
        "gemma3_text",
        ["rope_parameters", "layer_types"],
        {
            "rope_scaling": LINEAR,
            "rope_theta": 300.0,
            "rope_local_base_freq": 50.0,
            "sliding_window_pattern": 2,
        },
    ),
    ("gemma3_text", ["rope_parameters", "layer_types", "query_pre_attn_scalar", "hidden_activation"], {}),
    ("gemma4-e", ["per_layer_config", "rope_parameters"], {"global_head_dim": 32}),
    ("gemma4_unified", ["per_layer_config"], {"global_head_dim": 32, "num_global_key_value_heads": 1}),
    ("olmo3", ["rope_parameters"], {"rope_scaling": YARN, "rope_theta": 500000}),
    ("gpt_neox", ["rope_parameters"], {"rotary_pct": 0.75, "rotary_emb_base": 300}),
    ("granitemoehybrid", [], {"layer_types": ["attention"] * 2, "position_embedding_type": "nope"}),
    ("smollm3", ["no_rope_layers", "layer_types", "rope_parameters"], {}),
    ("ministral3", ["rope_parameters"], {"sliding_window": 9}),
    (
        "phi3-longrope",
        ["rope_parameters"],
        {"rope_scaling": {"type": "su", "short_factor": [1.5] * 8, "long_factor": [3] * 8}},
    ),
]


@pytest.mark.parametrize(("name", "remove", "changes"), OLDER_CONFIGS)
def test_older_and_sparser_configs(saved, tmp_path, name, remove, changes):
    folder = changed(saved, name, tmp_path, remove, **changes)
    assert_scores_like(FAMILIES[name].load(folder), ROWS, model=folder)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gemma3_text", "attn_logit_softcapping", 50.0),
        ("gemma3_text", "use_bidirectional_attention", True),
        ("gemma3_text", "rope_parameters", {"rope_type": "linear", "factor": 2}),
        ("gemma3_text", "rope_scaling", {"rope_type": "dynamic"}),
        ("gemma3", "quantization_config", {"quant_method": "fp8"}),
        ("gemma3", "text_config", None),
        ("gemma4-e", "enable_moe_block", True),
        ("gemma4-e", "use_bidirectional_attention", "all"),
        ("gemma4-e", "num_kv_shared_layers", 4),
        ("gemma4-e", "vocab_size_per_layer_input", 7),
        ("gemma4-e", "per_layer_config", {"1": {"sliding_window": 3}}),
        ("gemma4-e", "per_layer_config", {"9": {"head_dim": 32}}),
        ("granite", "per_layer_config", {"1": {"head_dim": 32}}),
        ("granitemoehybrid", "layer_types", ["attention", "mamba"]),
        ("granitemoehybrid", "num_local_experts", 4),
        ("phi3", "rope_parameters", {"rope_type": "longrope", "short_factor": [1], "long_factor": [1]}),
        ("gpt_neox", "rope_parameters", {"partial_rotary_factor": 0.2}),
        ("smollm3", "no_rope_layers", [1]),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(saved, tmp_path, name, key, value):
    message = refusal("generate", model=changed(saved, name, tmp_path, **{key: value}), prompt="a")
    assert "config.json" in message
    assert ("dynamic" if key == "rope_scaling" else key) in message


def test_longrope_goes_by_the_length_of_each_packed_sequence(saved):
    # A row's last token is only a target.
    rows = random_rows((SHORT + 1, SHORT + 2, 5, SHORT + 40, SHORT))
    assert_scores_like(
        FAMILIES["phi3-longrope"].load(saved("phi3-longrope")), rows, model=saved("phi3-longrope")
    )


def test_longrope_decodes_a_long_prompt_exactly_and_warns_about_short_ones(saved, tmp_path):
    folder, [ids] = saved("phi3-longrope"), random_rows((SHORT + 1,))
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"ids": ids}])
    done = lathe("generate", model=folder, input=prompts, max_new_tokens=9, ignore_eos=True, json=True)
    [sample] = rows_of(done.stdout)
    expected = reference_log_probs(FAMILIES["phi3-longrope"].load(folder), [ids + sample["ids"]])
    assert_close(sample["logprobs"], expected[-9:])
    assert "long factors" in done.stderr
    assert "long factors" not in lathe("generate", model=folder, prompt="a", max_new_tokens=9).stderr


def test_both_spellings_of_a_multimodal_checkpoint(saved, tmp_path):
    folder = changed(saved, "gemma3", tmp_path)
    rename_tensors(folder / "model.safetensors", "language_model.model.", "model.language_model.")
    assert_scores_like(FAMILIES["gemma3"].load(saved("gemma3")), ROWS, model=folder)
    lathe("export", model=folder, out=tmp_path / "out")
    assert (
        load_file(tmp_path / "out/model.safetensors").keys() == load_file(folder / "model.safetensors").keys()
    )


@pytest.mark.parametrize("prefix", ["model.language_model.", "language_model.model.", "model."])
def test_an_adapter_of_the_vision_tower_too_and_of_norms_of_one_plus_w(saved, tmp_path, prefix):
    base, family = saved("gemma3"), FAMILIES["gemma3"]
    settings = LoraConfig(
        r=2, target_modules=["q_proj"], modules_to_save=["k_norm", "post_feedforward_layernorm"]
    )
    model = get_peft_model(family.load(base), settings).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight, std=0.2)
    model.save_pretrained(tmp_path)
    rename_tensors(tmp_path / "adapter_model.safetensors", "model.language_model.", prefix)
    assert_scores_like(model, ROWS, model=base, adapter=tmp_path)
    assert "vision" in lathe("export", model=base, adapter=tmp_path, out=tmp_path / "merged").stderr
    assert_scores_like(family.load(tmp_path / "merged"), ROWS, model=base, adapter=tmp_path)


@pytest.mark.parametrize("name", ["gemma3", "gpt_neox"])
def test_new_tokens_reach_the_config_of_the_text_model(saved, tmp_path, name):
    tokens = ",".join(f"<new{n}>" for n in range(50))
    finetune(tmp_path / "adapter", UNEVEN, model=saved(name), add_tokens=tokens, lr=1e-2, warmup=0)
    lathe("export", model=saved(name), adapter=tmp_path / "adapter", out=tmp_path / "merged")
    merged = FAMILIES[name].load(tmp_path / "merged")
    assert merged.config.get_text_config().vocab_size > VOCABULARY
    rows = random_rows((70,), VOCABULARY + 6)
    assert_scores_like(merged, rows, model=saved(name), adapter=tmp_path / "adapter")
    base = FAMILIES[name].load(saved(name))
    base.resize_token_embeddings(merged.config.get_text_config().vocab_size, mean_resizing=False)
    assert_scores_like(PeftModel.from_pretrained(base, tmp_path / "adapter"), rows, model=tmp_path / "merged")


def test_what_a_family_cannot_do_is_refused(saved, tmp_path):
    flags = {"data": write_rows(tmp_path / "rows.jsonl", UNEVEN), "out": tmp_path / "out"}
    assert "cannot take a prompt" in refusal("finetune", model=saved("gpt_neox"), method="adapter", **flags)
    tokens = ",".join(f"<new{n}>" for n in range(50))
    assert "embed_tokens_per_layer" in refusal(
        "finetune", model=saved("gemma4-e"), add_tokens=tokens, **flags
    )


def test_gemma4_checkpoints_may_hold_keys_that_sharing_layers_never_use(saved, tmp_path):
    folder = changed(saved, "gemma4-e", tmp_path)
    unused = {"model.layers.4.self_attn.k_proj.weight": torch.ones(64, 96)}
    save_file(load_file(folder / "model.safetensors") | unused, folder / "model.safetensors")
    assert_scores_like(FAMILIES["gemma4-e"].load(saved("gemma4-e")), ROWS, model=folder)


def test_a_program_of_version_2_is_its_config_and_tensors(saved, tmp_path):
    """The format is frozen, so this file is put together without Lathe."""
    config = json.loads((saved("olmo3") / "config.json").read_text())
    program = {"version": 2, "context_length": 160, "config": config, "generation_config": {}, "files": {}}
    tensors = load_file(saved("olmo3") / "model.safetensors")
    save_file(tensors, tmp_path / "model.lathe", {"lathe_program": json.dumps(program)})
    assert_scores_like(FAMILIES["olmo3"].load(saved("olmo3")), ROWS, model=tmp_path / "model.lathe")


@pytest.mark.parametrize("name", ["gemma3_text", "gemma4-e", "gpt_neox", "phi3-longrope", "olmo3"])
@pytest.mark.parametrize("dtype", ["bf16", "fp8"])
def test_lower_precisions_give_nearly_the_loss_and_the_gradient_norm(saved, tmp_path, name, dtype):
    exact, rounded = (
        metrics_of(finetune(tmp_path / each, UNEVEN, model=saved(name), method="full", dtype=each))[0]
        for each in ("f32", dtype)
    )
    # bf16 keeps 8 bits of each operand, and FP8 keeps 4 forward and 3 backward.
    assert rounded["loss"] == pytest.approx(exact["loss"], rel=2**-8 if dtype == "bf16" else 2**-4)
    assert rounded["grad_norm"] == pytest.approx(exact["grad_norm"], rel=2**-5 if dtype == "bf16" else 2**-3)


@pytest.mark.parametrize("name", ["gemma3", "gemma4-e", "gpt_neox"])
def test_calibrated_weights_stay_near_the_model(saved, tmp_path, name):
    (tmp_path / "text.txt").write_text("".join(row["completion"] for row in UNEVEN) * 8)
    lathe(
        "export", model=saved(name), quantize="int8", calibration=tmp_path / "text.txt", out=tmp_path / "out"
    )
    before, after = (
        reference_log_probs(FAMILIES[name].load(f), ROWS) for f in (saved(name), tmp_path / "out")
    )
    assert 0 < (after - before).abs().mean() < 0.1


@pytest.mark.parametrize("name", ["gemma3", "granite", "ministral3"])
def test_llama_adapter_starts_as_the_model_and_learns(saved, tmp_path, name):
    finetune(tmp_path, UNEVEN, model=saved(name), method="adapter-v2", steps=3, lr=3e-3, warmup=0)
    losses = [row["loss"] for row in metrics_of(tmp_path)]
    assert losses[0] == pytest.approx(loss_of(FAMILIES[name].load(saved(name)), UNEVEN).item(), abs=1e-4)
    assert losses[-1] < losses[0]
    assert lathe(
        "generate", model=saved(name), adapter=tmp_path, prompt="a", max_new_tokens=3, json=True
    ).stdout
