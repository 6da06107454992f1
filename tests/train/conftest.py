"""A tiny model and its data, and a way to run commands with injected faults."""

import os
import subprocess

import pytest
from program import ROOT, command_line, lathe, write_rows


@pytest.fixture(scope="session")
def handle_text(tmp_path_factory):
    file = tmp_path_factory.mktemp("handle") / "text.txt"
    file.write_text("".join(f"Turn {i} of the handle.\n" for i in range(200)))
    return file


@pytest.fixture(scope="session")
def small_run(handle_text):
    """The flags of a pretraining run that takes milliseconds."""
    return {"data": handle_text, "layers": 1, "hidden": 16, "heads": 2, "seq": 31, "batch": 4, "threads": 1}


@pytest.fixture(scope="session")
def small_tuning(small_run, tmp_path_factory):
    """The same for fine-tuning."""
    folder = tmp_path_factory.mktemp("small")
    lathe("pretrain", out=folder / "base", steps=2, **small_run)
    rows = [{"prompt": "a" * i, "completion": "b" * (9 - i)} for i in range(1, 8)]
    return {
        "model": folder / "base",
        "data": write_rows(folder / "rows.jsonl", rows),
        "batch": 3,
        "threads": 1,
    }


@pytest.fixture(scope="session")
def with_faults(tmp_path_factory):
    """with_faults(settings, command, **flags) runs it under support/inject_faults.c."""
    library = tmp_path_factory.mktemp("faults") / "inject_faults.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", library, ROOT / "tests/support/inject_faults.c", "-ldl"], check=True
    )

    def run(settings, command, **flags):
        settings = {"LD_PRELOAD": library, "ASAN_OPTIONS": "verify_asan_link_order=0"} | settings
        environment = os.environ | {name: str(value) for name, value in settings.items()}
        return subprocess.run(
            command_line(command, **flags), env=environment, capture_output=True, text=True, timeout=120
        )

    return run
