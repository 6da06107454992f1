"""The command line as a user meets it. Nothing here needs PyTorch or a download."""

import functools
import json
import math
import shutil
import signal
import subprocess
import time

import pytest
from program import DEVICE, PROGRAM, command_line, lathe, metrics_of, refusal, rows_of, write_rows

COMMANDS = ["finetune", "pretrain", "generate", "chat", "serve", "score", "tokenize", "corpus"]
COMMANDS += ["export", "explain", "bench", "info"]
SHAPE = {"layers": 1, "hidden": 64, "heads": 2, "seq": 31, "batch": 4}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    file = tmp_path_factory.mktemp("text") / "text.txt"
    file.write_text("Round and round the handle goes.\n" * 60)
    return file


@pytest.fixture(scope="module")
def model(text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    lathe("pretrain", data=text, out=folder, steps=150, lr=1e-2, **SHAPE)
    return folder


@pytest.fixture
def tuning(model, tmp_path):
    """The flags of a short fine-tune."""
    rows = [{"prompt": "Left?", "completion": " Right."}, {"prompt": "Up?", "completion": " Down."}]
    return {
        "model": model,
        "data": write_rows(tmp_path / "rows.jsonl", rows),
        "out": tmp_path / "out",
        "batch": 2,
    }


def bare(*words):
    return subprocess.run([PROGRAM, *words], capture_output=True, text=True)


def test_help_lists_every_command():
    done = bare("--help")
    assert done.returncode == 0
    assert all(f"  {command} " in done.stdout for command in COMMANDS)


def test_no_command_is_bad_usage():
    done = bare()
    assert (done.returncode, done.stdout) == (2, "")
    assert "Usage" in done.stderr


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help_with_an_example(command):
    assert f"Example:\n  lathe {command} " in bare(command, "--help").stdout


def test_info():
    [info] = rows_of(lathe("info", json=True).stdout)
    assert bare("--version").stdout == f"lathe {info['version']}\n"
    assert {"reference", "cpu", DEVICE} <= set(info["backends"])


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("fintune", "Did you mean finetune?"),
        ("finetune --lora-rnak 4", "Did you mean --lora-rank?"),
        ("finetune --batch-size=4", "Did you mean --batch?"),
        ("finetune --method lroa", "Did you mean lora?"),
        ("finetune --steps many", "--steps many: expected a whole number"),
        ("finetune --batch 0", "--batch 0: expected at least 1"),
        ("finetune --lr nan", "--lr nan"),
        ("finetune --data rows.jsonl", "--model is required"),
        ("generate --top-p 1.5", "--top-p 1.5"),
        ("generate", "--prompt"),
        ("explain --shape llama-8b", "llama-7b"),
    ],
)
def test_bad_usage_gets_advice(words, advice):
    assert advice in refusal(*words.split())


def test_bad_data_is_named_by_file_and_line(tuning):
    with tuning["data"].open("a") as file:
        file.write('{"prompt": "In?"}\n')
    assert "rows.jsonl:3" in refusal("finetune", **tuning)
    assert "absent.jsonl" in refusal("finetune", **tuning | {"data": tuning["out"] / "absent.jsonl"})
    assert not tuning["out"].exists()


def test_rows_cut_before_their_answer_fail_before_the_first_step(tuning):
    assert "--max-length" in refusal("finetune", max_length=3, **tuning)
    assert not tuning["out"].exists()


def test_an_unknown_lora_target_lists_the_known_ones(tuning):
    assert "q_proj" in refusal("finetune", lora_targets="query", **tuning)


def test_divergence_fails_and_saves_nothing(tuning):
    assert (
        "diverged"
        in lathe("finetune", status=1, method="full", lr=1e9, weight_decay=1, steps=20, **tuning).stderr
    )
    assert not list(tuning["out"].glob("*.safetensors"))


def test_flags_win_over_the_config_file(tuning, tmp_path):
    config = tmp_path / "run.yaml"
    config.write_text("steps: 5\nlora-rank: 3\nlora_alpha: 12\nlora-targets: [q_proj, v_proj]\n")
    lathe("finetune", steps=2, config=config, lora_alpha=6, **tuning)
    saved = json.loads((tuning["out"] / "adapter_config.json").read_text())
    assert (saved["r"], saved["lora_alpha"], saved["target_modules"]) == (3, 6, ["q_proj", "v_proj"])
    assert len(metrics_of(tuning["out"])) == 2


def test_a_misspelt_config_key_is_named_by_line(tuning, tmp_path):
    (tmp_path / "run.yaml").write_text("steps: 5\nlora-rnak: 3\n")
    message = refusal("finetune", config=tmp_path / "run.yaml", **tuning)
    assert "run.yaml:2" in message
    assert "Did you mean --lora-rank?" in message


def test_dry_run_marks_trained_tokens_and_writes_nothing(tuning):
    report = lathe("finetune", dry_run=True, **tuning).stdout
    assert "Left?⟦ Right." in report
    assert "2 examples, 23 tokens, 15 trained" in report
    assert "of memory" in report
    assert not tuning["out"].exists()


def test_metrics_have_a_row_for_each_step_and_validation(tuning):
    done = lathe("finetune", steps=4, val_data=tuning["data"], val_every=2, **tuning)
    assert len(done.stdout.splitlines()) == 1
    assert "step 4/4" in done.stderr
    rows = metrics_of(tuning["out"])
    assert [row["step"] for row in rows] == [1, 2, 3, 4]
    for row in rows:
        assert all(0 < row[key] < math.inf for key in ("loss", "grad_norm", "lr", "tokens", "seconds"))
        assert row["weight_refreshes"] >= 0
    validations = metrics_of(tuning["out"], "val_loss")
    assert [row["step"] for row in validations] == [0, 2, 4]
    assert validations[0]["val_loss"] == pytest.approx(rows[0]["loss"], rel=1e-4)


def test_a_result_is_replaced_only_on_request(tuning):
    def files():
        return {file.name: file.read_bytes() for file in tuning["out"].iterdir()}

    lathe("finetune", steps=1, **tuning)
    first = files()
    assert "--overwrite" in refusal("finetune", steps=2, **tuning)
    assert "another --out" in refusal("finetune", method="full", overwrite=True, **tuning)
    assert files() == first
    lathe("finetune", steps=2, overwrite=True, **tuning)
    assert files()["adapter_model.safetensors"] != first["adapter_model.safetensors"]
    assert len(metrics_of(tuning["out"])) == 2


def test_the_seed_decides_the_result(tuning):
    def weights(seed):
        lathe("finetune", steps=3, lora_dropout=0.1, seed=seed, deterministic=True, overwrite=True, **tuning)
        return (tuning["out"] / "adapter_model.safetensors").read_bytes()

    assert weights(1) == weights(1) != weights(2)


def test_a_tuned_model_ends_its_answer(tuning):
    lathe("finetune", method="full", steps=80, lr=3e-3, **tuning)
    [sample] = rows_of(lathe("generate", model=tuning["out"], prompt="Up?", temperature=0, json=True).stdout)
    assert (sample["text"], sample["finish_reason"]) == (" Down.", "stop")
    assert len(sample["ids"]) == len(sample["logprobs"]) == len(" Down.") + 1


def test_the_trace_is_a_chrome_trace(tuning, tmp_path):
    lathe("finetune", steps=1, trace=tmp_path / "trace.json", **tuning)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    assert {"linear", "attention", "adamw"} <= {span["name"] for span in spans}
    assert all(span["dur"] >= 0 for span in spans)
    assert [span["ts"] for span in spans] == sorted(span["ts"] for span in spans)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda stop: stop.name)
def test_a_signal_saves_the_model_and_gives_75(text, tmp_path, stop):
    line = command_line("pretrain", data=text, out=tmp_path, steps=10**7, **SHAPE)
    metrics, deadline = tmp_path / "metrics.jsonl", time.monotonic() + 60
    # Whatever runs the tests may ignore hang-ups, and the program would then do so too.
    heed = functools.partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True, preexec_fn=heed) as process:
        try:
            while not (metrics.exists() and metrics.stat().st_size):
                assert process.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.01)
            process.send_signal(stop)
            output, _ = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 75
    assert f"Stopped after {len(metrics_of(tmp_path))} step" in output
    assert rows_of(lathe("score", model=tmp_path, input=text).stdout)[0]["perplexity"] > 1


def test_generate_prints_the_continuation_up_to_a_stop(model):
    flags = {"model": model, "prompt": "Round and round", "temperature": 0}
    assert lathe("generate", stop="goes", **flags).stdout == " the handle \n"
    assert lathe("generate", max_new_tokens=4, **flags).stdout == " the\n"


def test_generate_gives_a_row_for_each_sample(model, tmp_path):
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": "Ro"}, {"ids": [97]}])
    done = lathe("generate", model=model, input=prompts, n=2, max_new_tokens=3, ignore_eos=True, json=True)
    rows = rows_of(done.stdout)
    assert [(row["index"], row["sample"]) for row in rows] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert [row["prompt_ids"] for row in rows[::2]] == [list(b"Ro"), [97]]
    assert all(
        len(row["ids"]) == len(row["logprobs"]) == 3 and row["finish_reason"] == "length" for row in rows
    )


def test_chat_remembers_until_it_is_reset(tuning):
    def chat(*turns):
        roles = ["user", "assistant"] * len(turns)
        return {
            "messages": [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]
        }

    write_rows(tuning["data"], [chat("Hi", "Hello", "Hi", "You again")] * 2)
    lathe("finetune", method="full", steps=300, lr=3e-3, **tuning)
    done = lathe("chat", model=tuning["out"], temperature=0, stdin="Hi\nHi\n/reset\nHi\n/exit\nHi\n")
    assert done.stdout.splitlines() == ["Hello", "You again", "Hello"]


def test_tokenize_takes_a_file_byte_for_byte(tmp_path):
    (tmp_path / "text").write_bytes("é\r\n".encode())
    assert json.loads(lathe("tokenize", tokenizer="bytes", input=tmp_path / "text").stdout) == [
        195,
        169,
        13,
        10,
    ]


@pytest.mark.parametrize("purpose", ["train", "score", "decode"])
def test_explain(purpose):
    [plan] = rows_of(lathe("explain", "--for", purpose, shape="llama-7b", json=True).stdout)
    assert plan["parameters"] == 6_738_415_616
    assert plan["instructions"] == len(plan["program"]) > 32
    assert plan["compile_ms"] > 0
    assert sum(plan["memory"].values()) > 2 * plan["parameters"]


@pytest.mark.parametrize("workload", ["finetune", "pretrain", "generate", "prefill"])
def test_bench_prints_one_line_of_figures(workload):
    [figures] = rows_of(lathe("bench", workload, shape="llama-tiny", batch=2, seq=32, steps=2).stdout)
    assert figures["device"] == DEVICE
    for key in ("tokens_per_s", "first_step_s", "peak_gib", "first_step_ratio", "p95_ratio"):
        assert figures[key] > 0, key


def test_a_run_outlives_the_reader_of_its_log(text, tmp_path):
    line = command_line("pretrain", data=text, out=tmp_path, steps=2000, **SHAPE)
    with subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        while not process.stderr.readline().startswith(b"train:"):
            assert process.poll() is None
        process.stderr.close()
    assert process.returncode == 0
    assert (tmp_path / "model.safetensors").exists()


def test_a_malformed_chat_row_is_refused_by_every_command(model, tuning, tmp_path):
    chat = [{"role": "user", "content": None}, {"role": "assistant", "content": "a"}]
    rows = write_rows(tmp_path / "chat.jsonl", [{"messages": chat}])
    assert "chat.jsonl:1" in refusal("finetune", **tuning | {"data": rows})
    assert "chat.jsonl:1" in refusal("generate", model=model, input=rows)
    assert "chat.jsonl:1" in refusal("score", model=model, input=rows)


def test_files_in_out_are_replaced_only_when_asked_and_then_wholly(text, tmp_path):
    template = tmp_path / "chat_template.jinja"
    template.write_text("left by another model")
    assert "chat_template.jinja" in refusal("pretrain", data=text, out=tmp_path, steps=1, **SHAPE)
    assert template.read_text() == "left by another model"
    lathe("pretrain", data=text, out=tmp_path, steps=1, overwrite=True, **SHAPE)
    assert not template.exists()


def test_score_reads_a_row_with_an_answer_as_training_does(model, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "b", "completion": "cd"}, {"prompt": "bc"}])
    scored = rows_of(lathe("score", model=model, input=rows).stdout)
    assert [row["ids"] for row in scored] == [[98, 99, 100, 256], [98, 99]]


def test_a_typed_length_and_method_replace_the_config_files(tuning, tmp_path):
    config = tmp_path / "run.yaml"
    config.write_text("steps: 7\nlora-rank: 4\nrecompute: false\n")
    lathe("finetune", config=config, epochs=2, method="full", **tuning)
    assert len(metrics_of(tuning["out"])) == 2
    config.write_text("steps: 7\nsteps: 8\n")
    assert "run.yaml:2" in refusal("finetune", config=config, **tuning)


def test_sampling_defaults_that_are_not_applied_are_named(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy")
    (copy / "generation_config.json").write_text('{"no_repeat_ngram_size": 3, "num_beams": 1}')
    warnings = lathe("generate", model=copy, prompt="R", max_new_tokens=1).stderr
    assert "no_repeat_ngram_size" in warnings
    assert "num_beams" not in warnings
