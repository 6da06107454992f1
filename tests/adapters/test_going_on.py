"""Training that starts from an adapter."""

import shutil

import lathe as package
import pytest
import torch
from gradients import REVEAL_GRADIENT, UNEVEN, check_gradients, finetune, loss_of
from lora import ROWS
from new_tokens import save_changed_adapter
from peft import PeftModel
from program import lathe, metrics_of, refusal, rows_of, write_rows
from safetensors.torch import load_file, save_file
from scoring import assert_close, lathe_log_probs, reference_log_probs
from tiny_models import VOCABULARY, edit_json, load

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

WEIGHTS = "adapter_model.safetensors"
PAIRS = UNEVEN[:3]
MORE = VOCABULARY + 4
TABLES = ["embed_tokens", "lm_head"]


def load_in_peft(base, folder, rows=None):
    model = load(base)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    return PeftModel.from_pretrained(model, folder, is_trainable=True).eval()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"rank_pattern": {"k_proj": 9}, "alpha_pattern": {"v_proj": 20}, "use_rslora": True}),
        ("gpt2", {"target_modules": ["c_attn"], "modules_to_save": ["ln_f", "c_fc", "wpe"], "rows": MORE}),
        ("llama-tied", {"modules_to_save": TABLES}),
        ("llama-tied", {"modules_to_save": ["lm_head"], "rows": MORE}),
        ("llama-tied", {"modules_to_save": TABLES, "ensure_weight_tying": True}),
        ("llama-tied", {"trainable_token_indices": [MORE - 1, 70, 71], "rows": MORE}),
        ("llama", {"trainable_token_indices": [MORE - 1, 70, 71], "rows": MORE}),
        ("llama-tied", {"trainable_token_indices": {"embed_tokens": [70], "lm_head": [71, 72]}}),
    ],
    ids=str,
)
def test_a_step_from_pefts_adapter_is_pefts_step(tiny, tmp_path, name, settings):
    save_changed_adapter(tiny(name), tmp_path / "start", **settings)
    finetune(tmp_path / "out", PAIRS, adapter=tmp_path / "start", **REVEAL_GRADIENT)
    start, result = (
        load_in_peft(tiny(name), tmp_path / part, settings.get("rows")) for part in ("start", "out")
    )
    check_gradients(start, result, PAIRS, metrics_of(tmp_path / "out")[0])
    assert_close(lathe_log_probs(ROWS, adapter=tmp_path / "out"), reference_log_probs(result, ROWS))


@pytest.mark.parametrize("method", ["lora", "adapter", "adapter-v2"])
def test_it_starts_where_our_own_run_ended(tiny, tmp_path, method):
    flags = {"model": tiny("qwen3"), "method": method, "lr": 0.01, "schedule": "constant", "warmup": 0}
    flags |= {"add_tokens": "<a>", "lora_rank": 3} if method == "lora" else {}
    first, longer = (finetune(tmp_path / str(steps), PAIRS, steps=steps, **flags) for steps in (2, 3))
    finetune(tmp_path / "more", PAIRS, adapter=first)
    ours, theirs = metrics_of(tmp_path / "more")[0], metrics_of(longer)[2]
    assert (ours["loss"], ours["grad_norm"]) == pytest.approx((theirs["loss"], theirs["grad_norm"]), rel=1e-5)
    assert load_file(tmp_path / "more" / WEIGHTS).keys() == load_file(first / WEIGHTS).keys()
    # The result is on the same base.
    assert not lathe_log_probs(ROWS, adapter=tmp_path / "more").equal(lathe_log_probs(ROWS, adapter=first))


@pytest.fixture
def start(tiny, tmp_path):
    save_changed_adapter(tiny("llama-tied"), tmp_path / "start", target_modules=["q_proj", "v_proj"])
    return tmp_path / "start"


@pytest.fixture
def job(start, tmp_path):
    return {
        "adapter": start,
        "data": write_rows(tmp_path / "a.jsonl", PAIRS),
        "out": tmp_path / "out",
        "steps": 3,
    }


@pytest.mark.parametrize("flags", [{"add_tokens": "<a>,b"}, {"train_embeddings": True}], ids=str)
@pytest.mark.parametrize("saved", [None, ["lm_head"], ["embed_tokens"]], ids=str)
def test_it_may_train_embeddings_that_the_adapter_did_not(tiny, job, flags, saved):
    save_changed_adapter(tiny("llama-tied"), job["adapter"], modules_to_save=saved)
    lathe("finetune", lr=0.01, **job | flags)
    assert any("embed_tokens" in name for name in load_file(job["out"] / WEIGHTS))
    expected = reference_log_probs(load_in_peft(tiny("llama-tied"), job["out"]), ROWS)
    assert_close(lathe_log_probs(ROWS, adapter=job["out"]), expected)


def test_flags_may_repeat_the_adapters_settings_but_not_contradict_them(job):
    for flag, value in {
        "lora_rank": 8,
        "lora_alpha": 16,
        "lora_targets": "q_proj",
        "method": "adapter",
    }.items():
        assert f"--{flag.replace('_', '-')} conflicts with --adapter" in refusal(
            "finetune", **job | {flag: value}
        )
    lathe("finetune", lora_rank=4, lora_alpha=6, lora_targets="v_proj,q_proj", method="lora", **job)


def test_it_may_replace_the_adapter_that_it_started_from(job):
    lathe("finetune", **job)
    assert "--overwrite" in refusal("finetune", **job | {"out": job["adapter"]})
    lathe("finetune", overwrite=True, **job | {"out": job["adapter"]})
    torch.testing.assert_close(load_file(job["adapter"] / WEIGHTS), load_file(job["out"] / WEIGHTS))


def test_a_checkpoint_brings_its_new_tokens(job, tmp_path):
    flags = job | {"add_tokens": "<a>", "schedule": "constant", "warmup": 0}
    lathe("finetune", stop_after=2, status=75, **flags)
    lathe("finetune", **flags | {"steps": 2, "out": tmp_path / "short"})
    rows = write_rows(tmp_path / "b.jsonl", [{"prompt": "x<a>y"}])
    (checkpoint,) = job["out"].glob("checkpoints/step-*")
    ours, theirs = (
        lathe("score", adapter=one, input=rows).stdout for one in (checkpoint, tmp_path / "short")
    )
    assert ours == theirs and len(rows_of(ours)[0]["ids"]) == 3


def test_dropout_is_the_adapters_unless_a_flag_gives_another(start, tmp_path):
    def loss(name, **flags):
        return metrics_of(finetune(tmp_path / name, PAIRS, adapter=start, **flags))[0]["loss"]

    plain, dropped = loss("plain"), loss("dropped", lora_dropout=0.5)
    edit_json(start / "adapter_config.json", lora_dropout=0.5)
    assert loss("own") == dropped != plain == loss("off", lora_dropout=0)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_it_resumes_and_notices_a_changed_adapter(job, tmp_path, method):
    job |= {"method": method, "add_tokens": "<a>"}
    lathe("finetune", **job | {"out": tmp_path / "whole"})
    lathe("finetune", stop_after=1, status=75, **job)
    other = shutil.copytree(job["adapter"], tmp_path / "other")
    tensors = load_file(other / WEIGHTS)
    tensors[max(tensors)][-1, -1] += 1e-4
    save_file(tensors, other / WEIGHTS)
    assert "the adapter that it started from is not the same" in refusal(
        "finetune", **job | {"adapter": other}
    )
    lathe("finetune", **job)
    file = WEIGHTS if method == "lora" else "model.safetensors"
    torch.testing.assert_close(
        load_file(job["out"] / file), load_file(tmp_path / "whole" / file), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("key", "settings"),
    [
        ("use_dora", {"use_dora": True}),
        ("target_modules", {"target_modules": ["lm_head"]}),
        ("modules_to_save", {"modules_to_save": ["k_proj"]}),
    ],
)
def test_what_lora_cannot_train_further_is_merged_by_full_tuning(tiny, tmp_path, job, key, settings):
    model = save_changed_adapter(tiny("llama-tied"), job["adapter"], **settings)
    message = refusal("finetune", **job)
    assert f'"{key}"' in message and "--method full" in message
    finetune(tmp_path / "full", PAIRS, adapter=job["adapter"], method="full", lr=1e-9)
    assert metrics_of(tmp_path / "full")[0]["loss"] == pytest.approx(loss_of(model, PAIRS).item(), abs=1e-4)
    assert_close(reference_log_probs(load(tmp_path / "full"), ROWS), reference_log_probs(model, ROWS))


def test_pretraining_merges_it_first(tiny, start, tmp_path):
    (tmp_path / "a.txt").write_text("Turn the handle. " * 20)
    flags = {"data": tmp_path / "a.txt", "seq": 16, "batch": 2, "steps": 1, "lr": 1e-9}
    lathe("pretrain", adapter=start, out=tmp_path / "out", **flags)
    expected = reference_log_probs(load_in_peft(tiny("llama-tied"), start), ROWS)
    assert_close(reference_log_probs(load(tmp_path / "out"), ROWS), expected)
    assert "--layers" in refusal("pretrain", adapter=start, layers=2, out=tmp_path / "other", **flags)


def test_a_trainer_goes_on_and_samples_from_its_new_tokens(tiny, start, tmp_path):
    base, ids = tiny("llama-tied"), ROWS[1]
    hardware = {"device": "cpu", "dtype": "f32"}
    step = package.Trainer("", adapter=start, **hardware).step([package.Example(ids[:1], ids[1:])])
    assert step.loss == pytest.approx(
        -reference_log_probs(load_in_peft(base, start), [ids]).mean().item(), abs=1e-4
    )
    with pytest.raises(ValueError, match="--lora-rank conflicts"):
        package.Trainer(base, adapter=start, lora_rank=5, **hardware)

    trainer = package.Trainer(base, adapter=start, add_tokens=["<a>"], lr=0.05, **hardware)
    prompt, answer = trainer.model.encode("x"), trainer.model.encode("<a>y")
    for _ in range(10):
        trainer.step([package.Example(prompt, answer)])
    (sample,) = trainer.model.generate("x", temperature=0, max_new_tokens=2)
    assert sample.text == "<a>y"
    trainer.save(tmp_path / "out")
    assert_close(
        sample.logprobs, reference_log_probs(load_in_peft(base, tmp_path / "out"), [prompt + answer])[-2:]
    )
