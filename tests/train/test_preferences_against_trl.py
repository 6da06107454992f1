"""The losses, metrics and gradients of `dpo` and `kto`, against TRL's trainers on the same rows."""

import shutil

import pytest
import torch
import trl
from datasets import Dataset
from gradients import assert_same_change, trained
from lora import save_peft_adapter
from peft import PeftModel
from preferences import BATCH, EARLIER_STEPS, begin, labelled, text_pairs
from program import lathe, metrics_of, write_rows
from tiny_models import load
from transformers import AutoTokenizer

PAIRS = text_pairs(BATCH * (EARLIER_STEPS + 1))
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
SAME_METRICS = {
    "reward_margin": "rewards/margins",
    "reward_chosen": "rewards/chosen",
    "reward_rejected": "rewards/rejected",
    "logprob_chosen": "logps/chosen",
    "logprob_rejected": "logps/rejected",
}


def load_policy(base, folder):
    if not (folder / "adapter_config.json").exists():
        return load(folder)
    return PeftModel.from_pretrained(load(base), folder, is_trainable=True)


def trl_loss(command, base, policy, reference, rows, folder, **settings):
    """TRL prepares the rows itself. They go in as validation rows too, which it keeps in order."""
    trainer_class, config_class = {
        "dpo": (trl.DPOTrainer, trl.DPOConfig),
        "kto": (trl.KTOTrainer, trl.KTOConfig),
    }[command]
    settings |= {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "report_to": []}
    tokenizer = AutoTokenizer.from_pretrained(base, pad_token="<|end|>")
    trainer = trainer_class(
        model=policy,
        ref_model=reference,
        args=config_class(str(folder), per_device_train_batch_size=len(rows), **settings),
        train_dataset=Dataset.from_list(rows),
        eval_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
    )
    loss = trainer.compute_loss(policy.train(), trainer.data_collator(list(trainer.eval_dataset)))
    return loss, {name: values[-1] for name, values in trainer._metrics["train"].items()}


def check_last_step(command, rows, flags, folder, reference=None, **settings):
    """Gives both sides' metrics."""
    base, last = flags["model"], rows[-BATCH:]
    lathe(command, out=folder / "out", val_data=write_rows(folder / "last.jsonl", last), **flags)
    policy = load_policy(base, flags["resume_from"])
    before = trained(policy)
    loss, theirs = trl_loss(command, base, policy, reference or load(base), last, folder, **settings)
    loss.backward()
    descent = {name: -weight.grad for name, weight in before.items()}
    assert max(gradient.abs().max() for gradient in descent.values()) > 1e-2
    assert_same_change(before, trained(load_policy(base, folder / "out")), descent, share=1e-4)

    ours, validation = metrics_of(folder / "out")[-1], metrics_of(folder / "out", "val_loss")[0]
    assert validation["step"] == EARLIER_STEPS
    assert abs(theirs["rewards/margins"]) > 1e-2
    expected = {name: theirs[their_name] for name, their_name in SAME_METRICS.items()} | {"loss": loss.item()}
    for name, value in expected.items():
        assert ours[name] == pytest.approx(value, rel=1e-5, abs=1e-4), name
        assert validation["val_" + name] == pytest.approx(value, rel=1e-5, abs=1e-4), name
    norm = torch.nn.utils.get_total_norm(descent.values()).item()
    assert ours["grad_norm"] == pytest.approx(norm, rel=1e-4)
    return ours, theirs


@pytest.fixture(scope="module")
def begun(tiny, tmp_path_factory):
    return begin("dpo", tmp_path_factory.mktemp("begun"), PAIRS, model=tiny("llama"))


@pytest.mark.parametrize(
    "loss, beta, smoothing",
    [
        ("sigmoid", 0.1, None),
        ("ipo", 0.4, None),
        ("hinge", 0.3, None),
        ("robust", 0.2, 0.15),
        ("sigmoid_norm", 2, None),
    ],
)
def test_each_dpo_loss_with_lora(begun, tmp_path, loss, beta, smoothing):
    flags = begun | {"loss": loss, "beta": beta, "label_smoothing": smoothing}
    settings = {"loss_type": [loss], "beta": beta, "label_smoothing": smoothing or 0}
    ours, theirs = check_last_step("dpo", PAIRS, flags, tmp_path, **settings)
    assert 0 < ours["reward_accuracy"] < 1
    assert ours["reward_accuracy"] == pytest.approx(theirs["rewards/accuracies"])


def test_a_resumed_full_run_has_the_first_weights_as_its_reference(tiny, tmp_path):
    flags = begin("dpo", tmp_path / "begun", PAIRS, model=tiny("qwen3"), method="full", max_length=90)
    check_last_step("dpo", PAIRS, flags, tmp_path, max_length=90)


def test_the_adapter_that_a_run_began_with_is_its_reference(tiny, tmp_path):
    reference = save_peft_adapter(tiny("llama"), tmp_path / "first")
    flags = begin("dpo", tmp_path / "begun", PAIRS, model=tiny("llama"), adapter=tmp_path / "first")
    check_last_step("dpo", PAIRS, flags, tmp_path, reference.merge_and_unload())


def whole_texts(row):
    return {side: f"{row['prompt']} It is {row[side]}" for side in ("chosen", "rejected")}


def whole_chats(row):
    turns = [("user", "Hi"), ("assistant", "Hello"), ("user", row["prompt"])]
    return {
        side: [{"role": role, "content": text} for role, text in [*turns, ("assistant", row[side])]]
        for side in ("chosen", "rejected")
    }


@pytest.mark.parametrize("shape", [whole_texts, whole_chats])
def test_an_implicit_prompt_ends_where_it_does_in_trl(tiny, tmp_path, shape):
    """IPO divides by the answers' lengths, so one token more or less would show."""
    base = shutil.copytree(tiny("llama"), tmp_path / "base")
    (base / "chat_template.jinja").write_text(TEMPLATE)
    rows = [shape(row) for row in PAIRS]
    flags = begin("dpo", tmp_path / "begun", rows, model=base, loss="ipo", beta=0.5)
    check_last_step("dpo", rows, flags, tmp_path, loss_type=["ipo"], beta=0.5)


@pytest.mark.parametrize("loss, method", [("kto", "lora"), ("kto", "full"), ("apo_zero_unpaired", "lora")])
def test_each_kto_loss(tiny, tmp_path, loss, method):
    rows, settings = labelled(PAIRS), {"beta": 0.2, "desirable_weight": 0.7, "undesirable_weight": 1.3}
    flags = begin("kto", tmp_path / "begun", rows, model=tiny("llama"), method=method, loss=loss, **settings)
    ours, theirs = check_last_step("kto", rows, flags, tmp_path, loss_type=loss, **settings)
    assert ours.get("kl", 0) == pytest.approx(theirs["kl"], abs=1e-4)
    assert (theirs["kl"] > 0.1) == (loss == "kto")
