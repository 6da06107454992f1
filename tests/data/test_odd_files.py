"""Encodings, numbers, joined tables and files that are not prose."""

import json

import numpy as np
import pytest
from program import lathe, refusal, rows_of
from sampling_models import save_random

WESTERN, JAPANESE = "Café “crème” costs 3 €", "日本語の表"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_random(tmp_path_factory.mktemp("model"))


def build(folder, name, content, status=0, **flags):
    """The corpus's text, with | after each document, and the log."""
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    flags |= {"tokenizer": "bytes", "out": folder / "corpus", "overwrite": True, "status": status}
    log = lathe("corpus", "build", folder / name, **flags).stderr
    ids = [] if status else np.fromfile(folder / "corpus.bin", np.uint16).tolist()
    return bytes(ord("|") if i == 256 else i for i in ids).decode(), log


@pytest.mark.parametrize(
    ("encoding", "text"), [("windows-1252", WESTERN), ("shift_jis", JAPANESE), ("utf-16be", JAPANESE)]
)
def test_a_named_encoding_is_read_in_every_format(tmp_path, encoding, text):
    files = {"a.txt": text, "a.csv": f"text,n\r\n{text},1\r\n", "a.jsonl": f'{{"text": "{text}"}}'}
    for name, content in files.items():
        assert build(tmp_path, name, content.encode(encoding), encoding=encoding)[0] == text + "|"
    done = lathe("tokenize", tokenizer="bytes", input=tmp_path / "a.csv", encoding=encoding)
    assert bytes(json.loads(done.stdout)).decode() == files["a.csv"]


def test_the_flag_that_a_refusal_names_works_in_every_command(model, tmp_path):
    plain, coded = tmp_path / "plain.csv", tmp_path / "coded.csv"
    plain.write_text(f"text\n{WESTERN}\n", "utf-8")
    coded.write_text(f"text\n{WESTERN}\n", "cp1252")
    commands = [
        ("pretrain", "--data", {"seq": 8, "dry_run": True}),
        ("finetune", "--data", {"dry_run": True}),
        ("generate", "--input", {"max_new_tokens": 2, "json": True}),
        ("score", "--input", {}),
        ("tokenize", "--input", {}),
    ]
    for command, flag, flags in commands:
        message = refusal(command, flag, coded, model=model, **flags)
        assert "coded.csv:2: byte 0xE9" in message and "--encoding windows-1252" in message
        expected = lathe(command, flag, plain, model=model, **flags).stdout.replace("plain.csv", "coded.csv")
        assert lathe(command, flag, coded, model=model, encoding="windows-1252", **flags).stdout == expected


@pytest.mark.parametrize("marked", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_decides_for_its_file(tmp_path, marked):
    assert build(tmp_path, "a.txt", WESTERN.encode(marked), encoding="latin1")[0] == WESTERN + "|"


def test_a_wrong_encoding_is_refused(tmp_path):
    assert "no encoding 'klingon'" in build(tmp_path, "a.txt", "a", 2, encoding="klingon")[1]
    assert "a.txt:2: not valid cp1252" in build(tmp_path, "a.txt", b"a\n\x81", 2, encoding="cp1252")[1]
    assert "a.txt:3: not valid sjis" in build(tmp_path, "a.txt", b"a\n\n\x93", 2, encoding="sjis")[1]


def test_numbers_keep_their_digits(model, tmp_path):
    numbers = [str(3**70), str(-(7**500)), "18446744073709551615", "1.10", "1e5", "0.1", "-0", "2.0"]
    rows = "".join(f'{{"prompt": "Say it.", "completion": {number}}}\n' for number in numbers)
    assert build(tmp_path, "a.jsonl", rows, text_key="completion")[0] == "|".join(numbers) + "|"
    scored = rows_of(lathe("score", model=model, input=tmp_path / "a.jsonl").stdout)
    for row, number in zip(scored, numbers, strict=True):
        assert bytes(i for i in row["ids"] if i < 256).decode().endswith("]" + number)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
def test_what_python_writes_for_no_number_is_read_but_not_trained(tmp_path, value):
    row = json.dumps({"text": "NaN", "score": value, "more": [value, {"a": value}]})
    assert build(tmp_path, "a.jsonl", row)[0] == "NaN|"
    assert 'a.jsonl:1: "score" is ' in build(tmp_path, "a.jsonl", row, 2, text_key="score")[1]


def test_the_nan_that_pandas_writes_for_a_missing_input_is_no_input(model, tmp_path):
    row = {"instruction": "Wave.", "output": "Hello"}
    (tmp_path / "a.jsonl").write_text(json.dumps(row | {"input": float("nan")}) + "\n" + json.dumps(row))
    first, second = rows_of(lathe("score", model=model, input=tmp_path / "a.jsonl").stdout)
    assert first["ids"] == second["ids"]


def test_a_document_that_is_marked_bad_is_left_out_and_other_keys_are_named_once(tmp_path):
    rows = '{"text": "a", "train": true, "title": "T"}\n{"text": "b", "train": false}\n'
    (tmp_path / "data").mkdir()
    for name in ("1.jsonl", "2.jsonl"):
        (tmp_path / "data" / name).write_text(rows)
    log = lathe("corpus", "build", tmp_path / "data", tokenizer="bytes", out=tmp_path / "c").stderr
    assert np.fromfile(tmp_path / "c.bin", np.uint16).tolist() == [ord("a"), 256] * 2
    assert '"train" marks them as not to be trained: 2' in log
    assert log.count('the key "title" is not used') == 1 and "--text-key title" in log
    assert "every row is empty or marked" in build(tmp_path, "a.csv", "text,train\na,false\n", 2)[1]


@pytest.mark.parametrize("second", ["label,text", "id,Text,label", "text,label,note", '"LABEL", text'])
def test_a_second_header_with_other_columns_is_refused_by_line(tmp_path, second):
    log = build(tmp_path, "a.csv", f"text,label\na,1\n{second}\n2,b\n", 2)[1]
    assert "a.csv:3: this row is a second header" in log and "one by one" in log


def test_other_rows_that_resemble_the_header(tmp_path):
    text, log = build(tmp_path, "a.csv", "text,label\na,text\nText, Label\nlabel,b\nanswer,question\n")
    assert text == "a|label|answer|"
    assert "repeat the header: 1" in log and "a.csv:5: this row looks like a header" in log


@pytest.mark.parametrize(
    ("name", "content", "warning"),
    [
        ("a.yaml", "- prompt: a\n  completion: b\n", "looks like YAML"),
        ("a.XML", "<rows><row>a</row></rows>", "looks like XML"),
        ("export", '<?xml version="1.0"?><rows/>', "looks like XML"),
        ("page", "\n<!DOCTYPE html><p>a</p>", "looks like HTML"),
        ("a.doc", "{\\rtf1 a}", "looks like RTF"),
        ("a.txt", "abc\0\0\1def", "holds zero bytes"),
        ("a.txt", '<?xml version="1.0"?><rows/>', ""),
        ("a.py", "print('a')\n", ""),
    ],
)
def test_what_is_not_prose_is_pointed_out(tmp_path, name, content, warning):
    text, log = build(tmp_path, name, content)
    assert text == content + "|"
    assert (f"{name}: " in log and warning in log) if warning else "warning" not in log


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"%PDF-1.4\n1 0 obj\n", "is a PDF"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1", "Word or Excel"),
        (b"SQLite format 3\0", "SQLite"),
    ],
)
@pytest.mark.parametrize("encoding", [None, "latin1"])
def test_binary_files_are_refused_whatever_the_encoding(tmp_path, content, cause, encoding):
    log = build(tmp_path, "data", content, 2, encoding=encoding)[1]
    assert cause in log and "--encoding" not in log


def test_other_binary_files_never_pass_in_silence(tmp_path):
    image = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
    assert "data: looks like a binary file" in build(tmp_path, "data", image, 2)[1]
    assert "holds zero bytes" in build(tmp_path, "data", image, encoding="latin1")[1]
    assert build(tmp_path, "padded.csv", b"text\ncaf\xe9\0\0\n", encoding="latin1")[0] == "café\0\0|"
