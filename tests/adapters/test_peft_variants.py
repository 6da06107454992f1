"""What PEFT's LoRA adapters hold besides LoRA on linear layers: run, merged, quantized and served."""

import json

import pytest
import torch
from gguf_files import expected_tensors, export, tensors_of
from lora import ROWS
from new_tokens import save_changed_adapter
from program import lathe, refusal
from safetensors.torch import load_file, save_file
from scoring import F32_TOLERANCE, assert_close, lathe_log_probs, reference_log_probs
from serving import Server
from tiny_models import VARIANTS, VOCABULARY, edit_json, load, save_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

WEIGHTS = "adapter_model.safetensors"
MORE, FEWER = VOCABULARY + 4, VOCABULARY - 20
TABLES = ["embed_tokens", "lm_head"]
TIE = {"ensure_weight_tying": True}
# A base, the adapter's settings, and whether the merged model is tied.
CASES = [
    ("llama", {"modules_to_save": TABLES}, False),
    ("llama-tied", {"modules_to_save": ["embed_tokens"]}, False),
    ("llama-tied", {"modules_to_save": ["lm_head"], "rows": MORE}, False),
    ("llama-tied", {"modules_to_save": TABLES, "rows": MORE} | TIE, True),
    ("llama-biases", {"modules_to_save": ["norm", "input_layernorm", "layers.1.mlp", "k_proj"]}, False),
    ("qwen3", {"modules_to_save": ["q_norm"], "rows": FEWER}, True),
    ("gpt2", {"modules_to_save": ["wpe", "c_fc", "ln_f"], "rows": MORE}, True),
    ("llama", {"rows": MORE, "trainable_token_indices": [MORE - 1, 4]}, False),
    ("llama-tied", {"rows": MORE, "trainable_token_indices": [MORE - 1, 4]}, True),
    ("llama-tied", {"trainable_token_indices": {"embed_tokens": [1, 9], "lm_head": [2]}}, False),
    ("llama-tied", {"trainable_token_indices": {"lm_head": [2]}}, False),
    ("llama-tied", {"trainable_token_indices": [3], "target_modules": ["lm_head"]}, False),
    ("llama", {"target_modules": [*TABLES, "v_proj"], "rows": MORE}, False),
    ("llama-tied", {"target_modules": ["embed_tokens"]}, False),
    ("llama-tied", {"target_modules": ["lm_head"], "rank_pattern": {"lm_head": 2}}, False),
    ("llama-tied", {"target_modules": TABLES} | TIE, True),
    ("llama-biases", {"use_dora": True}, False),
    ("qwen3", {"use_dora": True, "target_modules": [*TABLES, "v_proj"], "use_rslora": True}, False),
    ("gpt2", {"use_dora": True, "target_modules": ["c_attn", "c_proj", "wpe"]}, True),
]


def rows_for(settings):
    """Every id, so that each changed row of the embedding counts."""
    ids = list(range(settings.get("rows", VOCABULARY)))
    return [ids[::2], [*ids[1::2], 0]]


@pytest.mark.parametrize(("name", "settings", "is_tied"), CASES, ids=str)
def test_it_runs_and_merges_as_in_peft(tiny, tmp_path, name, settings, is_tied):
    model, rows = save_changed_adapter(tiny(name), tmp_path, **settings), rows_for(settings)
    expected = reference_log_probs(model, rows)
    assert_close(lathe_log_probs(rows, adapter=tmp_path), expected)
    lathe("export", adapter=tmp_path, out=tmp_path / "merged")
    merged = load(tmp_path / "merged")
    assert_close(reference_log_probs(merged, rows), expected)
    assert merged.config.tie_word_embeddings == is_tied


def test_lora_on_a_tied_head_leaves_the_embedding_alone_in_every_format(tiny, tmp_path):
    base = tiny("llama-tied")
    model = save_changed_adapter(base, tmp_path, target_modules=["lm_head"])
    lathe("export", adapter=tmp_path, out=tmp_path / "merged")
    merged = load(tmp_path / "merged")
    assert merged.get_input_embeddings().weight.equal(load(base).get_input_embeddings().weight)
    tensors = tensors_of(export(base, tmp_path / "model.gguf", adapter=tmp_path))
    torch.testing.assert_close(
        {key: values for key, (_, values) in tensors.items()}, expected_tensors(merged)
    )
    lathe("export", adapter=tmp_path, format="program", out=tmp_path / "model.lathe")
    assert_close(lathe_log_probs(ROWS, model=tmp_path / "model.lathe"), reference_log_probs(model, ROWS))


def test_a_merged_model_keeps_the_type_of_its_base(tmp_path):
    base = save_tiny_model(tmp_path / "base", storage=torch.bfloat16, **VARIANTS["llama-tied"])
    model = save_changed_adapter(base, tmp_path, modules_to_save=["lm_head", "k_proj", "norm"], rows=MORE)
    assert_close(lathe_log_probs(ROWS, adapter=tmp_path), reference_log_probs(model, ROWS))
    lathe("export", adapter=tmp_path, out=tmp_path / "merged", dtype=None)
    assert {t.dtype for t in load_file(tmp_path / "merged/model.safetensors").values()} == {torch.bfloat16}


@pytest.mark.parametrize(
    "settings", [{"use_dora": True}, {"modules_to_save": ["lm_head", "mlp"], "rows": MORE}], ids=str
)
def test_it_runs_on_quantized_weights(tiny, tmp_path, settings):
    base = tiny("qwen3")
    expected = reference_log_probs(save_changed_adapter(base, tmp_path, **settings), ROWS)
    error = (lathe_log_probs(ROWS, adapter=tmp_path, quantize="int8") - expected).abs().mean()
    effect = (reference_log_probs(load(base), ROWS) - expected).abs().mean()
    assert F32_TOLERANCE < error < 0.1 * effect


def test_a_dora_magnitude_of_zero_leaves_the_bias(tiny, tmp_path):
    model = save_changed_adapter(tiny("llama-biases"), tmp_path, use_dora=True)
    for name, weight in model.named_parameters():
        if "magnitude" in name:
            weight.data[::3] = 0
    model.save_pretrained(tmp_path)
    assert_close(lathe_log_probs(ROWS, adapter=tmp_path), reference_log_probs(model, ROWS))


def test_one_server_runs_adapters_of_every_kind(tiny, tmp_path):
    base, prompt = tiny("llama-tied"), [5, 9, 200]
    kinds = {
        "dora": {"use_dora": True},
        "more": {"modules_to_save": ["lm_head", "norm"], "rows": MORE},
        "fewer": {"rows": FEWER, "trainable_token_indices": [9]},
        "plain": {},
    }
    models = {name: save_changed_adapter(base, tmp_path / name, **kind) for name, kind in kinds.items()}
    with Server(*(word for name in kinds for word in ("--adapter", tmp_path / name)), model=base) as server:
        for name, model in (models | {str(base): load(base)}).items():
            ids = [*prompt, MORE - 1] if name == "more" else prompt
            settings = {"max_tokens": 6, "temperature": 0, "logprobs": 0, "presence_penalty": 0.1}
            choice = server.complete(ids, {"ignore_eos": True}, model=name, **settings).choices[0]
            assert_close(
                choice.logprobs.token_logprobs, reference_log_probs(model, [ids + choice.token_ids])[-6:]
            )
        assert server.call("/v1/completions", {"model": "fewer", "prompt": [FEWER]})[0] == 400


def test_new_rows_that_were_not_saved_are_pointed_out(tiny, tmp_path):
    settings = {"rows": MORE, "trainable_token_indices": [MORE - 1]}
    save_changed_adapter(tiny("llama"), tmp_path, saving={"save_embedding_layers": False}, **settings)
    message = lathe("generate", adapter=tmp_path, prompt="a", max_new_tokens=1).stderr
    assert "did not save 3 new rows of model.embed_tokens" in message
    assert "did not save 4 new rows of lm_head" in message


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"use_dora": True}, "lora_magnitude_vector"),
        ({"modules_to_save": ["lm_head"]}, "missing: base_model.model.lm_head.weight"),
        ({"modules_to_save": ["norm"]}, "missing: base_model.model.model.norm.weight"),
        ({"trainable_token_indices": [0]}, "trainable_tokens_delta"),
        ({"trainable_token_indices": [10**9]}, '"trainable_token_indices"'),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "embed_tokens.lora_embedding_A"),
    ],
    ids=str,
)
def test_a_setting_without_its_tensors_is_refused(tiny, tmp_path, change, named):
    save_changed_adapter(tiny("llama"), tmp_path, target_modules=["q_proj"])
    edit_json(tmp_path / "adapter_config.json", **change)
    assert named in refusal("generate", adapter=tmp_path, prompt="a")


@pytest.mark.parametrize(
    ("value", "dtype"), [("nan", torch.float32), ("inf", torch.bfloat16), ("-inf", torch.float16)]
)
def test_an_adapter_that_holds_nan_or_infinity_is_refused_by_tensor(tiny, tmp_path, value, dtype):
    save_changed_adapter(tiny("llama"), tmp_path)
    tensors = {name: tensor.to(dtype) for name, tensor in load_file(tmp_path / WEIGHTS).items()}
    name = "base_model.model.model.layers.1.mlp.up_proj.lora_B.weight"
    tensors[name][-1, -1] = float(value)
    save_file(tensors, tmp_path / WEIGHTS)
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "a", "completion": "b"}))
    for command, flags in {
        "generate": {"prompt": "a"},
        "export": {"out": tmp_path / "out"},
        "serve": {"port": 0},
        "finetune": {"data": tmp_path / "rows.jsonl", "out": tmp_path / "out"},
    }.items():
        assert f"{name} holds NaN or infinity" in refusal(command, adapter=tmp_path, **flags)
    assert not (tmp_path / "out").exists()
