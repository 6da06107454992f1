"""The rewards of `lathe grpo`, and what happens when one fails."""

import json
import re
import time
from pathlib import Path

import pytest
from launching import mpirun, run
from program import command_line, lathe, metrics_of, refusal, rows_of, write_rows
from rewards import DENSE, reward_command, samples_of


def test_built_in_rewards_and_their_weighted_sum(small_grpo, tmp_path):
    rows = [{"prompt": "a", "answer": "7"}, {"prompt": "b", "answer": "x"}, {"prompt": "c"}]
    (tmp_path / "schema.json").write_text(json.dumps({"type": "array", "maxItems": 1}))
    names = ["exact", "number", "length", "length:4", "regex:^7$", f"schema:{tmp_path / 'schema.json'}"]
    weights = [1, 2, 0.5, 3, -1, 8]
    words = [word for name in names for word in ("--reward", name)]
    flags = small_grpo | {"data": write_rows(tmp_path / "rows.jsonl", rows), "steps": 1, "n": 60}
    flags |= {"max_new_tokens": 8, "no_shuffle": True, "regex": r"7|x|x\n7|7\.0|\[\]|\[1,2\]"}
    done = lathe("grpo", *words, "--reward-weights", *weights, out=tmp_path, **flags)
    assert "rows.jsonl:2: --reward number needs an answer with a number" in done.stderr
    samples = samples_of(tmp_path)
    assert len({sample["completion"] for sample in samples}) == 6
    for sample in samples:
        text, tokens, answer = sample["completion"], len(sample["ids"]), rows[sample["index"]].get("answer")
        expected = {
            "exact": answer and float(text == answer),
            "number": float("7" in text) if answer == "7" else None,
            "length": -tokens / 8,
            "length_2": min(0, (4 - tokens) / 4),
            "regex": float(text == "7"),
            "schema": float(text == "[]"),
        }
        assert sample["rewards"] == expected
        assert sample["reward"] == sum(w * (r or 0) for w, r in zip(weights, expected.values(), strict=True))
    assert metrics_of(tmp_path)[0]["logprob_gap"] < 1e-4  # the constraint changes no log-probability


@pytest.mark.parametrize("answer", ["1.2e3", '"1,200"', "1200.0", '"1.200,0"', "1\u00a0200"])
def test_a_reference_number_is_read_whole_or_refused(small_grpo, tmp_path, answer):
    (data := tmp_path / "rows.csv").write_text(f"question,answer\nHow many?,{answer}\n")
    flags = small_grpo | {
        "data": data,
        "out": tmp_path,
        "reward": "number",
        "steps": 1,
        "choices": "1200,3,0",
    }
    if answer in ('"1.200,0"', "1\u00a0200"):
        assert re.search("rows.csv:2: .* is not one clear number", refusal("grpo", **flags))
    else:
        lathe("grpo", **flags)
        assert {(s["completion"], s["reward"]) for s in samples_of(tmp_path)} == {
            ("1200", 1),
            ("3", 0),
            ("0", 0),
        }


def test_a_reward_that_needs_answers_is_refused_without_any(small_grpo, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "gold": "1"}])
    flags = small_grpo | {"data": data, "out": tmp_path, "reward": "exact"}
    assert "--completion-key" in refusal("grpo", **flags)
    assert "1 rewards" in refusal("grpo", "--reward-weights", 1, 2, completion_key="gold", **flags)


def test_a_command_reads_each_sample_with_its_row(small_grpo, tmp_path):
    """The row is larger than a pipe holds."""
    row = {"prompt": "a\nb", "tests": [1, {"é": None}], "padding": "x" * 100_000}
    flags = small_grpo | {"data": write_rows(tmp_path / "rows.jsonl", [row]), "batch": 1, "steps": 1}
    lathe(
        "grpo",
        out=tmp_path,
        reward_command=f"cat > {tmp_path}/in; printf ' 1\\n-2e-1\\r\\nnull\\n4'",
        **flags,
    )
    samples = samples_of(tmp_path)
    assert [sample["reward"] for sample in samples] == [1, -0.2, None, 4]
    assert rows_of((tmp_path / "in").read_text()) == [
        row | {"completion": s["completion"], "completion_ids": s["ids"], "finish_reason": s["finish_reason"]}
        for s in samples
    ]


FAULTS = {
    "exit 3": "it exited with status 3",
    "kill -SEGV $$": r"it was ended by signal 11",
    "no-such-program": "it exited with status 127",
    "sleep 100": "it gave no answer within 1 s",
    "yes 1": "it printed more than",
    "echo 1": r"it gave 1 rewards for \d+ samples",
    "sed 's/.*/NaN/'": r"it gave NaN for the answer .* to \S*rows.jsonl:\d+",
    "sed 's/.*/-inf/'": "it gave -inf",
    "echo 1; echo 'score: 1'": 'it printed "score: 1" for sample 2',
}


def failing_at_answer_7(fault, folder):
    """Without shuffling, that is in step 3. On two ranks, it is on the second."""
    found = f"""grep -q '"answer":"7"' {folder}/$$"""
    return f"cat > {folder}/$$; exec < {folder}/$$; if {found}; then {fault}; else {DENSE}; fi"


@pytest.fixture(scope="module")
def undisturbed(small_grpo, tmp_path_factory):
    lathe(
        "grpo",
        out=(out := tmp_path_factory.mktemp("whole")),
        reward_command=DENSE,
        no_shuffle=True,
        **small_grpo,
    )
    return out


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_reward_stops_the_run_with_a_checkpoint(small_grpo, undisturbed, tmp_path, fault):
    flags = small_grpo | {"out": tmp_path / "out", "no_shuffle": True}
    command, timeout = failing_at_answer_7(fault, tmp_path), 1 if "sleep" in fault else 60
    done = lathe("grpo", status=1, reward_command=command, reward_timeout=timeout, **flags)
    assert re.search(f'the reward "command" failed in step 3: {FAULTS[fault]}', done.stderr), done.stderr
    assert "resuming after step 2" in lathe("grpo", reward_command=DENSE, **flags).stderr
    for name in ("adapter_model.safetensors", "samples.jsonl"):
        assert (tmp_path / "out" / name).read_bytes() == (undisturbed / name).read_bytes()


def test_a_command_that_hangs_is_killed_with_its_children(small_grpo, tmp_path):
    command = f"sleep 100 & echo $! > {tmp_path}/child; wait"
    lathe("grpo", status=1, out=tmp_path, reward_command=command, reward_timeout=0.3, **small_grpo)
    status, deadline = Path(f"/proc/{(tmp_path / 'child').read_text().strip()}/status"), time.monotonic() + 10
    while status.exists() and "zombie" not in status.read_text():
        assert time.monotonic() < deadline


@pytest.mark.needs("mpirun")
@pytest.mark.parametrize("fault", ["exit 3", "sleep 100"])
def test_a_failure_on_one_rank_stops_all_with_a_checkpoint(small_grpo, undisturbed, tmp_path, fault):
    flags = small_grpo | {"out": tmp_path / "out", "no_shuffle": True}
    line = command_line(
        "grpo", reward_command=failing_at_answer_7(fault, tmp_path), reward_timeout=1, **flags
    )
    assert f"failed in step 3: {FAULTS[fault]}" in run(mpirun(2) + line, status=1).stderr
    not_a_rank = reward_command("sum(ids) % 17 / 17 + int(os.environ.get('OMPI_COMM_WORLD_SIZE', 0))")
    assert (
        "resuming after step 2"
        in run(mpirun(2) + command_line("grpo", reward_command=not_a_rank, **flags)).stderr
    )
    assert samples_of(tmp_path / "out") == samples_of(undisturbed)
