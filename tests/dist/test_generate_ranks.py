"""lathe generate under mpirun, against one process."""

import json
import re
import subprocess

import pytest
from launching import mpirun
from program import command_line, lathe, rows_of
from sampling_models import save_random

# Four ranks cannot share a GPU.
pytestmark = pytest.mark.needs("mpirun", "cpu")


@pytest.fixture
def model(tmp_path, monkeypatch):
    # Lathe's own matmuls, unlike oneDNN's, give the same result in any batch.
    monkeypatch.setenv("LATHE_PRODUCTS", "own")
    return save_random(tmp_path)


def on_four_ranks(stdin="", status=0, **flags):
    line = mpirun(4) + command_line("generate", **flags)
    done = subprocess.run(line, input=stdin, capture_output=True, encoding="utf-8", timeout=120)
    assert done.returncode == status, done.stderr
    return done


def test_four_ranks_print_what_one_prints_from_a_quarter_of_the_cache_each(model):
    lines = "".join(json.dumps({"prompt": f"question {i} " * (1 + i % 5)}) + "\n" for i in range(40))
    flags = {
        "model": model,
        "input": "/dev/stdin",
        "stdin": lines,
        "n": 3,
        "max_new_tokens": 40,
        "json": True,
    }
    one, four = lathe("generate", **flags), on_four_ranks(**flags)
    assert len(rows_of(one.stdout)) == 120
    assert four.stdout == one.stdout
    [whole], shares = (re.findall(r"KV cache of (\d+) pages", done.stderr) for done in [one, four])
    assert [4 * int(share) for share in shares] == [int(whole)] * 4


def test_ranks_without_prompts_wait_and_a_bad_row_is_named_once(model):
    flags = {"model": model, "prompt": "Hello", "n": 2, "max_new_tokens": 20}
    assert on_four_ranks(**flags).stdout == lathe("generate", **flags).stdout
    done = on_four_ranks('{"prompt": "a"}\n{"ids": [999]}\n', 2, model=model, input="/dev/stdin")
    assert done.stderr.count("/dev/stdin:2") == 1
