"""Log-probabilities and samples against transformers."""

import shutil

import pytest
import torch
from program import lathe, rows_of, write_rows
from published import GPT2, SMOLLM2, hub_model
from scoring import (
    assert_close,
    assert_scores_like,
    lathe_log_probs,
    next_token_log_probs,
    random_rows,
    reference_log_probs,
    run_on_ids,
)
from tiny_models import END, FAMILIES, VARIANTS, byte_tokenizer, edit_json, load, save_tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer

PROSE = [
    "A lathe turns the work against a fixed tool, and so makes things round.",
    "def area(radius):\n    return 3.14159 * radius ** 2  # naïve, 円\n",
]


@pytest.mark.parametrize("name", VARIANTS)
def test_every_variant(tiny, name):
    assert_scores_like(load(tiny(name)), model=tiny(name))


@pytest.mark.parametrize("name", FAMILIES)
def test_reference_backend(tiny, name):
    assert_scores_like(load(tiny(name)), random_rows((2, 40)), model=tiny(name), device="reference")


@pytest.mark.parametrize("type_key", ["type", "rope_type"])
@pytest.mark.parametrize("name", ["rope-theta", "rope-linear", "rope-llama3", "rope-yarn"])
def test_config_as_transformers_4_wrote_it(tiny, tmp_path, name, type_key):
    folder = shutil.copytree(tiny(name), tmp_path / "model")
    rope = dict(VARIANTS[name]["rope_parameters"])
    theta, kind = rope.pop("rope_theta"), rope.pop("rope_type")
    edit_json(
        folder / "config.json",
        remove=["rope_parameters", "dtype", "head_dim"],
        rope_theta=theta,
        rope_scaling=None if kind == "default" else rope | {type_key: kind},
        torch_dtype="float32",
    )
    assert_scores_like(load(tiny(name)), model=folder)


def test_qwen2_windows_without_layer_types(tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen2-upper-windows"), tmp_path / "model")
    edit_json(folder / "config.json", remove=["layer_types"])
    assert_scores_like(load(tiny("qwen2-upper-windows")), model=folder)


@pytest.mark.parametrize("storage", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["llama-biases", "gpt2"])
def test_shards_and_stored_types(tmp_path, name, storage):
    save_tiny_model(tmp_path, storage=storage, shard_size="100KB", **VARIANTS[name])
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_scores_like(load(tmp_path), model=tmp_path)


@pytest.mark.parametrize("name", FAMILIES)
def test_bf16_is_as_accurate_as_that_of_transformers(tmp_path, name):
    """The tolerance is what transformers itself loses in bf16: 1.25 times its mean error, twice its worst."""
    save_tiny_model(tmp_path, storage=torch.bfloat16, **VARIANTS[name])
    rows = random_rows()
    exact = reference_log_probs(load(tmp_path), rows)
    in_bf16 = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    theirs = (reference_log_probs(in_bf16, rows) - exact).abs()
    ours = (lathe_log_probs(rows, model=tmp_path, dtype="bf16") - exact).abs()
    assert ours.mean() < 1.25 * theirs.mean()
    assert ours.max() < 2 * theirs.max()


def test_perplexity_of_a_text(tiny, tmp_path):
    (tmp_path / "text.txt").write_text(PROSE[1], encoding="utf-8")
    [result] = rows_of(lathe("score", model=tiny("llama"), input=tmp_path / "text.txt").stdout)
    expected = reference_log_probs(load(tiny("llama")), [byte_tokenizer().encode(PROSE[1])])
    assert result["perplexity"] == pytest.approx((-expected.mean()).exp().item(), rel=1e-3)


def greedy(model, ids, count, end):
    prompt = torch.tensor([ids])
    settings = {"do_sample": False, "max_new_tokens": count, "pad_token_id": end}
    return model.generate(prompt, attention_mask=torch.ones_like(prompt), **settings)[0, len(ids) :].tolist()


@pytest.mark.parametrize("name", [*FAMILIES, "rope-yarn", "qwen3-biases-windows"])
def test_greedy_samples_of_unequal_prompts(tiny, name):
    prompts, reference = random_rows((2, 40, 1, 130)), load(tiny(name))
    samples = run_on_ids("generate", prompts, model=tiny(name), temperature=0, max_new_tokens=24, json=True)
    assert [row["prompt_ids"] for row in samples] == prompts
    for row in samples:
        assert row["ids"] == greedy(reference, row["prompt_ids"], 24, END)
        expected = reference_log_probs(reference, [row["prompt_ids"] + row["ids"]])
        assert_close(row["logprobs"], expected[-len(row["ids"]) :])


@pytest.mark.parametrize("name", FAMILIES)
def test_samples_score_as_they_were_sampled(tiny, name):
    flags = {"n": 3, "temperature": 0.6, "top_p": 0.9, "max_new_tokens": 40, "ignore_eos": True, "json": True}
    samples = run_on_ids("generate", random_rows((2, 40)), model=tiny(name), **flags)
    assert len({tuple(row["ids"]) for row in samples}) == 6
    scored = run_on_ids("score", [row["prompt_ids"] + row["ids"] for row in samples], model=tiny(name))
    for sample, row in zip(samples, scored, strict=True):
        assert_close(sample["logprobs"], row["logprobs"][-len(sample["ids"]) :])


@pytest.mark.parametrize("name", [GPT2, SMOLLM2])
def test_published_weights(tmp_path, name):
    folder = hub_model(name)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    rows = [tokenizer.encode(text) for text in PROSE]
    assert_scores_like(reference, rows, model=folder)

    chat = [{"role": "user", "content": "What is a lathe?"}]
    if tokenizer.chat_template:
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    else:
        prompt = tokenizer.encode(chat[0]["content"])
    file = write_rows(tmp_path / "prompt.jsonl", [{"prompt": chat[0]["content"]}])
    done = lathe("generate", model=folder, input=file, temperature=0, max_new_tokens=12, json=True)
    [sample] = rows_of(done.stdout)
    assert sample["prompt_ids"] == prompt
    assert sample["ids"] == greedy(reference, prompt, 12, tokenizer.eos_token_id)
    assert sample["text"] == tokenizer.decode(sample["ids"], skip_special_tokens=True)
    with torch.no_grad():
        expected = next_token_log_probs(reference, prompt + sample["ids"])
    assert_close(sample["logprobs"], expected[-len(sample["ids"]) :])
