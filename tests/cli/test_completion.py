"""Shell completion offers what the help lists."""

import os
import pty
import re
import select
import subprocess
import time

import pytest
from program import PROGRAM

FILES = "files"


def output(*words):
    return subprocess.run([PROGRAM, *words], capture_output=True, text=True, check=True).stdout


def offers(line):
    words = [PROGRAM, "completion", "--offer", *line.split(" ")]
    done = subprocess.run(words, capture_output=True, text=True)
    return FILES if done.returncode else [row.split("\t")[0] for row in done.stdout.splitlines()]


def listed(help_text, section):
    return re.findall(r"^  (\w+)", help_text.partition(f"{section}:\n")[2].partition("\n\n")[0], re.MULTILINE)


def test_every_command_action_and_flag_of_the_help_is_offered():
    commands = listed(output("--help"), "Commands")
    assert offers("") == offers("help ") == commands
    assert "finetune" in commands
    for command in commands:
        actions = listed(output(command, "--help"), "Actions")
        if actions:
            assert offers(f"{command} ") == actions
        for line in [f"{command} {action}" for action in actions] or [command]:
            text = output(*line.split(), "--help")
            names = ",".join(re.findall(r"^  (-\S+)", text, re.MULTILINE)).split(",")
            assert sorted(offers(f"{line} -")) == sorted(names)
            assert f"Example:\n  lathe {line} " in text


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("fi", ["finetune"]),
        ("--v", ["--version"]),
        ("nonsense --", []),
        ("finetune --lora-r", ["--lora-rank"]),
        ("finetune --dtype f", ["f32", "fp16", "fp8"]),
        ("finetune --dtype=b", ["--dtype=bf16"]),
        ("finetune --dtype = b", ["bf16"]),
        ("finetune --steps ", []),
        ("finetune --data ", FILES),
        ("finetune --data =", FILES),
        ("pretrain --data a.txt b", FILES),
        ("pretrain --num-lay", []),
        ("bench --batch 4 pre", ["pretrain", "prefill"]),
        ("corpus info ", FILES),
        ("completion ", ["bash", "zsh", "fish"]),
        ("completion zsh ", ["--config", "--help", "-h"]),
    ],
)
def test_offers(line, expected):
    assert offers(line) == expected


SHELLS = {
    "bash": (["--norc"], "source <(lathe completion bash)"),
    "zsh": (["-f"], "autoload compinit; compinit -Du; source <(lathe completion zsh)"),
    "fish": (["--private", "--no-config"], "lathe completion fish | source"),
}


@pytest.mark.parametrize(
    "shell", ["bash", *(pytest.param(name, marks=pytest.mark.needs(name)) for name in ("zsh", "fish"))]
)
def test_the_tab_key_in_a_real_shell(shell, tmp_path):
    flags, setup = SHELLS[shell]
    (tmp_path / "rows.jsonl").touch()
    # Control-A goes to the start of the line, so the completed words are printed and not run.
    keys = f"{setup}\nlathe finet\t--lora-ra\t4 --dtype b\t--device=ref\t--data ro\t\x01echo >typed \nexit\n"
    environment = {"PATH": f"{PROGRAM.parent}:{os.environ['PATH']}", "HOME": tmp_path, "TERM": "xterm"}
    ours, theirs = pty.openpty()
    terminal = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    line = ["setsid", "--ctty", shell, *flags, "-i"]
    process = subprocess.Popen(line, cwd=tmp_path, env=environment, **terminal)
    try:
        os.read(ours, 4096)
        os.write(ours, keys.encode())
        deadline = time.monotonic() + 60
        while process.poll() is None and time.monotonic() < deadline:
            if select.select([ours], [], [], 0.05)[0]:
                os.read(ours, 4096)
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)
    completed = "lathe finetune --lora-rank 4 --dtype bf16 --device=reference --data rows.jsonl\n"
    assert (tmp_path / "typed").read_text() == completed
