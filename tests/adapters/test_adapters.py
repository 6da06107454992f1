"""Adapters pass between Lathe and PEFT in both directions, and faulty ones are refused."""

import shutil

import pytest
import torch
from lora import GROUPED, ROWS, save_peft_adapter, tune
from peft import PeftModel, get_peft_model_state_dict
from program import lathe, refusal
from safetensors.torch import load_file, save_file
from scoring import F32_TOLERANCE, assert_close, lathe_log_probs, reference_log_probs
from tiny_models import FAMILIES, VARIANTS, edit_json, load, save_tiny_model

WEIGHTS = "adapter_model.safetensors"

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


def check_adapter(base, folder, peft_model, merged_folder):
    """Lathe and PEFT agree, with the adapter beside the weights and merged into them."""
    ours = lathe_log_probs(ROWS, model=base, adapter=folder)
    assert (ours - reference_log_probs(load(base), ROWS)).abs().max() > 100 * F32_TOLERANCE
    assert_close(ours, reference_log_probs(peft_model, ROWS))
    merged = peft_model.merge_and_unload()
    assert_close(ours, reference_log_probs(merged, ROWS))
    merged.save_pretrained(merged_folder)
    assert_close(ours, lathe_log_probs(ROWS, model=merged_folder))
    return merged


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        *((name, {}) for name in FAMILIES),
        ("llama-biases", {"lora_rank": 3, "lora_alpha": 4.5, "lora_dropout": 0.2}),
        ("gpt2", {"lora_targets": "c_attn,mlp.c_proj"}),
    ],
    ids=str,
)
def test_peft_loads_our_adapter(tiny, tmp_path, name, flags):
    tune(tiny(name), tmp_path, **flags)
    model = PeftModel.from_pretrained(load(tiny(name)), tmp_path)
    assert get_peft_model_state_dict(model).keys() == load_file(tmp_path / WEIGHTS).keys()
    check_adapter(tiny(name), tmp_path, model, tmp_path / "merged")


def test_adapting_queries_and_values_leaves_keys_alone(tiny, tmp_path):
    base = tiny(GROUPED)
    tune(base, tmp_path, lora_targets="q_proj,v_proj")
    merged = check_adapter(
        base, tmp_path, PeftModel.from_pretrained(load(base), tmp_path), tmp_path / "merged"
    )
    before = load(base).state_dict()
    changed = {name for name, weight in merged.state_dict().items() if not weight.equal(before[name])}
    assert changed == {f"model.layers.{i}.self_attn.{kind}_proj.weight" for i in (0, 1) for kind in "qv"}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in FAMILIES),
        (GROUPED, {"target_modules": ["q_proj", "v_proj"]}),
        (GROUPED, {"target_modules": ["k_proj", "up_proj"], "use_rslora": True, "lora_dropout": 0.5}),
        (GROUPED, {"target_modules": r".*\.1\..*(v|down)_proj"}),
        (GROUPED, {"target_modules": ["v_proj", "gate_proj"], "layers_to_transform": [0]}),
        (GROUPED, {"exclude_modules": ["k_proj"]}),
        ("gpt2", {"target_modules": ["c_attn"]}),
        (
            GROUPED,
            {"rank_pattern": {"k_proj": 9, r"1\.mlp\.gate_proj": 1}, "alpha_pattern": {"[kv]_proj": 20}},
        ),
        (GROUPED, {"rank_pattern": {"^model.layers.0.*": 2, "proj": 7, "v_proj": 3}, "use_rslora": True}),
        (GROUPED, {"exclude_modules": r".*\.0\.mlp\..*"}),
        (
            "gpt2",
            {
                "target_modules": ["c_proj", "transformer.h.0.mlp.c_fc"],
                "layers_to_transform": 1,
                "layers_pattern": "h",
            },
        ),
    ],
    ids=str,
)
def test_we_load_an_adapter_from_peft(tiny, tmp_path, name, settings):
    model = save_peft_adapter(tiny(name), tmp_path, **settings)
    check_adapter(tiny(name), tmp_path, model, tmp_path / "merged")


def test_ranks_and_scales_that_differ_within_a_fused_matrix_merge(tiny, tmp_path):
    settings = {"rank_pattern": {"k_proj": 9, "gate_proj": 1}, "alpha_pattern": {"v_proj": 20}}
    model = save_peft_adapter(tiny(GROUPED), tmp_path, **settings)
    lathe("export", adapter=tmp_path, out=tmp_path / "merged")
    assert_close(reference_log_probs(load(tmp_path / "merged"), ROWS), reference_log_probs(model, ROWS))


@pytest.fixture(scope="module")
def tuned(tiny, tmp_path_factory):
    return tune(tiny("llama"), tmp_path_factory.mktemp("tuned"))


@pytest.fixture
def adapter(tuned, tmp_path):
    return shutil.copytree(tuned, tmp_path / "adapter")


def refusal_of(adapter, **flags):
    return refusal("generate", adapter=adapter, prompt="a", **flags)


def test_an_adapter_finds_its_base(tiny, tuned):
    assert lathe_log_probs(ROWS, adapter=tuned).equal(
        lathe_log_probs(ROWS, adapter=tuned, model=tiny("llama"))
    )


def test_weights_in_the_older_file_load_too(tuned, adapter):
    torch.save(load_file(adapter / WEIGHTS), adapter / "adapter_model.bin")
    (adapter / WEIGHTS).unlink()
    assert lathe_log_probs(ROWS, adapter=adapter).equal(lathe_log_probs(ROWS, adapter=tuned))


@pytest.mark.parametrize("file", [WEIGHTS, "adapter_config.json"])
def test_a_file_in_place_of_its_folder_is_explained(tiny, tuned, file):
    assert "Name an adapter's folder" in refusal_of(tuned / file, model=tiny("llama"))


def test_prefixed_tensor_names_are_refused(adapter):
    save_file({"module." + name: t for name, t in load_file(adapter / WEIGHTS).items()}, adapter / WEIGHTS)
    message = refusal_of(adapter)
    assert WEIGHTS in message
    assert "missing: base_model." in message
    assert "unused: module.base_model." in message


@pytest.mark.parametrize("matrix", ["lora_A", "lora_B"])
def test_a_missing_tensor_is_refused(adapter, matrix):
    name = f"base_model.model.model.layers.1.self_attn.k_proj.{matrix}.weight"
    save_file({key: t for key, t in load_file(adapter / WEIGHTS).items() if key != name}, adapter / WEIGHTS)
    assert f"missing: {name}" in refusal_of(adapter)


def test_tensors_that_a_pattern_targets_must_be_there(adapter):
    edit_json(adapter / "adapter_config.json", target_modules=".*_proj")
    save_file(
        {key: t for key, t in load_file(adapter / WEIGHTS).items() if ".1.mlp.up" not in key},
        adapter / WEIGHTS,
    )
    assert "missing: base_model.model.model.layers.1.mlp.up_proj" in refusal_of(adapter)


def test_a_wrong_rank_is_refused(adapter):
    edit_json(adapter / "adapter_config.json", r=4)
    assert "has shape" in refusal_of(adapter)


def test_a_base_of_another_shape_is_refused(tiny, tuned):
    assert "has shape" in refusal_of(tuned, model=tiny(GROUPED))
    assert "do not match" in refusal_of(tuned, model=tiny("gpt2"))


def test_a_base_with_other_weights_needs_a_flag(tiny, tuned, tmp_path):
    other = save_tiny_model(tmp_path, seed=1, **VARIANTS["llama"])
    message = refusal_of(tuned, model=other)
    assert str(tiny("llama")) in message
    assert "--any-base" in message
    expected = reference_log_probs(PeftModel.from_pretrained(load(other), tuned), ROWS)
    assert_close(lathe_log_probs(ROWS, model=other, adapter=tuned, any_base=True), expected)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("bias", "all"),
        ("rank_pattern", {"q_proj(": 2}),
        ("alpha_pattern", [2]),
        ("layers_to_transform", ["first"]),
        ("kasa_config", {"beta": 1}),
        ("lora_bias", True),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("target_parameters", ["mlp.up_proj.weight"]),
        ("alora_invocation_tokens", [5, 6]),
        ("init_lora_weights", "pissa"),
        ("peft_type", "IA3"),
    ],
)
def test_unsupported_adapter_settings_are_refused_by_name(adapter, key, value):
    edit_json(adapter / "adapter_config.json", **{key: value})
    assert f'"{key}"' in refusal_of(adapter)


def test_an_unknown_setting_is_ignored_unless_a_later_peft_wrote_it(adapter):
    expected = lathe_log_probs(ROWS, adapter=adapter)
    edit_json(adapter / "adapter_config.json", lorap_emb_lr=1e-6, peft_version="0.11.1")
    assert torch.equal(lathe_log_probs(ROWS, adapter=adapter), expected)
    assert "lorap_emb_lr" in lathe("generate", adapter=adapter, prompt="a", max_new_tokens=1).stderr
    edit_json(adapter / "adapter_config.json", peft_version="1.0.0.dev0")
    assert '"lorap_emb_lr"' in refusal_of(adapter)
