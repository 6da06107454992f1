"""What a row says, through the commands that train on it and sample from it."""

import json
import subprocess
from pathlib import Path

import pyarrow.parquet
import pytest
import torch
from program import command_line, lathe, metrics_of, rows_of, write_rows
from sampling_models import save_random
from serving import Server
from transformers import AutoModelForCausalLM

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{{ '<think></think>' if enable_thinking is false }}{% endif %}"
)
NO_THINKING = {"enable_thinking": False}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_random(tmp_path_factory.mktemp("model"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def text_of(ids):
    return "".join(chr(i) if i < 256 else "<end>" for i in ids)


def test_the_gradient_is_that_of_the_weighted_loss(model, tmp_path):
    def turn(question, answer, **mark):
        return [{"role": "user", "content": question}, {"role": "assistant", "content": answer, **mark}]

    rows = [
        {"messages": turn("a", "bc", weight=0.25) + turn("d", "e"), "w": 2},
        {"messages": turn("f", "wrong"), "w": 0},
        {"messages": turn("g", "hij"), "w": 1},
    ]
    data = write_rows(tmp_path / "a.jsonl", rows)
    flags = {"method": "full", "steps": 1, "batch": 2, "dtype": "f32", "weight_key": "w"}
    lathe("finetune", model=model, data=data, out=tmp_path / "out", **flags)

    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    scored = rows_of(lathe("score", model=model, input=data).stdout)
    total = 0
    for row, answers in [(0, {"bc": 0.5, "e": 2}), (2, {"hij": 1})]:
        ids = torch.tensor(scored[row]["ids"])
        losses = torch.nn.functional.cross_entropy(
            reference(ids[None]).logits[0, :-1], ids[1:], reduction="none"
        )
        one_each = "".join(chr(i) if i < 256 else "$" for i in ids.tolist())
        for answer, weight in answers.items():
            begin = one_each.index(f"]{answer}$")
            total += weight * losses[begin : begin + len(answer) + 1].sum()
    (total / 9).backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in reference.parameters()])
    step = metrics_of(tmp_path / "out")[0]
    assert step["trained_tokens"] == 9
    assert step["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)


def test_training_and_every_way_of_sampling_show_the_same_prompt(model, tmp_path):
    expected = "[system]Be brief.<end>[user]Hi<end>[assistant]<think></think>"
    flags = {"model": model, "system": "Be brief.", "chat_template_kwargs": json.dumps(NO_THINKING)}
    question = {"role": "user", "content": "Hi"}
    data = write_rows(
        tmp_path / "a.jsonl", [{"messages": [question, {"role": "assistant", "content": "Yo"}]}]
    )
    assert f"{expected}⟦Yo<end>⟧" in lathe("finetune", data=data, dry_run=True, **flags).stdout
    for source in ({"input": data}, {"prompt": "Hi"}):
        (sample,) = rows_of(lathe("generate", max_new_tokens=1, json=True, **source, **flags).stdout)
        assert text_of(sample["prompt_ids"]) == expected
    with Server(model=model, system="Be brief.") as server:
        reply = server.chat("Hi", {"chat_template_kwargs": NO_THINKING}, max_tokens=1)
        assert reply.usage.prompt_tokens == len(sample["prompt_ids"])


def test_validation_rows_need_no_weight(model, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [{"text": "ab", "w": 2}])
    held_out = write_rows(tmp_path / "b.jsonl", [{"text": "cd"}])
    done = lathe("finetune", model=model, data=data, val_data=held_out, weight_key="w", dry_run=True)
    assert "validation: 1 examples" in done.stdout


def test_arrows_padding_is_not_trained_in_an_answer(model, tmp_path):
    rows = [{"prompt": "p", "completion": answer} for answer in ({"name": "Bo"}, {"town": "Ely"})]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    done = lathe("finetune", model=model, data=tmp_path / "a.parquet", dry_run=True)
    assert '⟦{"name": "Bo"}<end>⟧' in done.stdout and "null members" in done.stderr


def test_the_examples_of_one_chat_are_held_out_together(model, tmp_path):
    chat = [{"role": role, "content": "x"} for role in ["user", "assistant"] * 3]
    data = write_rows(tmp_path / "a.jsonl", [{"messages": chat, "chat_template_kwargs": NO_THINKING}] * 4)
    report = lathe("finetune", model=model, data=data, val_split=0.3, dry_run=True).stdout
    assert (
        "The 3 examples on line" in report and "; 9 examples" in report and "validation: 3 examples" in report
    )


@pytest.mark.parametrize(
    ("command", "source", "flags"),
    [
        ("generate", "input", {"max_new_tokens": 1}),
        ("score", "input", {}),
        ("finetune", "data", {"dry_run": True}),
    ],
)
def test_a_sequence_past_the_models_context_is_pointed_out(model, tmp_path, command, source, flags):
    context = json.loads((model / "config.json").read_text())["max_position_embeddings"]
    for length in (10, context + 9):
        data = write_rows(tmp_path / "a.jsonl", [{"text": "x"}, {"text": "x" * length}])
        more = {"max_length": 2 * context} if command == "finetune" else {}
        log = lathe(command, model=model, **{source: data}, **flags, **more).stderr
        assert ("a.jsonl:2: " in log and f"was made for {context}" in log) == (length > context)


@pytest.mark.parametrize("keys", [["text"], ["prompt", "completion"]], ids="/".join)
def test_a_huge_row_takes_memory_near_its_size(model, tmp_path, keys):
    def peak_mib(text):
        data = write_rows(tmp_path / "a.jsonl", [dict.fromkeys(keys, "q") | {keys[-1]: text}])
        job = subprocess.Popen(
            command_line("finetune", model=model, data=data, dry_run=True), stdout=subprocess.DEVNULL
        )
        peak = 0
        while job.poll() is None:
            status = Path(f"/proc/{job.pid}/status").read_text().partition("VmHWM:")[2]
            peak = max(peak, int(status.split()[0]) / 1024 if status else 0)
        assert job.returncode == 0
        return peak

    assert peak_mib("word " * (20 * 2**20 // 5)) - peak_mib("word") < 8 * 20
