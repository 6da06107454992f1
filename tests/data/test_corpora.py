"""Corpora against megatron-core's own reader and writer, and the tokenizers library's ids."""

import gzip
import importlib.util
import json
import os
import random
import resource
import signal
import struct
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from program import command_line, lathe, refusal, rows_of, write_rows
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers


def megatrons_indexed_dataset():
    """The module as it is published. The package around it does not import with this torch, so its
    __init__.py is passed over, and the one helper that the module needs is taken from its own file."""
    sys.modules["megatron.core"] = importlib.util.module_from_spec(importlib.util.find_spec("megatron.core"))
    sys.modules["megatron.core.utils"] = importlib.import_module("megatron.core._rank_utils")
    return importlib.import_module("megatron.core.datasets.indexed_dataset")


megatron = megatrons_indexed_dataset()

END = "<|endoftext|>"
WORDS = [*Path(__file__).read_text().split()[:300], "é", "日本語", "😀", "\n\n", "12345"]


def prose(seed, words):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def saved_tokenizer(folder, padding=0):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=500, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([prose(0, 2000)], trainer)
    tokenizer.add_special_tokens([*(f"<{i}>" for i in range(padding)), END])
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def megatron_documents(prefix):
    data = megatron.IndexedDataset(str(prefix))
    bounds = data.document_indices
    return [
        [int(id) for i in range(a, b) for id in data[i]] for a, b in zip(bounds, bounds[1:], strict=False)
    ]


def megatron_corpus(prefix, documents, dtype=np.uint16):
    """Each document is a list of sequences."""
    builder = megatron.IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype)
    for sequences in documents:
        builder.add_document([id for ids in sequences for id in ids], [len(ids) for ids in sequences])
    builder.finalize(f"{prefix}.idx")
    return prefix


def pair_of(prefix):
    return [Path(f"{prefix}.{extension}").read_bytes() for extension in ("bin", "idx")]


def shown(prefix, **flags):
    return rows_of(lathe("corpus", "show", prefix, json=True, **({"count": 10**6} | flags)).stdout)


def zstd_frame(data):
    """One stored block in a frame of a single segment."""
    return (
        b"\x28\xb5\x2f\xfd\xa0"
        + struct.pack("<I", len(data))
        + struct.pack("<I", len(data) << 3 | 1)[:3]
        + data
    )


@pytest.mark.parametrize(("padding", "dtype"), [(0, np.uint16), (65_600, np.int32)])
def test_megatron_reads_our_corpus_and_would_write_the_same_bytes(tmp_path, padding, dtype):
    tokenizer = saved_tokenizer(tmp_path, padding)
    texts = [prose(seed, seed * 7 % 50) for seed in range(200)]
    rows = write_rows(tmp_path / "rows.jsonl", [{"id": 1, "text": text} for text in texts])
    (tmp_path / "book.txt").write_text(book := prose(1, 100_000))
    done = lathe("corpus", "build", rows, tmp_path / "book.txt", tokenizer=tmp_path, out=tmp_path / "ours")
    assert f"no text: {texts.count('')}" in done.stderr
    expected = [tokenizer.encode(text + END).ids for text in [*texts, book] if text]
    assert megatron_documents(tmp_path / "ours") == expected
    theirs = megatron_corpus(tmp_path / "theirs", [[ids] for ids in expected], dtype)
    assert pair_of(tmp_path / "ours") == pair_of(theirs)
    assert shown(theirs, document=1, count=1, tokenizer=tmp_path)[0]["text"] == texts[2] + END


def test_gpt2s_two_files_serve_as_the_tokenizer(tmp_path):
    tokenizer = saved_tokenizer(tmp_path)
    vocabulary, merges = tokenizer.model.save(str(tmp_path))
    Path(vocabulary).write_text(json.dumps(tokenizer.get_vocab()))
    rows = write_rows(tmp_path / "rows.jsonl", [{"a": prose(1, 50), "b": prose(2, 50)}])
    lathe(
        "corpus", "build", rows, vocab_file=vocabulary, merge_file=merges, json_keys="a,b", output_prefix=rows
    )
    for key, seed in (("a", 1), ("b", 2)):
        assert megatron_documents(f"{rows}_{key}_document") == [tokenizer.encode(prose(seed, 50) + END).ids]


def test_we_read_and_merge_megatrons_corpora(tmp_path):
    draw = random.Random(1)
    everything, prefixes = [], []
    for dtype in (np.uint16, np.int32, np.uint8, np.int8, np.int16, np.int64):
        largest = min(np.iinfo(dtype).max, 2**31 - 2)
        documents = [
            [[draw.randint(0, largest) for _ in range(draw.randrange(9))] for _ in range(draw.randrange(4))]
            for _ in range(30)
        ] + [[[largest]]]
        prefixes.append(megatron_corpus(tmp_path / dtype.__name__, documents, dtype))
        expected = [[id for ids in sequences for id in ids] for sequences in documents]
        assert [row["ids"] for row in shown(prefixes[-1])] == expected
        facts = json.loads(lathe("corpus", "info", f"{prefixes[-1]}.idx", json=True).stdout)
        assert (facts["documents"], facts["tokens"]) == (31, sum(map(len, expected)))
        assert (facts["sequences"], facts["dtype"]) == (sum(map(len, documents)), dtype.__name__)
        everything += documents
    lathe("corpus", "merge", *prefixes, out=tmp_path / "all")
    assert pair_of(tmp_path / "all") == pair_of(megatron_corpus(tmp_path / "theirs", everything, np.int32))


def test_packing_threads_and_megatrons_flags_make_no_difference(tmp_path):
    # More than one thread's block, so that rows straddle blocks.
    plain = write_rows(tmp_path / "a.jsonl", [{"text": prose(seed, 99)} for seed in range(99)] * 40)
    data = plain.read_bytes()
    assert len(data) > 2 << 20
    lathe("corpus", "build", input=plain, tokenizer="bytes", out=tmp_path / "plain", threads=3)
    members = gzip.compress(data[:999], 1) + gzip.compress(data[999:], 1)
    frames = b"".join(zstd_frame(data[at : at + 99_999]) for at in range(0, len(data), 99_999))
    for name, packed in (("a.jsonl.gz", members), ("a.jsonl.zst", frames)):
        (path := tmp_path / name).write_bytes(packed)
        lathe(
            "corpus",
            "build",
            input=path,
            tokenizer_model="bytes",
            output_prefix=path,
            append_eod=True,
            workers=1,
        )
        assert pair_of(f"{path}_text_document") == pair_of(tmp_path / "plain")
        path.write_bytes(packed[:-5])
        assert "cut short" in refusal("corpus", "build", input=path, tokenizer="bytes", out=tmp_path / "cut")
    lathe("corpus", "build", "/dev/stdin", stdin="ab", tokenizer="bytes", out=tmp_path / "piped", no_eod=True)
    assert megatron_documents(tmp_path / "piped") == [[97, 98]]


def test_a_build_that_fails_leaves_the_old_corpus_and_nothing_else(tmp_path):
    good = write_rows(tmp_path / "good.jsonl", [{"text": "word " * 2000}])
    bad = write_rows(tmp_path / "bad.jsonl", [{"text": "a"}, {"body": "b"}])
    out = tmp_path / "out/corpus"
    flags = {"tokenizer": "bytes", "out": out, "overwrite": True}
    lathe("corpus", "build", good, **flags)
    before = pair_of(out)
    assert "--overwrite" in refusal("corpus", "build", good, tokenizer="bytes", out=out)
    assert "bad.jsonl:2: " in refusal("corpus", "build", good, bad, **flags)
    assert "missing.txt" in refusal("corpus", "build", good, tmp_path / "missing.txt", **flags)

    def fill_the_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

    line = command_line("corpus", "build", good, good, **flags)
    full = subprocess.run(line, preexec_fn=fill_the_disk, capture_output=True, text=True)
    assert full.returncode == 1 and "cannot write" in full.stderr

    with subprocess.Popen(
        command_line("corpus", "build", "/dev/stdin", **flags), stdin=subprocess.PIPE
    ) as job:
        while len(os.listdir(out.parent)) == 2 and job.poll() is None:
            time.sleep(0.01)
        job.terminate()
        job.communicate(b"text")
    assert job.returncode != 0
    assert pair_of(out) == before and len(os.listdir(out.parent)) == 2


# Three sequences: lengths from byte 34, offsets from 46, document bounds from 70.
@pytest.mark.parametrize(
    ("at", "patch", "cause"),
    [
        (0, b"TNTIDX\0\0", "older"),
        (0, b"junk", "does not start"),
        (9, b"\2", "version 2"),
        (17, b"\7", "type code 7"),
        (18, struct.pack("<Q", 2**62 + 3), "do not fit"),
        (26, b"\5", "do not fit"),
        (38, struct.pack("<i", -1), "sequence 1 has the impossible"),
        (54, struct.pack("<q", -(2**31)), "sequence 1 has the impossible"),
        (54, struct.pack("<q", 2**32 + 4), "cut short"),
        (54, struct.pack("<q", 2**63 - 2), "cut short"),
        (42, b"\3", "cut short"),
        (86, b"\0", "document 1 runs"),
        (94, b"\2", "do not cover"),
    ],
)
def test_a_damaged_index_is_refused(tmp_path, at, patch, cause):
    prefix = megatron_corpus(tmp_path / "a", [[[1, 2]], [[3]], [[4, 5]]])
    with open(f"{prefix}.idx", "r+b") as index:
        index.seek(at)
        index.write(patch)
    assert cause in refusal("corpus", "info", prefix)
    assert cause in refusal("corpus", "merge", prefix, out=tmp_path / "b")


def test_a_bin_longer_than_its_index_is_read_with_a_warning(tmp_path):
    prefix = megatron_corpus(tmp_path / "a", [[[1, 2]]])
    os.truncate(f"{prefix}.bin", 10)
    done = lathe("corpus", "info", prefix, json=True)
    assert json.loads(done.stdout)["tokens"] == 2 and "3 tokens more" in done.stderr


def sparse_corpus(prefix):
    """Documents 1, 3 and 5 are marked, and lie past 2^30, 2^31 and 2^32 tokens. The rest are holes."""
    lengths = np.array([2**30, 40, 2**30, 40, 2**31 - 1, 40], dtype=np.int32)
    ends = np.cumsum(lengths, dtype=np.int64)
    offsets = (ends - lengths) * 2
    with open(f"{prefix}.bin", "wb") as ids:
        for document in (1, 3, 5):
            ids.seek(offsets[document])
            ids.write(np.full(40, 100 + document, dtype=np.uint16).tobytes())
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, 6, 7)
    Path(f"{prefix}.idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + np.arange(7).tobytes())
    return int(ends[-1])


def test_offsets_past_32_bits_are_read_and_merged(tmp_path):
    tokens = sparse_corpus(large := tmp_path / "large")
    small = megatron_corpus(tmp_path / "small", [[[7, 8, 9]]])
    lathe("corpus", "merge", small, large, large, small, out=(merged := tmp_path / "merged"))
    assert os.stat(f"{merged}.bin").st_blocks * 512 < 64 << 20
    assert json.loads(lathe("corpus", "info", merged, json=True).stdout)["tokens"] == 2 * tokens + 6
    marks = [[0] * 40, [101] * 40, [0] * 40, [103] * 40, [0] * 40, [105] * 40]
    assert [row["ids"] for row in shown(large, max_tokens=40)] == marks
    expected = [[7, 8, 9], *marks, *marks, [7, 8, 9]]
    assert [row["ids"] for row in shown(merged, max_tokens=40)] == expected
    data = megatron.IndexedDataset(str(merged))
    assert [data[i][:40].tolist() for i in range(len(data))] == expected


def test_pretraining_reaches_past_32_bits(tmp_path):
    tokens = sparse_corpus(large := tmp_path / "large")
    flags = {
        "data": large,
        "layers": 1,
        "hidden": 32,
        "heads": 2,
        "seq": 8,
        "steps": 2,
        "out": tmp_path / "out",
    }
    log = lathe("pretrain", split="5,1", **flags).stderr
    assert f"data: {tokens - 40:,} tokens" in log and "validation: 40 tokens" in log
    assert json.loads((tmp_path / "out/config.json").read_text())["vocab_size"] == 128
    # An id that only the last document holds.
    with open(f"{large}.bin", "r+b") as ids:
        ids.seek(2 * tokens - 2)
        ids.write(struct.pack("<H", 999))
    assert "holds token 999" in refusal("pretrain", split="5,1", tokenizer="bytes", dry_run=True, **flags)
