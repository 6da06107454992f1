"""Whole runs of `lathe grpo`: what they learn and log, and that they resume and divide among ranks."""

import json
import re
import shutil
import signal

import pytest
import xxhash
from launching import has_steps, mpirun, run, started, wait_until
from program import command_line, lathe, metrics_of, refusal, write_rows
from rewards import DENSE, reward_command, samples_of

ADAPTER = "adapter_model.safetensors"


def history(out):
    """Without what depends on the clock, or on when the process started."""
    timed = re.compile("seconds|tokens_per_s|tflops|weight_refreshes")
    return [{key: row[key] for key in row if not timed.search(key)} for row in metrics_of(out, "step")]


def test_the_reward_rises_on_held_out_prompts_and_leads_the_log(small_grpo, tmp_path):
    flags = small_grpo | {"method": "full", "steps": 30, "n": 16, "lr": 0.03, "max_new_tokens": 2}
    done = lathe("grpo", out=tmp_path, reward=r"regex:^\d", val_split=0.25, log_every=1, **flags)
    first, last = (row["val_reward"] for row in metrics_of(tmp_path, "val_reward"))
    assert first < 0.2 and last > 0.8
    assert re.search(r"step 1/30  reward \d\.\d+  all-equal groups \d+%", done.stderr)
    assert re.match("Trained 30 steps: reward .* The best was step 30", done.stdout)
    samples = samples_of(tmp_path)
    for row in metrics_of(tmp_path):
        rewards = [sample["reward"] for sample in samples if sample["step"] == row["step"]]
        assert len(rewards) == 48 and row["reward"] == pytest.approx(sum(rewards) / 48)
        equal = sum(len(set(rewards[first : first + 16])) == 1 for first in range(0, 48, 16))
        assert row["frac_reward_zero_std"] == pytest.approx(equal / 3)
        assert row["logprob_gap"] < 1e-4


def test_samples_without_an_advantage_are_not_run(small_grpo, tmp_path):
    only_sevens = reward_command("sum(ids) % 17 if row['answer'] == '7' else 0.1")
    lathe("grpo", out=tmp_path, reward_command=only_sevens, no_shuffle=True, **small_grpo)
    rows, trained = metrics_of(tmp_path), [s for s in samples_of(tmp_path) if s["advantage"]]
    assert [row["tokens"] > 0 for row in rows] == [False, False, True, False]
    assert rows[2]["trained_tokens"] == sum(len(sample["ids"]) for sample in trained)
    assert rows[2]["tokens"] <= rows[2]["trained_tokens"] + len(trained[0]["prompt_ids"])  # one prompt
    assert [(row["loss"], row["grad_norm"], row["skipped_steps"]) for row in rows[::3]] == [(0, 0, 0)] * 2


@pytest.mark.parametrize("flags", [{"reward_command": reward_command("'null'")}, {"reward": "regex:never"}])
def test_a_run_that_has_nothing_to_learn_says_so(small_grpo, tmp_path, flags):
    done = lathe("grpo", out=tmp_path, val_split=0.2, **small_grpo | {"steps": 6}, **flags)
    assert done.stderr.count("nothing to learn") == 1
    assert {row["frac_reward_zero_std"] for row in metrics_of(tmp_path)} == {1}


@pytest.mark.parametrize(
    "flags", [{}, {"num_iterations": 3, "beta": 0.1, "val_split": 0.2, "val_every": 2}], ids=str
)
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM], ids=lambda ending: ending.name)
def test_a_killed_run_resumes_to_the_same_bits(small_grpo, tmp_path, flags, ending):
    whole, out, waits = tmp_path / "whole", tmp_path / "out", tmp_path / "waits"
    flags = small_grpo | flags | {"steps": 8, "save_every": 2}
    # The reward holds the run up in step 4, a step after its checkpoint.
    hold = f"while [ -e {waits} ] && [ $(grep -c '\"loss\"' {out}/metrics.jsonl) = 3 ]; do sleep 0.01; done; "
    flags["reward_command"] = hold + DENSE
    lathe("grpo", out=whole, **flags)
    waits.touch()
    with started(command_line("grpo", out=out, **flags)) as process:
        wait_until(lambda: has_steps(out, 3), process)
        process.send_signal(ending)
        assert process.wait(30) == (75 if ending == signal.SIGTERM else -ending)
    with (out / "samples.jsonl").open("a") as file:
        file.write('{"step":2,"index":0,"sam')
    waits.unlink()
    done = lathe("grpo", out=out, **flags)
    assert f"resuming after step {3 if ending == signal.SIGTERM else 2}" in done.stderr
    for name in (ADAPTER, "samples.jsonl"):
        assert (out / name).read_bytes() == (whole / name).read_bytes(), name
    assert history(out) == history(whole)


def test_resuming_checks_the_sampling_the_loss_and_the_rewards(small_grpo, tmp_path):
    flags = small_grpo | {"out": tmp_path, "reward": "length", "stop_after": 2}
    lathe("grpo", status=75, **flags)
    assert "--temperature was 1 and is now 0.5" in refusal("grpo", temperature=0.5, **flags)
    assert "--loss was dapo and is now grpo" in refusal("grpo", loss="grpo", **flags)
    assert "the reward was 1 x length and is now 1 x exact" in refusal("grpo", **flags | {"reward": "exact"})


def test_a_new_run_in_the_same_folder_starts_the_samples_afresh(small_grpo, tmp_path):
    for steps in (3, 1):
        lathe("grpo", out=tmp_path, reward_command=DENSE, overwrite=True, **small_grpo | {"steps": steps})
    assert [sample["step"] for sample in samples_of(tmp_path)] == [1] * 12


def test_another_command_resumes_with_a_warning_unless_it_overwrites(small_grpo, tmp_path):
    flags = small_grpo | {"out": tmp_path, "stop_after": 1, "status": 75}
    lathe("grpo", reward_command=DENSE, **flags)
    done = lathe("grpo", reward_command=reward_command(2), **flags)
    assert "--reward-command is not the same" in done.stderr and "resuming after step 1" in done.stderr
    assert "resuming" not in lathe("grpo", reward_command=reward_command(3), overwrite=True, **flags).stderr
    assert {sample["reward"] for sample in samples_of(tmp_path)} == {3}


def test_a_file_of_the_users_is_not_taken_for_the_samples(small_grpo, tmp_path):
    flags = small_grpo | {"out": tmp_path, "reward": "length", "overwrite": True}
    for text, is_data in [('{"prompt": "a"}\n', False), ('{"step":1,"prompt":"a"}\n', True)]:
        (file := tmp_path / "samples.jsonl").write_text(text)
        assert "would write its samples over" in refusal(
            "grpo", **flags | ({"data": file} if is_data else {})
        )
        assert file.read_text() == text


def test_a_resumed_run_keeps_the_size_of_its_cache(small_grpo, tmp_path):
    flags = small_grpo | {"out": tmp_path, "reward": "length"}
    lathe("grpo", stop_after=1, status=75, **flags)
    roomy = lathe("grpo", dry_run=True, **flags).stdout
    manifest = json.loads((file := tmp_path / "checkpoints/step-00000001/checkpoint.json").read_text())
    assert manifest["plan"]["cache_budget"] > 1e6
    manifest["plan"]["cache_budget"] = 1
    del manifest["checksum"]
    checksum = xxhash.xxh3_64_hexdigest(json.dumps(manifest, separators=(",", ":")).encode())
    file.write_text(json.dumps(manifest | {"checksum": checksum}))
    assert lathe("grpo", dry_run=True, **flags).stdout != roomy
    lathe("grpo", **flags)
    last = json.loads((tmp_path / "checkpoints/step-00000004/checkpoint.json").read_text())
    assert last["plan"]["cache_budget"] == 1


@pytest.mark.parametrize("folder", [".", "best"])
def test_a_run_replaces_neither_its_teacher_nor_its_draft_model(small_grpo, tmp_path, folder):
    model = shutil.copytree(small_grpo["model"], tmp_path / folder, dirs_exist_ok=True)
    flags = small_grpo | {"out": tmp_path, "method": "full", "overwrite": True}
    assert "would replace" in refusal("distill", teacher=model, **flags)
    assert "would replace" in refusal("grpo", draft=model, reward="length", **flags)


def test_sampling_flags_apply_and_the_generation_config_does_not(small_grpo, tmp_path):
    model = shutil.copytree(small_grpo["model"], tmp_path / "model")
    (model / "generation_config.json").write_text('{"top_k": 1, "temperature": 0.01}')
    for name, flags in {"plain": {}, "narrow": {"top_k": 2, "max_new_tokens": 1}}.items():
        lathe(
            "grpo", out=tmp_path / name, reward="length", **small_grpo | {"model": model, "steps": 1} | flags
        )
    assert len({tuple(sample["ids"]) for sample in samples_of(tmp_path / "plain")}) == 12
    assert len({(sample["index"], *sample["ids"]) for sample in samples_of(tmp_path / "narrow")}) <= 6


def test_the_gap_shows_a_trainer_that_differs_from_the_sampler(small_grpo, tmp_path):
    """Only the trainer has dropout, which has an effect once the adapter is not zero."""
    lathe("grpo", out=tmp_path, reward_command=DENSE, lora_dropout=0.5, **small_grpo)
    first, *later = (row["logprob_gap"] for row in metrics_of(tmp_path))
    assert first < 1e-4 < min(later)


def test_drafts_change_no_sample(small_grpo, tmp_path):
    flags = small_grpo | {"reward_command": DENSE, "top_k": 3, "max_new_tokens": 20, "steps": 2}
    lathe("grpo", out=tmp_path / "plain", **flags)
    for index, draft in enumerate(["ngram", small_grpo["model"]]):
        lathe("grpo", out=(out := tmp_path / str(index)), draft=draft, draft_tokens=3, **flags)
        assert samples_of(out) == samples_of(tmp_path / "plain")
        assert all(row["logprob_gap"] < 1e-4 for row in metrics_of(out))


@pytest.fixture(scope="module")
def on_one_rank(small_grpo, tmp_path_factory):
    """AdamW's epsilon is large, as it would magnify the rounding of gradients near zero."""
    flags = small_grpo | {"method": "full", "adam_eps": 0.01, "beta": 0.1, "num_iterations": 2, "steps": 3}
    flags |= {"reward_command": DENSE, "val_split": 0.1, "stop": "e", "max_new_tokens": 12, "batch": 2}
    lathe("grpo", out=(out := tmp_path_factory.mktemp("alone")), **flags)
    return flags, out


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, {"max_tokens": 30, "rollout_batch": 3}),
        pytest.param(2, {"zero": 1}, marks=pytest.mark.needs("mpirun")),
        pytest.param(3, {"zero": 3}, marks=pytest.mark.needs("mpirun")),  # one has no prompt
    ],
    ids=str,
)
def test_ranks_and_the_token_budget_change_only_rounding(on_one_rank, tmp_path, ranks, flags):
    common, alone = on_one_rank
    run(mpirun(ranks) + command_line("grpo", out=tmp_path, **common | flags))
    assert samples_of(tmp_path) == samples_of(alone)
    for ours, expected in zip(history(tmp_path), history(alone), strict=True):
        for name in expected.keys() - {"tokens", "logprob_gap"}:
            assert ours[name] == pytest.approx(expected[name], rel=1e-4, abs=1e-6), name


def test_rows_of_any_shape_give_a_prompt_and_an_answer(small_grpo, tmp_path):
    asked = [{"role": "user", "content": "Two?"}]
    rows = [
        {"question": "One?", "answer": 1},
        {"messages": [*asked, {"role": "assistant", "content": "2"}]},
        {"prompt": asked, "solution": "3", "price": 1.10},
        {"prompt": "x" * 99, "answer": "too long"},
    ]
    flags = small_grpo | {"data": write_rows(tmp_path / "rows.jsonl", rows), "steps": 1, "max_length": 50}
    done = lathe(
        "grpo", out=tmp_path, reward_command=reward_command("row['answer']"), no_shuffle=True, **flags
    )
    assert "rows.jsonl:4: this prompt has 99 tokens" in done.stderr
    firsts = samples_of(tmp_path)[::4]
    assert [(s["prompt"], s["reward"]) for s in firsts] == [("One?", 1), (asked, 2), (asked, 3)]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"reward": None}, "name a reward"),
        ({"n": 1}, "Give 2 or more"),
        ({"temperature": 0}, "all the samples of a prompt the same"),
        ({"reward": "exactly"}, "choose exact, number"),
        ({"reward": "regex:("}, "cannot use the regular expression (:"),
        ({"reward": "length:7"}, "--reward length:N"),
        ({"completion_key": "nothing"}, 'rows.jsonl:1: "nothing" is missing'),
        ({"text_key": "prompt"}, "--text-key"),
    ],
    ids=str,
)
def test_bad_options_are_refused_before_anything_is_written(small_grpo, tmp_path, flags, words):
    assert words in refusal("grpo", out=tmp_path / "out", **small_grpo | {"reward": "length"} | flags)
    assert not (tmp_path / "out").exists()


def test_a_dry_run_shows_a_prompt_and_plans_the_cache(small_grpo):
    report = lathe("grpo", dry_run=True, reward="number", **small_grpo).stdout
    assert "Turn 0\n\nIts reference answer:\n\n0" in report and re.search("kv.cache", report, re.IGNORECASE)
