"""Parquet and Arrow files, as datasets and pyarrow write them, against the same rows as JSONL."""

import datetime
import gzip
import json
import os
import random
import re
import shutil
import subprocess
from decimal import Decimal

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from program import PROGRAM, command_line, lathe, metrics_of, peak_bytes, refusal, rows_of, write_rows
from sampling_models import save_random


def exchange(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def use_of_tool(name, arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    properties = {key: {"type": "string"} for key in arguments}
    tool = {"name": name, "parameters": {"type": "object", "properties": properties}}
    turns = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "Done"}]
    question, answer = exchange(f"Use {name}.", "I did.")
    return {"messages": [question, *turns, answer], "tools": [{"type": "function", "function": tool}]}


PAIRS = [{"prompt": f'{i} "squared"\n\té 😀\\', "completion": str(i * i)} for i in range(700)]
CHATS = [
    use_of_tool("tide", {"port": "Oban", "days": 2}),
    {"messages": exchange("Hi", "Hello")},
    use_of_tool("convert", {"metres": 1.5}),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_random(tmp_path_factory.mktemp("model"))


def save(table, path, **options):
    if path.suffix == ".parquet":
        pq.write_table(table, path, **options)
    else:
        with (pa.ipc.new_file if path.suffix == ".feather" else pa.ipc.new_stream)(
            path, table.schema
        ) as file:
            file.write_table(table, **options)
    return path


def documents_in(path, key):
    """The text that each row gives."""
    out = path.with_name("corpus")
    lathe("corpus", "build", path, tokenizer="bytes", text_key=key, out=out, overwrite=True)
    ids = np.fromfile(f"{out}.bin", np.uint16)
    return [bytes(part[:-1].tolist()).decode() for part in np.split(ids, np.flatnonzero(ids == 256)[:-1] + 1)]


def training_of(model, path, out):
    """The losses, and the hash of all the examples, which a checkpoint holds."""
    shutil.rmtree(out, ignore_errors=True)
    lathe("finetune", model=model, data=path, out=out, steps=3, stop_after=2, batch=2, status=75)
    state = next(out.glob("checkpoints/*/checkpoint.json")).read_text()
    return [row["loss"] for row in metrics_of(out)], re.search(r'training data\]": "(\w+)"', state)[1]


@pytest.mark.parametrize("kind", ["pairs", "padded chats", "JSON chats"])
def test_what_datasets_writes_trains_as_its_jsonl_does(model, tmp_path, kind):
    rows = PAIRS if kind == "pairs" else CHATS
    jsonl = write_rows(tmp_path / "rows.jsonl", rows)
    features = None
    if kind == "JSON chats":
        features = datasets.Features({key: datasets.List(datasets.Json()) for key in CHATS[0]})
    data = datasets.Dataset.from_list(rows, features)
    assert ("arrow.json" in str(data.data.schema)) == (kind == "JSON chats")
    data.to_parquet(tmp_path / "rows.parquet", batch_size=300)
    for index in range(2):
        data.shard(2, index).to_parquet(tmp_path / f"shards/train-{index:05}-of-00002.parquet")
    data.save_to_disk(tmp_path / "saved", num_shards=2)
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"more": 1})
    assert list(tmp_path.glob("saved/cache-*.arrow"))
    cached = datasets.Dataset.from_parquet(str(tmp_path / "rows.parquet"), cache_dir=tmp_path / "cache")

    expected = training_of(model, jsonl, tmp_path / "out")
    for name in ["rows.parquet", "shards", "saved", cached.cache_files[0]["filename"]]:
        assert training_of(model, tmp_path / name, tmp_path / "out") == expected, name


def test_every_command_reads_them(model, tmp_path):
    rows = [{"text": f"Line {i} of a text"} for i in range(9)]
    paths = [write_rows(tmp_path / "a.jsonl", rows), save(pa.Table.from_pylist(rows), tmp_path / "a.parquet")]
    paths.append(shutil.copy(paths[1], tmp_path / "unnamed"))
    for command, flags in [("score", {}), ("generate", {"max_new_tokens": 2, "json": True})]:
        outputs = [rows_of(lathe(command, model=model, input=path, **flags).stdout) for path in paths]
        assert outputs == outputs[:1] * 3 and len(outputs[0]) == 9
    for path in paths:
        assert "data: 162 tokens" in lathe("pretrain", model=model, data=path, seq=8, dry_run=True).stdout


def test_each_flag_takes_its_split_of_a_dataset_on_the_hub(model, tmp_path, monkeypatch):
    cache, commit, sizes = (
        tmp_path / "datasets--owner--name",
        "1" * 40,
        {"train": 9, "validation": 5, "test": 3},
    )
    for folder in ("refs", "trees", f"snapshots/{commit}/data"):
        (cache / folder).mkdir(parents=True)
    files = {f"data/{split}-00000-of-00001.parquet": size for split, size in sizes.items()}
    for name, size in files.items():
        save(pa.table({"text": ["12345678"] * size}), cache / "snapshots" / commit / name)
    listing = {"format_version": 1, "files": dict.fromkeys(files, {"size": 1, "blob_id": "2" * 40})}
    (cache / f"trees/{commit}.json").write_text(json.dumps(listing))
    (cache / "refs/main").write_text(commit)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    name = "hf://datasets/owner/name"
    report = lathe(
        "pretrain", model=model, data=name, val_data=name, test_data=name, seq=8, dry_run=True
    ).stdout
    assert all(part in report for part in ("data: 90 tokens", "validation: 50 tokens", "test: 30 tokens"))
    assert " 9 examples" in lathe("finetune", model=model, data=name, dry_run=True).stdout
    assert len(rows_of(lathe("score", model=model, input=name).stdout)) == 3
    for path, documents in [(name, 9), (name + "/test", 3)]:
        done = lathe("corpus", "build", path, tokenizer="bytes", out=tmp_path / "c", overwrite=True)
        assert f"documents {documents}," in done.stdout


@pytest.mark.parametrize("codec", ["none", "snappy", "gzip", "brotli", "lz4", "zstd"])
def test_every_compression(tmp_path, codec):
    table = pa.Table.from_pylist(PAIRS)
    paths = [save(table, tmp_path / "a.parquet", compression=codec, row_group_size=99)]
    if codec in ("lz4", "zstd"):
        paths.append(tmp_path / "a.feather")
        pyarrow.feather.write_feather(table, paths[-1], compression=codec, chunksize=99)
    for path in paths:
        assert documents_in(path, "prompt") == [row["prompt"] for row in PAIRS]


WORDS = ["a", 'é"\\\n\0\x1f']
LISTS = [[word, "x"] for word in WORDS]
NUMBERS = [Decimal("1.10"), Decimal("-0.05")]
STRINGS = [pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view()]
UNION_IDS, UNION_PARTS = pa.array([1, 0], pa.int8()), [pa.array([6, 7]), pa.array(["a", "b"])]
# A column, the path into it, and the text of each row.
COLUMNS = [
    *((pa.array(WORDS, kind), "", WORDS) for kind in STRINGS),
    *(
        (pa.array(LISTS, of(pa.string())), ".0", WORDS)
        for of in (pa.large_list, pa.list_view, pa.large_list_view)
    ),
    (pa.array(LISTS, pa.list_(pa.string(), 2)), ".0", WORDS),
    (pa.array(WORDS).dictionary_encode(), "", WORDS),
    (pa.RunEndEncodedArray.from_arrays([2, 3], WORDS)[1:], "", WORDS),
    (pa.array([{"k": word} for word in WORDS], pa.map_(pa.string(), pa.string())), ".k", WORDS),
    (pa.array([{3: word} for word in WORDS], pa.map_(pa.int8(), pa.string())), ".0.value", WORDS),
    (pa.UnionArray.from_sparse(UNION_IDS, UNION_PARTS), "", ["a", "7"]),
    (pa.UnionArray.from_dense(UNION_IDS, pa.array([1, 0], pa.int32()), UNION_PARTS), "", ["b", "6"]),
    (pa.array(['{"k":\n1.10}', '{"k": "a"}'], pa.json_()), ".k", ["1.10", "a"]),
    (pa.array(['1, "value": 2', "[}"], pa.json_()), "", ['1, "value": 2', "[}"]),
    (pa.array([True, False]), "", ["true", "false"]),
    (pa.array([65, -128], pa.int8()), "", ["65", "-128"]),
    (pa.array([2**64 - 1, 0], pa.uint64()), "", ["18446744073709551615", "0"]),
    (pa.array([0.5, -2], pa.float16()), "", ["0.5", "-2.0"]),
    (pa.array([0.1, 16777216], pa.float32()), "", ["0.1", "16777216.0"]),
    *((pa.array(NUMBERS, of(9, 2)), "", ["1.10", "-0.05"]) for of in (pa.decimal32, pa.decimal128)),
    (
        pa.array([Decimal(f"{3**90}"), Decimal("1e-9")], pa.decimal256(60, 9)),
        "",
        [f"{3**90}.{0:09}", f"0.{1:09}"],
    ),
    (pa.array([datetime.date(2024, 2, 29)]), "", ["2024-02-29"]),
    (pa.array([86401], pa.timestamp("s")), "", ["1970-01-02 00:00:01"]),
]


@pytest.mark.parametrize(
    ("column", "path", "texts"), COLUMNS, ids=[str(case[0].type)[:30] for case in COLUMNS]
)
def test_values_of_every_type(tmp_path, column, path, texts):
    table = pa.table({"value": column})
    assert documents_in(save(table, tmp_path / "a.arrow"), "value" + path) == texts
    # Parquet lacks these, and timestamps in whole seconds.
    if not re.search("union|run_end|timestamp", str(column.type)):
        assert documents_in(save(table, tmp_path / "a.parquet"), "value" + path) == texts


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.text(min_size=1), st.floats(allow_nan=False, allow_infinity=False)), min_size=1))
def test_text_and_numbers_are_those_that_python_would_write(tmp_path_factory, pairs):
    table = pa.Table.from_pylist([{"deep": [{"text": text, "real": real}]} for text, real in pairs])
    path = save(table, tmp_path_factory.mktemp("values") / "a.parquet", row_group_size=3)
    assert documents_in(path, "deep.0.text") == [text for text, _ in pairs]
    assert documents_in(path, "deep.0.real") == [json.dumps(real) for _, real in pairs]


def test_images_and_nan_do_not_break_a_row_and_are_not_trained(model, tmp_path):
    row = {"text": "A cat", "image": {"bytes": b"\x89PNG\0", "path": "a.png"}, "score": float("nan")}
    path = save(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    assert documents_in(path, "text") == ["A cat"]
    assert 'read as null, in "image.bytes"' in lathe("finetune", model=model, data=path, dry_run=True).stderr
    for key in ("image.bytes", "score"):
        assert f'"{key}" is null' in refusal("finetune", model=model, data=path, text_key=key, dry_run=True)


def test_a_fault_is_placed_by_its_row(model, tmp_path):
    rows = [*PAIRS * 30, {"prompt": "a", "completion": None}]
    path = save(pa.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=5000)
    message = refusal("finetune", model=model, data=path, dry_run=True, threads=1)
    assert "a.parquet: row 21001: " in message and "completion" in message


def test_a_damaged_file_is_refused_with_its_name_and_the_cause(tmp_path):
    table = pa.Table.from_pylist(PAIRS)
    parquet = save(table, tmp_path / "a.parquet", write_page_checksum=True, compression="none").read_bytes()
    stream = save(table, tmp_path / "a.arrow", max_chunksize=100).read_bytes()
    feather = save(table, tmp_path / "a.feather").read_bytes()
    twice = pa.table([["a"], ["b"]], names=["prompt", "prompt"])
    items = pa.DictionaryArray.from_arrays([0] * 200, ["a" * 2**20])
    huge = pa.table({"prompt": pa.ListArray.from_arrays([0, 200], items)})
    cases = [
        ("b.parquet", parquet[:-100], "magic bytes not found"),
        ("b.parquet", parquet.replace(b"squared", b"SQUARED", 1), "checksum"),
        ("b.parquet", b"<html>Not found</html>", "does not start as a Parquet"),
        ("b.parquet", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "LFS"),
        ("b.parquet", b"", "is empty"),
        ("b.parquet", save(table[:0], tmp_path / "a.parquet").read_bytes(), "holds no rows"),
        ("b.gz", gzip.compress(parquet), "not through a pipe or gzip"),
        ("b.arrow", stream[:-8], "past row 700: it has no end marker"),
        ("b.arrow", stream[:-100], "past row 600"),
        ("b.arrow", stream * 2, "more bytes follow"),
        ("b.arrow", stream.replace(b"squared", b"squar\xffd", 1), "UTF8"),
        ("b.arrow", stream.replace(b"completion", b"complet\xffon"), "name is not valid UTF-8"),
        ("b.feather", feather[:-20], "Not an Arrow file"),
        ("b.arrow", save(twice, tmp_path / "a.arrow").read_bytes(), 'two columns are named "prompt"'),
        ("b.arrow", save(huge, tmp_path / "a.arrow").read_bytes(), "row 1: this row is longer than 128"),
    ]
    for name, content, cause in cases:
        (tmp_path / name).write_bytes(content)
        flags = {"tokenizer": "bytes", "text_key": "prompt", "out": tmp_path / "corpus"}
        message = refusal("corpus", "build", tmp_path / name, **flags)
        assert f"{name}: " in message and cause in message, message


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.feather"])
def test_changed_bytes_never_crash_the_program(tmp_path, name):
    table = pa.Table.from_pylist([row | {"text": "a", "price": NUMBERS[0]} for row in CHATS])
    sound, chance = save(table, tmp_path / name).read_bytes(), random.Random(1)
    line = command_line(
        "corpus", "build", tmp_path / name, tokenizer="bytes", out=tmp_path / "c", overwrite=True
    )
    statuses = set()
    for _ in range(int(os.environ.get("LATHE_MUTATIONS", 25))):
        changed = bytearray(sound)
        for at in chance.sample(range(8, len(sound)), 3):
            changed[at] = chance.choice([0, 1, 127, 255, changed[at] ^ 4])
        (tmp_path / name).write_bytes(changed)
        done = subprocess.run(line, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0 or (done.returncode == 2 and name in done.stderr), done.stderr
        statuses.add(done.returncode)
    assert 2 in statuses


def test_a_build_without_arrow_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setattr("program.PROGRAM", shutil.copy(PROGRAM, tmp_path))
    flags = {"tokenizer": "bytes", "text_key": "prompt", "out": tmp_path / "corpus"}
    message = refusal("corpus", "build", save(pa.Table.from_pylist(PAIRS), tmp_path / "a.parquet"), **flags)
    assert "a.parquet: reading Parquet needs Apache Arrow" in message and "-DLATHE_ARROW=ON" in message
    lathe("corpus", "build", write_rows(tmp_path / "a.jsonl", PAIRS), **flags)


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_memory_does_not_grow_with_the_file(tmp_path, name):
    def peak_mib(rows):
        padding = [f"{i:0400}" for i in range(rows)]
        options = (
            {"row_group_size": rows, "compression": "none"} if "parquet" in name else {"max_chunksize": 1000}
        )
        path = save(pa.table({"text": ["a"] * rows, "padding": padding}), tmp_path / name, **options)
        flags = {"tokenizer": "bytes", "out": tmp_path / "corpus", "overwrite": True, "threads": 1}
        return peak_bytes("corpus", "build", path, **flags) / 2**20

    assert peak_mib(200_000) < peak_mib(20_000) + 8
