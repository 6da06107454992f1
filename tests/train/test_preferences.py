"""`dpo` and `kto` as users run them: on any budget and ranks, killed and resumed, and with bad input."""

import csv
import math
import random
import time

import numpy as np
import pytest
from launching import has_steps, mpirun, run, started
from preferences import BATCH, EARLIER_STEPS, begin, labelled, text_pairs
from program import ROOT, command_line, lathe, metrics_of, refusal, write_rows
from published import SMOLLM2, hub_model
from safetensors.numpy import load_file
from tiny_families import all_families
from tiny_models import gpt2, save_tiny_model

PAIRS = text_pairs(BATCH * (EARLIER_STEPS + 1))
ROWS = {"dpo": PAIRS, "kto": labelled(PAIRS)}
TIMES = {"seconds", "tokens_per_s", "tflops", "weight_refreshes"}


def weights_in(out):
    return load_file(next(out.glob("*model.safetensors")))


def log_of(out):
    rows = metrics_of(out, "step")
    return [{name: row[name] for name in row.keys() - TIMES if row[name] is not None} for row in rows]


@pytest.mark.needs("mpirun")
@pytest.mark.parametrize("command, method", [("dpo", "lora"), ("dpo", "full"), ("kto", "lora")])
def test_the_token_budget_and_the_ranks_change_only_rounding(tiny, tmp_path, command, method):
    flags = begin(command, tmp_path / "begun", ROWS[command], model=tiny("llama"), method=method)
    # With one validation row, some ranks have none.
    flags["val_data"] = write_rows(tmp_path / "held-out.jsonl", ROWS[command][:1])
    ways = [
        (1, {}),
        (1, {"max_tokens": 150, "recompute": "blocks"}),
        (2, {}),
        (3, {"max_tokens": 150, "zero": 3}),
    ]
    for number, (ranks, how) in enumerate(ways):
        run(mpirun(ranks) + command_line(command, out=tmp_path / str(number), **flags | how))
    before, expected, log = weights_in(tmp_path / "begun"), weights_in(tmp_path / "0"), log_of(tmp_path / "0")
    assert command == "dpo" or metrics_of(tmp_path / "0")[0]["kl"] > 0.1
    for number in range(1, len(ways)):
        for name, weight in weights_in(tmp_path / str(number)).items():
            tolerance = 1e-4 * np.abs(expected[name] - before[name]).max() + 2 * np.finfo(np.float32).eps
            assert np.abs(weight - expected[name]).max() <= tolerance, (ways[number], name)
        assert log_of(tmp_path / str(number))[:2] == [
            pytest.approx(row, rel=1e-4, abs=1e-5) for row in log[:2]
        ]


def test_a_prompt_is_computed_once_for_both_answers(tiny, tmp_path):
    row = {"prompt": "p" * 100, "chosen": "c" * 10, "rejected": "r" * 20}
    lathe("dpo", model=tiny("llama"), data=write_rows(tmp_path / "rows.jsonl", [row]), out=tmp_path)
    # Each answer starts from the prompt's last token, and its end token is only a target.
    assert metrics_of(tmp_path)[0]["tokens"] == 99 + 11 + 21


@pytest.mark.parametrize("command, method", [("dpo", "lora"), ("dpo", "full"), ("kto", "lora")])
def test_a_killed_run_resumes_to_the_same_bits(tiny, tmp_path, command, method):
    """It is killed in the first epoch and in the second, whose reference scores come from the first."""
    flags = {
        "model": tiny("llama"),
        "data": write_rows(tmp_path / "rows.jsonl", ROWS[command]),
        "method": method,
    }
    flags |= {
        "epochs": 3,
        "batch": 5,
        "lr": 1e-3,
        "save_every": 1,
        "val_split": 0.2,
        "val_every": 3,
        "threads": 1,
    }
    lathe(command, out=tmp_path / "unbroken", **flags)
    out = tmp_path / "killed"
    for steps in (2, 6):
        with started(command_line(command, out=out, **flags)) as process:
            while not has_steps(out, steps) and process.poll() is None:
                time.sleep(0.001)
    lathe(command, out=out, **flags)
    assert log_of(out) == log_of(tmp_path / "unbroken")
    np.testing.assert_equal(weights_in(out), weights_in(tmp_path / "unbroken"))
    assert "--beta was 0.1 and is now 0.5" in refusal(command, out=out, beta=0.5, **flags)


@pytest.mark.parametrize(
    "name, flags",
    [
        ("gpt2", {"method": "full"}),
        ("llama", {"quantize": "int8"}),
        ("llama", {"method": "adapter-v2"}),
        ("llama-tied", {"add_tokens": "<tool>"}),
        ("llama-tied", {"train_embeddings": True}),
        ("qwen3_moe", {}),
        ("qwen3_5", {}),
    ],
    ids=str,
)
def test_every_method_starts_at_its_reference_and_learns(tiny, tmp_path, name, flags):
    """The model's own dropout would make the first step differ from the reference."""
    if name == "gpt2":
        model = save_tiny_model(tmp_path / "base", **gpt2(resid_pdrop=0.3, attn_pdrop=0.3))
    else:
        model = tiny(name) if name.startswith("llama") else all_families()[name].save(tmp_path / "base")
    data = write_rows(tmp_path / "rows.jsonl", PAIRS[:4])
    lathe("dpo", model=model, data=data, out=tmp_path / "out", batch=4, steps=3, lr=1e-3, threads=1, **flags)
    first, _, last = metrics_of(tmp_path / "out")
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert first["reward_chosen"] == pytest.approx(0, abs=1e-5)
    assert last["loss"] < first["loss"] - 0.01
    assert last["reward_accuracy"] == 1


def test_a_dry_run_shows_both_answers_and_kto_splits_pairs(tiny, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Sky?", "chosen": " Blue", "rejected": " Green"}])
    for command in ROWS:
        report = lathe(command, model=tiny("llama"), data=data, dry_run=True).stdout
        assert "Preferred:\nSky?⟦ Blue<|end|>⟧\n\nNot preferred:\nSky?⟦ Green<|end|>⟧" in report
    assert "labels: 1 good, 1 bad" in report


def test_bad_input_says_what_to_do(tiny, tmp_path):
    flags = {"model": tiny("llama"), "out": tmp_path / "out"}
    pairs, single = (write_rows(tmp_path / f"{command}.jsonl", rows) for command, rows in ROWS.items())
    assert "`lathe dpo`" in refusal("finetune", data=pairs, **flags)
    assert "`lathe kto`" in refusal("dpo", data=single, **flags)
    assert "Raise --batch to 2" in refusal("kto", data=single, batch=1, **flags)
    assert "without --loss robust" in refusal("dpo", data=pairs, label_smoothing=0.1, **flags)
    assert "prompt with its answers" in refusal("dpo", data=pairs, max_tokens=20, **flags)
    assert (
        "try a --desirable-weight from 0.5 to 0.667"
        in lathe("kto", data=single, dry_run=True, **flags).stderr
    )


def intent_pairs(name):
    with (ROOT / "examples" / name).open() as file:
        rows = list(csv.reader(file))[1:]
    chance, intents = random.Random(0), sorted({intent for _, intent in rows})
    return [
        {"prompt": text, "chosen": intent, "rejected": chance.choice([i for i in intents if i != intent])}
        for text, intent in rows
    ]


@pytest.mark.long
def test_dpo_raises_held_out_preference_accuracy(tmp_path):
    """Each intent is chosen as often as it is rejected, so the model has to read the message."""
    data = write_rows(tmp_path / "pairs.jsonl", intent_pairs("intents.csv"))
    held_out = write_rows(tmp_path / "held-out.jsonl", intent_pairs("intents-test.csv"))
    lathe(
        "dpo", model=hub_model(SMOLLM2), data=data, val_data=held_out, out=tmp_path, system="Intent?", lr=1e-3
    )
    first, last = metrics_of(tmp_path, "val_loss")
    print(first, last)
    assert first["val_loss"] == pytest.approx(math.log(2), abs=1e-4)
    # Guessing gets 45 of 60 right less than once in 10,000 tries.
    assert last["val_reward_accuracy"] >= 0.75
    assert last["val_loss"] < first["val_loss"]
