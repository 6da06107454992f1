"""A pytest plugin that lets a test skip only for a missing prerequisite. Any other skip is a failure.

A test declares one with `@pytest.mark.needs(NAME)`, and a helper or a fixture with `require(NAME)`.
Where the variable CI is set, the programs that scripts/install-packages provides must be there.
"""

import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from program import DEVICE


def find_program(name):
    """In the folder LLAMA_CPP, and then on the PATH."""
    return shutil.which(name, path=os.environ.get("LLAMA_CPP")) or shutil.which(name)


def llama_cpp_source():
    """A checkout at or above the folder LLAMA_CPP, or one named src beside it."""
    start = Path(os.environ.get("LLAMA_CPP", "/")).absolute()
    folders = [start, *start.parents, start.parent / "src"]
    return next((folder for folder in folders if (folder / "convert_hf_to_gguf.py").exists()), None)


def succeeds(*line):
    return bool(shutil.which(line[0])) and subprocess.run(line, capture_output=True).returncode == 0


@functools.cache
def can_mount():
    return succeeds("unshare", "--mount", "mount", "-t", "tmpfs", "tmpfs", tempfile.gettempdir())


@functools.cache
def can_make_networks():
    return can_mount() and succeeds("unshare", "--net", "ip", "link", "add", "type", "veth")


# By name: what is needed, and whether it is there.
PREREQUISITES = {
    "shared": ("the folder of reference data, in SHARED", lambda: os.environ.get("SHARED")),
    "cpu": ("LATHE_DEVICE=cpu", lambda: DEVICE == "cpu"),
    "mount": ("permission to mount", can_mount),
    "netns": ("permission to make network namespaces", can_make_networks),
    "llama.cpp": ("llama.cpp, in LLAMA_CPP or on the PATH", lambda: find_program("llama-perplexity")),
    "chromium": ("chromium, on the PATH", lambda: shutil.which("chromium")),
    "llama.cpp source": ("llama.cpp's source, around the folder LLAMA_CPP", llama_cpp_source),
    "ollama": ("Ollama, in LLAMA_CPP or on the PATH", lambda: find_program("ollama")),
}
INSTALLED_IN_CI = ["mpirun", "ip", "zsh", "fish"]
PREREQUISITES |= {name: (name, functools.partial(shutil.which, name)) for name in INSTALLED_IN_CI}

ADVICE = "A test may skip only for a prerequisite that tests/support/prerequisites.py lists."


class MissingPrerequisite(pytest.skip.Exception):
    pass


def require(*names):
    for name in names:
        needed, is_there = PREREQUISITES[name]
        if is_there():
            continue
        if name in INSTALLED_IN_CI and os.environ.get("CI"):
            pytest.fail(f"{name} is missing, though CI installs it: scripts/install-packages build test")
        raise MissingPrerequisite(f"needs {needed}")


def pytest_configure(config):
    config.addinivalue_line("markers", f"needs(*names): skips without one of {', '.join(PREREQUISITES)}")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    for marker in item.iter_markers("needs"):
        require(*marker.args)


def fail_if_skipped(report):
    if report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"{report.longrepr[2]}\n{ADVICE}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(call):
    report = yield
    is_declared = call.excinfo and call.excinfo.errisinstance(MissingPrerequisite)
    return report if is_declared else fail_if_skipped(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_if_skipped((yield))
