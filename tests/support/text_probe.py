"""Talks to tests/text/probe, which runs the tokenizers and chat templates, or to a program like it."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from program import PROGRAM


class RefusedError(Exception):
    """Lathe threw an InputError."""


class Probe:
    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        self.process = process

    def ask(self, **request: Any) -> dict[str, Any]:
        assert self.process.stdin and self.process.stdout
        self.process.stdin.write(json.dumps(request, default=str, ensure_ascii=False).encode() + b"\n")
        self.process.stdin.flush()
        answer: dict[str, Any] = json.loads(self.process.stdout.readline())
        if "error" in answer:
            raise RefusedError(answer["error"])
        return answer


@contextmanager
def start_probe(name: str = "text_probe") -> Iterator[Probe]:
    program = PROGRAM.parent / "tests" / name
    with subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield Probe(process)
