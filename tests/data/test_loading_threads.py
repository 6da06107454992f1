"""Files of several blocks give the same ids on any number of threads. `make tsan` runs these for races."""

import gzip
import json

import pytest
from program import lathe, metrics_of
from sampling_models import save_random


def write_packed(path, rows, row_bytes):
    """Spaces fill the blocks at little cost."""
    path.write_bytes(
        gzip.compress("".join(json.dumps(row).ljust(row_bytes) + "\n" for row in rows).encode(), 1)
    )
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_random(tmp_path_factory.mktemp("model"))


def test_chats(model, tmp_path):
    def chat(i):
        return [{"role": "user", "content": f"ab {i}"}, {"role": "assistant", "content": "é" * (i % 7 + 1)}]

    data = write_packed(tmp_path / "chats.jsonl.gz", [{"messages": chat(i)} for i in range(300)], 4000)

    def steps_on(threads):
        lathe("finetune", model=model, data=data, out=tmp_path / str(threads), steps=3, threads=threads)
        return [
            value for row in metrics_of(tmp_path / str(threads)) for value in (row["tokens"], row["loss"])
        ]

    assert steps_on(4) == pytest.approx(steps_on(1), abs=1e-5)


def test_documents(model, tmp_path):
    data = write_packed(tmp_path / "texts.jsonl.gz", [{"text": f"ab {i} cab"} for i in range(300)], 15000)
    for threads in (1, 2):
        lathe("corpus", "build", data, tokenizer=model, out=tmp_path / str(threads), threads=threads)
    assert json.loads(lathe("corpus", "info", tmp_path / "2", json=True).stdout)["documents"] == 300
    for suffix in (".bin", ".idx"):
        assert (tmp_path / f"1{suffix}").read_bytes() == (tmp_path / f"2{suffix}").read_bytes()
