"""`distill` against TRL's DistillationTrainer on the same answers, and as a user runs it."""

import json

import launching
import pytest
import torch
import trl
from datasets import Dataset
from gradients import REVEAL_GRADIENT, TOKENIZER, assert_same_change, pairs, trained
from lora import save_peft_adapter
from peft import PeftModel
from program import command_line, lathe, metrics_of, refusal, rows_of, write_rows
from tiny_models import END, edit_json, gpt2, llama, load, save_tiny_model
from transformers import AutoTokenizer

ROWS = pairs([1, 2, 30, 70])


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    """The teacher has another family, width and depth."""
    folder = tmp_path_factory.mktemp("distill")
    return {
        "model": save_tiny_model(folder / "student", **llama(tie_word_embeddings=True)),
        "teacher": save_tiny_model(folder / "teacher", seed=1, **gpt2(n_embd=48, n_layer=3, resid_pdrop=0.3)),
        "data": write_rows(folder / "rows.jsonl", ROWS),
        "batch": len(ROWS),
    }


def trl_divergence(student, flags, answers, folder, beta, temperature):
    """`answers` are pairs of a prompt's ids and an answer's."""
    config = trl.DistillationConfig(
        str(folder),
        beta=beta,
        temperature=temperature,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
    )
    trainer = trl.DistillationTrainer(
        model=student,
        teacher_model=load(flags["teacher"]),
        args=config,
        train_dataset=Dataset.from_list(ROWS),
        processing_class=AutoTokenizer.from_pretrained(flags["model"], pad_token="<|end|>"),
    )
    tokens = torch.tensor(float(sum(len(answer) for _, answer in answers)))
    loss = 0
    for prompt, answer in answers:
        ids = {"prompt_ids": torch.tensor([prompt]), "completion_ids": torch.tensor([answer])}
        masks = {name.replace("ids", "mask"): torch.ones_like(value) for name, value in ids.items()}
        loss = loss + trainer.compute_loss(student.train(), ids | masks | {"num_items_in_batch": tokens})
    return loss


def check_step(student, result, loss, out):
    loss.backward()
    descent = {name: -weight.grad for name, weight in trained(student).items()}
    assert max(gradient.abs().max() for gradient in descent.values()) > 1e-2
    assert_same_change(trained(student), trained(result), descent, share=1e-4)
    assert metrics_of(out)[-1]["loss"] == pytest.approx(loss.item(), abs=1e-4)


@pytest.mark.parametrize("beta, temperature", [(0, 2), (0.3, 0.8), (1, 1)])
def test_full_tuning_on_given_answers_equals_trl(flags, tmp_path, beta, temperature):
    out = tmp_path / "out"
    loss_flags = {"beta": beta, "temperature": temperature}
    run = {"answers": "given", "method": "full", "steps": 1, "max_tokens": 110, "val_data": flags["data"]}
    lathe("distill", out=out, **flags | loss_flags | run | REVEAL_GRADIENT)
    student = load(flags["model"])
    answers = [(TOKENIZER.encode(row["prompt"]), [*TOKENIZER.encode(row["completion"]), END]) for row in ROWS]
    loss = trl_divergence(student, flags, answers, tmp_path, **loss_flags)
    check_step(student, load(out), loss, out)
    assert metrics_of(out, "val_loss")[0]["val_loss"] == pytest.approx(loss.item(), abs=1e-4)


def test_lora_on_samples_that_share_prompts_equals_trl(flags, tmp_path):
    out, adapter = tmp_path / "out", tmp_path / "adapter"
    save_peft_adapter(flags["model"], adapter)
    loss_flags = {"beta": 1, "temperature": 0.9}
    run = {"adapter": adapter, "steps": 1, "n": 3, "max_new_tokens": 12, "recompute": "blocks"}
    lathe("distill", out=out, **flags | loss_flags | run | REVEAL_GRADIENT)
    samples = rows_of((out / "samples.jsonl").read_text())
    assert len({tuple(sample["ids"]) for sample in samples}) == 3 * len(ROWS)
    student, result = (
        PeftModel.from_pretrained(load(flags["model"]), f, is_trainable=True) for f in (adapter, out)
    )
    answers = [(sample["prompt_ids"], sample["ids"]) for sample in samples]
    check_step(student, result, trl_divergence(student, flags, answers, tmp_path, **loss_flags), out)


def test_the_divergence_falls_and_a_resumed_run_gives_the_same_bits(flags, tmp_path):
    run = flags | {"steps": 8, "lr": 1e-2, "max_new_tokens": 16, "val_data": flags["data"], "val_n": 8}
    lathe("distill", out=tmp_path / "whole", **run)
    first, *_, last = metrics_of(tmp_path / "whole", "val_loss")
    assert last["val_loss"] < 0.9 * first["val_loss"]
    lathe("distill", out=tmp_path / "parts", stop_after=3, status=75, **run)
    assert "--beta" in refusal("distill", out=tmp_path / "parts", beta=0, **run)
    lathe("distill", out=tmp_path / "parts", **run)
    for name in ("adapter_model.safetensors", "samples.jsonl"):
        assert (tmp_path / "parts" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


@pytest.mark.needs("mpirun")
def test_two_ranks_under_zero_3_train_as_one_does(flags, tmp_path):
    run = flags | REVEAL_GRADIENT | {"method": "full", "steps": 1, "batch": 3, "n": 2, "max_new_tokens": 6}
    lathe("distill", out=tmp_path / "one", **run)
    launching.run(
        [*launching.mpirun(2), *command_line("distill", out=tmp_path / "two", zero=3, threads=1, **run)]
    )
    before, one, two = (
        trained(load(folder)) for folder in (flags["model"], tmp_path / "one", tmp_path / "two")
    )
    assert_same_change(before, two, {name: one[name] - before[name] for name in one}, share=1e-4)


def test_a_model_is_close_to_its_quantized_self_and_equal_to_itself(flags, tmp_path):
    run = flags | {"teacher": flags["model"], "steps": 1, "answers": "given"}
    lathe("distill", out=tmp_path / "same", **run)
    lathe("distill", out=tmp_path / "int8", quantize_teacher="int8", **run)
    assert metrics_of(tmp_path / "same")[0]["loss"] == pytest.approx(0, abs=1e-6)
    assert 1e-6 < metrics_of(tmp_path / "int8")[0]["loss"] < 0.1


def test_bad_input_is_refused(flags, tmp_path):
    def refused(**changes):
        return refusal("distill", **flags | {"out": tmp_path / "out", "max_new_tokens": 4} | changes)

    assert "--teacher" in refused(teacher=None)
    assert "--temperature" in refused(temperature=0)
    assert "with --answers given" in refused(answers="given")
    assert "without --answers given" in refused(text_key="text")
    assert "LLaMA-Adapter v2" in refused(method="adapter-v2")
    assert "has only 320 positions" in refused(max_new_tokens=400)

    other = save_tiny_model(tmp_path / "other", **llama())
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert f'token {ids["b"]} is "b" there, and "a" in the student' in refused(teacher=other)
    edit_json(other / "config.json", vocab_size=400)
    assert "has 400 tokens, but the student has 301" in refused(teacher=other)
    assert not (tmp_path / "out").exists()
