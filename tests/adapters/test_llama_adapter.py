"""LLaMA-Adapter v1 and v2, against plain PyTorch, PEFT and LitGPT."""

import importlib
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from gradients import UNEVEN, check_gradients, finetune, second_step, trained
from launching import mpirun, run
from llama_adapter import WEIGHTS, adapted, save
from lora import ROWS
from peft import AdaptionPromptConfig, get_peft_model
from program import ROOT, command_line, lathe, metrics_of, refusal, write_rows
from safetensors.torch import load_file, save_file
from scoring import F32_TOLERANCE, assert_close, lathe_log_probs, reference_log_probs, run_on_ids
from serving import Server
from tiny_models import VOCABULARY, edit_json, llama, load, save_tiny_model

METHODS = ["adapter", "adapter-v2"]
ADAPTER_V1 = Path(__file__).parent / "adapter_v1"
PROGRAM_V1 = ROOT / "tests/export/program_v1"
# Grouped heads, a tied head, biases, head norms, windows, and a fused matrix that is stored transposed.
MODELS = ["deep", "qwen3-biases-windows", "gpt2-layer-scaled"]
DEEP = llama(
    num_hidden_layers=4, num_attention_heads=4, head_dim=32, intermediate_size=128, tie_word_embeddings=True
)


@pytest.fixture(scope="module")
def base(tiny, tmp_path_factory):
    """As tiny(). "deep" has two layers with a prompt, so that gradients pass through one."""
    deep = save_tiny_model(tmp_path_factory.mktemp("deep"), **DEEP)
    return lambda name: deep if name == "deep" else tiny(name)


@pytest.fixture(scope="module")
def random_adapters(base, tmp_path_factory):
    return {m: save(adapted(load(base("deep")), m), m, tmp_path_factory.mktemp(m)) for m in METHODS}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", MODELS)
def test_scores_and_samples_match_pytorch(base, tmp_path, name, method):
    model = adapted(load(base(name)), method)
    flags = {"model": base(name), "adapter": save(model, method, tmp_path)}
    ours = lathe_log_probs(ROWS, **flags)
    assert (ours - lathe_log_probs(ROWS, model=base(name))).abs().max() > 100 * F32_TOLERANCE
    assert_close(ours, reference_log_probs(model, ROWS))
    for sample in run_on_ids("generate", ROWS, max_new_tokens=5, ignore_eos=True, json=True, **flags):
        assert_close(
            sample["logprobs"], reference_log_probs(model, [sample["prompt_ids"] + sample["ids"]])[-5:]
        )


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        *((name, {}) for name in MODELS),
        ("deep", {"recompute": "blocks", "max_tokens": 240}),
        ("deep", {"recompute": "cheap"}),
    ],
    ids=str,
)
def test_every_gradient_matches_pytorch(base, tmp_path, name, flags, method):
    first, second = second_step(base(name), tmp_path, method, **flags)
    start, result = (adapted(load(base(name)), method, folder) for folder in (first, second))
    check_gradients(start, result, UNEVEN, metrics_of(second)[1])
    assert all(weight.grad.abs().max() > 1e-5 for key, weight in trained(start).items() if "prompt" in key)


@pytest.mark.parametrize("method", METHODS)
def test_a_fresh_adapter_changes_nothing(base, tmp_path, method):
    finetune(tmp_path, UNEVEN[:1], model=base("deep"), method=method, lr=1e-30)
    assert lathe_log_probs(ROWS, adapter=tmp_path).equal(lathe_log_probs(ROWS, model=base("deep")))


@pytest.mark.parametrize(
    ("method", "count", "layers"), [("adapter", 1_229_760, 30), ("adapter-v2", 4_279_744, 32)]
)
def test_the_size_at_7b_and_the_depth_of_backward(method, count, layers):
    plan = json.loads(lathe("explain", shape="llama-7b", method=method, json=True).stdout)
    assert plan["trained_parameters"] == count
    differentiated = [line["scope"] for line in plan["program"] if line["op"] == "linear_backward"]
    assert len({scope.split(".")[2] for scope in differentiated}) == layers


@pytest.mark.needs("mpirun")
@pytest.mark.parametrize("zero", [1, 3])
def test_ranks_and_a_resume_give_the_losses_of_an_unbroken_run(base, tmp_path, zero):
    rows = write_rows(tmp_path / "rows.jsonl", UNEVEN[:3])
    flags = {"model": base("deep"), "data": rows, "method": "adapter-v2", "batch": 2, "steps": 4, "lr": 1e-2}
    lathe("finetune", out=tmp_path / "alone", **flags)
    run(mpirun(3) + command_line("finetune", out=tmp_path / "out", zero=zero, stop_after=2, **flags), 75)
    lathe("finetune", out=tmp_path / "out", **flags)
    assert_close(*([row["loss"] for row in metrics_of(tmp_path / out)] for out in ("out", "alone")), 1e-4)


@pytest.mark.parametrize("dtype", ["bf16", "fp8"])
def test_a_narrow_compute_dtype_learns_as_f32_does(base, tmp_path, dtype):
    def fall(dtype):
        out = finetune(
            tmp_path / dtype,
            UNEVEN[:3],
            model=base("deep"),
            method="adapter-v2",
            steps=8,
            lr=1e-2,
            dtype=dtype,
        )
        return metrics_of(out)[0]["loss"] - metrics_of(out)[-1]["loss"]

    assert fall(dtype) == pytest.approx(fall("f32"), rel=0.1)


def test_a_server_keeps_each_adapter_to_itself(base, random_adapters):
    """Version 2 has norms of its own, which neither the base nor the other adapter may see."""
    words = [word for name, folder in random_adapters.items() for word in ("--adapter", f"{name}={folder}")]
    with Server(*words, model=base("deep")) as server:
        for name, folder in {server.model: None, **random_adapters}.items():
            answer = server.complete(ROWS[1], model=name, max_tokens=4, temperature=0, logprobs=0).choices[0]
            flags = {"max_new_tokens": 4, "temperature": 0, "json": True}
            expected = run_on_ids("generate", ROWS[1:2], model=base("deep"), adapter=folder, **flags)[0]
            assert_close(answer.logprobs.token_logprobs, expected["logprobs"], 1e-4)


def test_format_version_1_still_loads():
    expected = json.loads((ADAPTER_V1 / "expected.json").read_text())
    flags = {"model": PROGRAM_V1 / "transformer.lathe", "adapter": ADAPTER_V1}
    assert_close(lathe_log_probs([expected["ids"]], **flags), expected["logprobs"], 1e-4)


def test_faulty_files_are_refused(base, random_adapters, tmp_path):
    folder = shutil.copytree(random_adapters["adapter-v2"], tmp_path / "adapter")
    flags = {"model": base("deep"), "adapter": folder, "prompt": "a"}
    tensors = load_file(folder / WEIGHTS)
    del tensors["model.norm.weight"]
    save_file(tensors, folder / WEIGHTS)
    assert "missing: model.norm.weight" in refusal("generate", **flags)
    edit_json(folder / "adapter_config.json", prompt_length=9)
    assert "has shape" in refusal("generate", **flags)
    edit_json(folder / "adapter_config.json", format_version=2)
    assert '"format_version"' in refusal("generate", **flags)


def test_an_adapter_knows_its_base_and_its_prompt_style(base, tmp_path):
    other = save_tiny_model(tmp_path / "other", seed=1, **DEEP)
    rows, flags = (
        [{"instruction": "Add.", "output": "3"}],
        {"prompt": "Hi", "max_new_tokens": 1, "json": True},
    )

    def prompt_of(**source):
        return json.loads(lathe("generate", **source, **flags).stdout)["prompt_ids"]

    styled = prompt_of(model=base("deep"), prompt_style="alpaca")
    assert styled != prompt_of(model=base("deep"))
    for method in METHODS:
        out = finetune(tmp_path / method, rows, model=base("deep"), method=method, prompt_style="alpaca")
        assert prompt_of(adapter=out) == styled
        assert "--any-base" in refusal("generate", model=other, adapter=out, **flags)


def test_a_model_without_attention_is_refused():
    message = refusal("explain", model=PROGRAM_V1 / "lstm.lathe", method="adapter")
    assert "--method full" in message


def save_adaption_prompt(base, folder, layers):
    torch.manual_seed(0)
    config = AdaptionPromptConfig(adapter_len=7, adapter_layers=layers, task_type="CAUSAL_LM")
    model = get_peft_model(load(base), config).eval()
    for name, weight in model.named_parameters():
        if "adaption_gate" in name:
            torch.nn.init.uniform_(weight, 0.5, 1)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(("name", "layers"), [("llama", 2), ("mistral", 1)])
def test_we_load_an_adaption_prompt_from_peft(tiny, tmp_path, name, layers):
    expected = reference_log_probs(save_adaption_prompt(tiny(name), tmp_path, layers), ROWS)
    assert (expected - lathe_log_probs(ROWS, model=tiny(name))).abs().max() > 100 * F32_TOLERANCE
    assert_close(lathe_log_probs(ROWS, adapter=tmp_path), expected)


def test_an_adaption_prompt_that_counts_a_bias_twice_is_refused(tiny, tmp_path):
    save_adaption_prompt(tiny("llama-biases"), tmp_path, 1)
    assert "output bias" in refusal("generate", adapter=tmp_path, prompt="a")


LITGPT_MODULES = {
    "transformer.wte": ["model.embed_tokens"],
    "transformer.ln_f": ["model.norm"],
    "lm_head": ["lm_head"],
    "norm_1": ["input_layernorm"],
    "norm_2": ["post_attention_layernorm"],
    "attn": ["self_attn"],
    "attn.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attn.proj": ["self_attn.o_proj"],
    "mlp.fc_1": ["mlp.gate_proj"],
    "mlp.fc_2": ["mlp.up_proj"],
    "mlp.proj": ["mlp.down_proj"],
}


def joined_for_litgpt(name, tensors):
    name = name.replace("adapter_wte.weight", "adapter_prompt").replace("gating_factor", "adapter_gate")
    module, _, leaf = name.replace(".linear.", ".").rpartition(".")
    stem = ""
    if module.startswith("transformer.h."):
        layer, module = module.split(".", 3)[2:]
        stem = f"model.layers.{layer}."
    return torch.cat([tensors[f"{stem}{part}.{leaf}"] for part in LITGPT_MODULES[module]])


@pytest.mark.long
@pytest.mark.parametrize("method", METHODS)
def test_logits_and_gradients_match_litgpt(tmp_path, method):
    """LitGPT lays out the prompt's keys and values group by group, unlike the tokens', so it follows the
    paper only where there is one group."""
    theirs = importlib.import_module("litgpt." + method.replace("-", "_"))
    base = save_tiny_model(tmp_path / "base", **llama(num_hidden_layers=4, num_key_value_heads=1))
    first, second = second_step(base, tmp_path, method)
    shape = {"n_layer": 4, "n_head": 6, "n_query_groups": 1, "n_embd": 96, "intermediate_size": 136}
    config = theirs.Config.from_name("Llama-2-7b-hf", padded_vocab_size=VOCABULARY, norm_eps=1e-6, **shape)

    def in_litgpt(folder):
        model, tensors = theirs.GPT(config), load(base).state_dict() | load_file(folder / WEIGHTS)
        for name, weight in model.named_parameters():
            weight.data = joined_for_litgpt(name, tensors).view_as(weight)
        getattr(theirs, f"mark_only_{method.replace('-', '_')}_as_trainable")(model)
        forward = model.forward
        model.forward = lambda input_ids, use_cache: SimpleNamespace(logits=forward(input_ids))
        return model

    check_gradients(in_litgpt(first), in_litgpt(second), UNEVEN, metrics_of(second)[1])
    assert_close(lathe_log_probs(ROWS, adapter=second), reference_log_probs(in_litgpt(second), ROWS))
