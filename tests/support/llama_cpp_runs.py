"""Runs llama.cpp's programs, which are looked for in the folder LLAMA_CPP and then on the PATH."""

import json
import struct
import subprocess

import numpy as np
from prerequisites import find_program, llama_cpp_source, require
from program import lathe
from scoring import lathe_log_probs

EXACT = ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]


def source():
    require("llama.cpp source")
    return llama_cpp_source()


def program(name):
    require("ollama" if name == "ollama" else "llama.cpp")
    return find_program(name)


def run(*words, **options):
    done = subprocess.run([str(word) for word in words], capture_output=True, errors="replace", **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


def assert_tokenizes_alike(model, file, text, folder):
    (folder / "text").write_bytes(text.encode())
    theirs = run(program("llama-tokenize"), "-m", file, "-f", folder / "text", "--ids", "--no-escape").stdout
    assert json.loads(theirs) == json.loads(lathe("tokenize", model=model, input=folder / "text").stdout)


def their_scores(file, text, window, count, folder, *flags):
    """The windows llama-perplexity read, the log-probabilities of their second halves, and its log."""
    line = ["-m", file, "-f", text, "-c", window, "-b", window, "--chunks", count, *flags]
    done = run(program("llama-perplexity"), *line, "--save-all-logits", folder / "logits")
    with (folder / "logits").open("rb") as logits:
        _, _, vocabulary, _ = struct.unpack("=8s3i", logits.read(20))
        windows = np.fromfile(logits, "i4", count * window).reshape(count, window)
        row = np.dtype([("scale", "f4"), ("least", "f4"), ("codes", "u2", vocabulary + vocabulary % 2)])
        rows = np.fromfile(logits, row)
    codes = rows["codes"][np.arange(len(rows)), windows[:, window // 2 + 1 :].ravel()]
    return windows.tolist(), rows["least"] + rows["scale"] * codes, done.stdout + done.stderr


def our_scores(windows, **flags):
    return lathe_log_probs(windows, **flags).reshape(len(windows), -1)[:, len(windows[0]) // 2 :].flatten()
