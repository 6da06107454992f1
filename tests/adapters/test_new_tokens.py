"""--add-tokens and --train-embeddings, against PEFT and transformers."""

import re
import shlex
import shutil

import pytest
import torch
from gguf_files import save_sentencepiece
from gradients import REVEAL_GRADIENT, assert_same_change, finetune, trained
from launching import mpirun, run
from peft import AutoPeftModelForCausalLM
from program import command_line, lathe, metrics_of, refusal, rows_of, write_rows
from safetensors.torch import load_file
from scoring import assert_close, lathe_log_probs, next_token_log_probs, reference_log_probs
from tiny_models import END, VOCABULARY, load
from transformers import AutoTokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# The tiny models have 44 spare rows.
FEW = ["<|plan|>", "<think>", "!"]
MANY = FEW + [f"<{i}>" for i in range(45)]
ROWS = [
    {"prompt": "Go <think> on<44>", "completion": "<|plan|>yes!<think>"},
    {"prompt": "<|plan|>", "completion": "<44> and <0>"},
]
TEXT = "a<think><44>b <|plan|>!<0>"


def load_result(folder):
    if not (folder / "adapter_config.json").exists():
        return load(folder)
    return AutoPeftModelForCausalLM.from_pretrained(
        folder, is_trainable=True, attn_implementation="eager"
    ).eval()


def loss_of(model, tokenizer):
    losses = []
    for row in ROWS:
        answer = [*tokenizer.encode(row["completion"]), END]
        losses.append(-next_token_log_probs(model, tokenizer.encode(row["prompt"]) + answer)[-len(answer) :])
    return torch.cat(losses).mean()


def prompt_ids(text, **flags):
    return rows_of(lathe("generate", prompt=text, json=True, max_new_tokens=1, **flags).stdout)[0][
        "prompt_ids"
    ]


@pytest.mark.parametrize(
    ("name", "tokens", "flags"),
    [
        ("llama", MANY, {}),
        ("llama-tied", MANY, {"recompute": "blocks"}),
        ("gpt2", FEW, {}),
        ("llama", FEW, {"train_embeddings": True}),
        ("gpt2", MANY, {"train_embeddings": True}),
        ("qwen3", MANY, {"method": "full"}),
    ],
    ids=lambda value: str(len(value) if isinstance(value, list) else value),
)
def test_gradients_ids_and_results_are_those_of_peft(tiny, tmp_path, name, tokens, flags):
    flags |= REVEAL_GRADIENT | {"model": tiny(name), "add_tokens": ",".join(tokens), "beta1": 0}
    first, second = (finetune(tmp_path / str(n), ROWS, steps=n, schedule="constant", **flags) for n in (1, 2))
    tokenizer, expected = AutoTokenizer.from_pretrained(second), AutoTokenizer.from_pretrained(tiny(name))
    expected.add_tokens(tokens)
    ids = tokenizer.encode(TEXT)
    assert ids == expected.encode(TEXT)
    assert tokenizer.decode(ids, skip_special_tokens=True) == TEXT.replace("<|plan|>", "")

    start, result = load_result(first), load_result(second)
    assert result.config.vocab_size == max(VOCABULARY, len(tokenizer))
    loss = loss_of(start, tokenizer)
    loss.backward()
    descent = {key: -weight.grad for key, weight in trained(start).items()}
    assert any("embed_tokens" in key or "wte" in key for key in descent)
    assert_same_change(trained(start), trained(result), descent, share=2e-4)
    assert metrics_of(second)[1]["loss"] == pytest.approx(loss.item(), abs=1e-4)

    source = {"model" if "method" in flags else "adapter": second}
    assert prompt_ids(TEXT, **source) == ids
    assert_close(lathe_log_probs([ids], **source), reference_log_probs(result, [ids]))
    lathe("export", out=tmp_path / "merged", **source)
    merged = load(tmp_path / "merged")
    assert_close(reference_log_probs(merged, [ids]), reference_log_probs(result, [ids]))
    assert merged.config.tie_word_embeddings == (name != "llama")


def test_a_new_row_starts_as_the_mean_of_its_pieces_and_no_other_row_changes(tiny, tmp_path):
    base = tiny("llama")
    finetune(tmp_path, ROWS, model=base, add_tokens="<think>,!", lr=1e-9, weight_decay=0.1)
    lathe("export", adapter=tmp_path, out=tmp_path / "merged")
    before, after = load_file(base / "model.safetensors"), load_file(tmp_path / "merged/model.safetensors")
    pieces = AutoTokenizer.from_pretrained(base).encode("<think>")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        before[name][END + 1] = before[name][pieces].mean(0)
        torch.testing.assert_close(after[name], before[name])
    sizes = {
        t.shape for name, t in load_file(tmp_path / "adapter_model.safetensors").items() if "lora" not in name
    }
    assert sizes == {(2, 96)}


@pytest.mark.parametrize(
    "flags",
    [{"quantize": "int8"}, {"quantize": "int8", "train_embeddings": True}, {"dtype": "bf16"}],
    ids=str,
)
def test_they_train_in_narrow_types_much_as_in_f32(tiny, tmp_path, flags):
    common = REVEAL_GRADIENT | {"model": tiny("qwen3"), "add_tokens": ",".join(MANY)}
    common["train_embeddings"] = flags.get("train_embeddings")
    runs = {"start": {"lr": 1e-9}, "exact": {}, "narrow": flags}
    start, exact, narrow = (
        torch.cat([t.flatten() for key, t in sorted(load_file(file).items()) if "embed_tokens" in key])
        for name, own in runs.items()
        for file in [finetune(tmp_path / name, ROWS, **common | own) / "adapter_model.safetensors"]
    )
    assert torch.cosine_similarity(narrow - start, exact - start, dim=0) > 0.99


@pytest.mark.needs("mpirun")
@pytest.mark.parametrize(("zero", "whole"), [(3, None), (1, True)])
def test_ranks_train_them_as_one_does(tiny, tmp_path, zero, whole):
    flags = {"model": tiny("llama-tied"), "add_tokens": ",".join(MANY), "train_embeddings": whole}
    flags |= REVEAL_GRADIENT | {"data": write_rows(tmp_path / "a.jsonl", ROWS), "batch": 2, "steps": 1}
    for ranks in (1, 2):
        run(
            mpirun(ranks) + command_line("finetune", out=tmp_path / str(ranks), zero=zero, threads=1, **flags)
        )
    torch.testing.assert_close(*(load_file(tmp_path / n / "adapter_model.safetensors") for n in "12"))


def test_a_new_end_of_turn_is_special_and_ends_samples(tiny, tmp_path):
    style = tmp_path / "style.jinja"
    style.write_text("{% for m in messages %}{{ m.content }}<over>\n{% endfor %}")
    rows = [{"prompt": "Hi", "completion": "a"}]
    finetune(
        tmp_path / "out",
        rows,
        model=tiny("llama"),
        add_tokens="<over>",
        prompt_style=style,
        steps=30,
        lr=0.02,
    )
    (row,) = rows_of(
        lathe("generate", adapter=tmp_path / "out", prompt="Hi", temperature=0, json=True).stdout
    )
    assert (row["text"], row["ids"][-1], row["finish_reason"]) == ("a", END + 1, "stop")


def test_a_sentencepiece_model_takes_tokens_too(tmp_path):
    base = save_sentencepiece(tmp_path / "base")
    finetune(tmp_path / "out", ROWS, model=base, add_tokens="<think>,<|plan|>")
    expected = AutoTokenizer.from_pretrained(base)
    expected.add_tokens(["<think>", "<|plan|>"])
    ids = AutoTokenizer.from_pretrained(tmp_path / "out").encode(TEXT)
    assert prompt_ids(TEXT, adapter=tmp_path / "out") == ids == expected.encode(TEXT)


@pytest.mark.parametrize("fresh", [False, True])
def test_pretraining_adds_tokens(tiny, tmp_path, fresh):
    (tmp_path / "a.txt").write_text(TEXT * 20)
    model = {"layers": 1, "hidden": 64} if fresh else {"model": tiny("llama")}
    flags = {"data": tmp_path / "a.txt", "seq": 16, "batch": 2, "steps": 1, "out": tmp_path / "out"}
    lathe("pretrain", add_tokens=",".join(MANY), **model, **flags)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    ids = tokenizer.encode(TEXT)
    assert len(ids) == 8 and max(ids) == len(tokenizer) - 1
    assert_close(
        lathe_log_probs([ids], model=tmp_path / "out"), reference_log_probs(load(tmp_path / "out"), [ids])
    )


def test_lora_warns_of_new_tokens_and_its_advice_trains_them(tiny, tmp_path):
    base = shutil.copytree(tiny("llama"), tmp_path / "base")
    tokenizer, model = AutoTokenizer.from_pretrained(base), load(base)
    model.resize_token_embeddings(len(tokenizer))
    tokenizer.add_tokens(["<think>", "<|plan|>", "<unused>"])
    model.resize_token_embeddings(len(tokenizer))
    model.save_pretrained(base)
    tokenizer.save_pretrained(base)
    flags = {"model": base, "data": write_rows(tmp_path / "a.jsonl", ROWS), "steps": 2, "lr": 0.01}

    message = lathe("finetune", dry_run=True, **flags).stderr
    assert "never learnt the tokens <think>, <|plan|>, and LoRA" in message
    for other in ({"train_embeddings": True}, {"method": "full"}):
        assert "never learnt" not in lathe("finetune", dry_run=True, **flags | other).stderr
    advice = shlex.split(re.search(r"Pass (.*) to train", message)[1])
    assert "never learnt" not in lathe("finetune", *advice, out=tmp_path / "out", **flags).stderr
    lathe("export", adapter=tmp_path / "out", out=tmp_path / "merged")
    moved = (load(tmp_path / "merged").lm_head.weight != model.lm_head.weight).any(1)
    assert moved.nonzero().flatten().tolist() == [END + 1, END + 2]
    assert not (tmp_path / "out/tokenizer.json").exists()


def test_what_cannot_train_tokens_is_refused(tiny, tmp_path):
    flags = {"model": tiny("llama"), "data": write_rows(tmp_path / "a.jsonl", ROWS), "dry_run": True}
    assert "--add-tokens needs --method lora" in refusal(
        "finetune", method="adapter", add_tokens="<a>", **flags
    )
    assert "blank" in refusal("finetune", add_tokens="<a>, ", **flags)
