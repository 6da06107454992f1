"""Limits on input, text that must stay text, and results that must not be replaced."""

import contextlib
import fcntl
import json
import os
import pty
import resource
import shutil
import socket
import subprocess
import time
import tty
from pathlib import Path

import pytest
from program import command_line, lathe, peak_bytes, refusal, write_rows
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from sampling_models import save_random, save_tokenizer
from serving import Server

# Sets the window's title, clears the screen in both spellings, and writes over the line.
HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b2J\r\x7f"
SHAPE = {"layers": 1, "hidden": 32, "heads": 2, "seq": 8, "batch": 2, "steps": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_random(tmp_path_factory.mktemp("model"))


@pytest.fixture
def rows(tmp_path):
    return write_rows(tmp_path / "rows.jsonl", [{"prompt": HOSTILE, "completion": HOSTILE, "text": HOSTILE}])


def refusal_in_little_memory(*words, **flags):
    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))

    line = command_line(*words, **flags)
    done = subprocess.run(line, capture_output=True, text=True, preexec_fn=limit_memory, timeout=60)
    assert done.returncode == 2, done.stderr
    return done.stderr


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors.index.json"])
def test_a_huge_settings_file_is_refused_unread(model, tmp_path, name):
    shutil.copytree(model, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    with open(tmp_path / name, "w") as file:
        file.truncate(8 << 30)
    assert f"{name}: is larger than 256" in refusal_in_little_memory("generate", model=tmp_path, prompt="a")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("prompt: " + "[" * 99999, "not valid YAML"),
        ("prompt: " + "a" * (1 << 20), "larger than 1.0 MiB"),
        (f"stop: [&a {'a' * 400000}{', *a' * 9000}]", "too much text"),
    ],
    ids=["deep", "large", "aliases"],
)
def test_a_config_file_is_bounded(tmp_path, text, cause):
    (tmp_path / "flags.yaml").write_text(text)
    assert cause in refusal_in_little_memory("generate", config=tmp_path / "flags.yaml")


def test_a_file_without_end_is_refused():
    assert "larger than" in refusal_in_little_memory("generate", config="/dev/zero")


def test_the_server_hangs_up_on_lines_and_headers_without_end(model):
    head = b"POST /v1/completions HTTP/1.1\r\n"
    with Server(model=model) as server:
        for start, piece in [
            (b"GET /", b"a"),
            (head + b"X: ", b"a"),
            (head, b"X: a\r\n"),
            (head + b"Transfer-Encoding: chunked\r\n\r\n", b"0"),
        ]:
            client = socket.create_connection(("127.0.0.1", server.port), timeout=20)
            with client, pytest.raises(ConnectionError):
                client.sendall(start + piece * ((32 << 20) // len(piece)))
        body = json.dumps({"model": server.model, "prompt": "a", "max_tokens": 1}).ljust(20000).encode()
        assert server.call("/v1/completions", (bytes([byte]) for byte in body))[0] == 200


def on_terminal(*words, **flags):
    """All that a command shows, with both of its outputs on a terminal."""
    screen, device = pty.openpty()
    tty.setraw(device)
    shown = b""
    with subprocess.Popen(
        command_line(*words, **flags), stdin=subprocess.DEVNULL, stdout=device, stderr=device
    ):
        os.close(device)
        with contextlib.suppress(OSError):  # how a terminal ends
            while piece := os.read(screen, 1 << 16):
                shown += piece
    os.close(screen)
    return shown.decode().replace("\r\x1b[K", "\n")  # our own, to erase a progress bar


def controls_in(text):
    return {c for c in text if (c < " " or "\x7f" <= c < "\xa0") and c not in "\n\t"}


def test_no_text_drives_the_terminal(model, rows, tmp_path):
    named = shutil.copytree(model, tmp_path / HOSTILE)
    save_tokenizer(named, "{{ raise_exception(messages[0].content) }}")
    lathe("corpus", "build", rows, tokenizer="bytes", out=tmp_path / "corpus")
    for shown in [
        on_terminal("finetune", model=model, data=rows, dry_run=True),
        on_terminal("finetune", model=named, data=rows, out=named / "out", steps=1),
        on_terminal("finetune", model=model, data=named / "absent.jsonl", dry_run=True),
        on_terminal("generate", model=named, prompt=HOSTILE),
        on_terminal("explain", model=named),
        on_terminal("corpus", "show", tmp_path / "corpus", tokenizer="bytes"),
    ]:
        assert "title" in shown and not controls_in(shown), shown
    as_json = on_terminal("corpus", "show", tmp_path / "corpus", tokenizer="bytes", json=True)
    assert json.loads(as_json)["text"].startswith(HOSTILE) and not controls_in(as_json)


def test_samples_are_cleaned_for_a_terminal_and_whole_in_a_pipe(model):
    flags = {"model": model, "prompt": "a", "temperature": 5, "max_new_tokens": 6000, "ignore_eos": True}
    piped = subprocess.run(command_line("generate", **flags), capture_output=True).stdout.decode()
    assert "\x1b" in piped
    shown = on_terminal("generate", **flags)
    assert len(shown) > 3000 and not controls_in(shown)


def test_a_programs_names_stay_text_in_a_trace(model, tmp_path):
    program, scope = tmp_path / "model.lathe", f'"}}\\{HOSTILE}'
    lathe("export", model=model, format="program", out=program)
    with safe_open(program, "np") as file:
        graph = json.loads(file.metadata()["lathe_program"])
    for instruction in graph["instructions"]:
        if instruction["op"] == "activation":
            instruction["scope"] = scope
    save_file(load_file(program), tmp_path / "named.lathe", {"lathe_program": json.dumps(graph)})
    lathe("generate", model=tmp_path / "named.lathe", prompt="a", max_new_tokens=1, trace=tmp_path / "trace")
    events = json.loads((tmp_path / "trace").read_text())["traceEvents"]
    assert scope in [event["args"].get("scope") for event in events]


def test_the_api_key_shows_in_no_output(model, tmp_path, capfd):
    with Server(model=model, api_key="sk-secret") as server:
        for key, status in [("sk-secret", 200), ("sk-secret2", 401)]:
            for path in ("/v1/models", "/metrics"):
                answer = server.call(path, headers={"Authorization": f"Bearer {key}"})
                assert answer[0] == status and "sk-secret" not in answer[1]
    log = capfd.readouterr().err
    assert "KV cache" in log and "sk-secret" not in log
    (tmp_path / "flags.yaml").write_text("api-kye: sk-secret")
    for words in (["--api-kye=sk-secret"], ["--api-kye", "sk-secret"], ["--config", tmp_path / "flags.yaml"]):
        assert "sk-secret" not in refusal("serve", *words, model=model, port=0)


def contents_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "name", ["lora", "full", "pretrain", "build", "merge", "export hf", "export program"]
)
def test_no_command_replaces_a_result_unasked(model, rows, tmp_path, name):
    lathe("corpus", "build", rows, tokenizer="bytes", out=tmp_path / "corpus")
    words, flags = {
        "lora": (["finetune"], {"model": model, "data": rows, "steps": 1}),
        "full": (["finetune"], {"model": model, "data": rows, "steps": 1, "method": "full"}),
        "pretrain": (["pretrain"], {"data": rows, **SHAPE}),
        "build": (["corpus", "build", rows], {"tokenizer": "bytes"}),
        "merge": (["corpus", "merge", tmp_path / "corpus"], {}),
    }.get(name, (["export"], {"model": model, "format": name.split()[-1]}))
    lathe(*words, out=tmp_path / "out", **flags)
    before = contents_of(tmp_path)
    assert "--overwrite" in refusal(*words, out=tmp_path / "out", seed=1, **flags)
    assert contents_of(tmp_path) == before
    lathe(*words, out=tmp_path / "out", seed=1, overwrite=True, **flags)


def test_a_run_that_waited_for_another_leaves_its_result(model, rows, tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    lock = os.open(out, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    line = command_line("finetune", model=model, data=rows, out=out, steps=1)
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as second:
        while second.poll() is None and out not in open_files(second.pid):
            time.sleep(0.01)
        (out / "adapter_model.safetensors").write_text("the first run's")
        os.close(lock)
        assert "--overwrite" in second.stderr.read()
    assert (out / "adapter_model.safetensors").read_text() == "the first run's"


def test_of_two_runs_that_start_together_one_keeps_the_folder(model, rows, tmp_path):
    flags = {"model": model, "data": rows, "steps": 1, "threads": 1}
    runs = [subprocess.Popen(command_line("finetune", out=tmp_path / "out", seed=n, **flags)) for n in (0, 1)]
    statuses = [run.wait() for run in runs]
    assert sorted(statuses) == [0, 2]
    lathe("finetune", out=tmp_path / "alone", seed=statuses.index(0), **flags)
    weights = [(tmp_path / out / "adapter_model.safetensors").read_bytes() for out in ("out", "alone")]
    assert weights[0] == weights[1]


def open_files(process):
    with contextlib.suppress(FileNotFoundError):
        return [link.readlink() for link in Path(f"/proc/{process}/fd").iterdir()]
    return []


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_new_lengths_take_no_new_memory(model, tmp_path, dtype):
    def tuning(lengths):
        data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "completion": "c" * n} for n in lengths])
        flags = {"batch": 1, "epochs": 1, "method": "full", "overwrite": True, "out": tmp_path / "out"}
        return peak_bytes("finetune", model=model, data=data, dtype=dtype, **flags)

    def sampling(given, new):
        flags = {"prompt": "c" * given, "max_new_tokens": new, "ignore_eos": True}
        return peak_bytes("generate", model=model, dtype=dtype, **flags)

    assert tuning(range(1, 201)) < tuning([200] * 200) + (4 << 20)
    assert sampling(1, 2000) < sampling(2000, 1) + (4 << 20)
