"""Talks to tests/text/probe, and finds the folders that the text tests share."""

import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest
from huggingface_hub import snapshot_download
from program import PROGRAM

GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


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
def start_probe() -> Iterator[Probe]:
    program = PROGRAM.parent / "tests/text_probe"
    with subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield Probe(process)


def shared_data(name: str) -> Path:
    if "SHARED" not in os.environ:
        pytest.skip(f"SHARED is not set, so data/{name} is not available")
    return Path(os.environ["SHARED"]) / "data" / name


def hub_tokenizer(name: str) -> Path:
    patterns = ["tokenizer*", "special_tokens_map.json", "config.json"]
    return Path(snapshot_download(name, allow_patterns=patterns))
