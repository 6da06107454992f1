"""Users' data files, saved in many ways, through the commands that read them."""

import csv
import gzip
import io
import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from program import command_line, lathe, metrics_of, refusal, rows_of, write_rows
from published import shared_data
from safetensors.numpy import load_file, save_file
from sampling_models import END, save_random

PAIRS = [
    {"prompt": 'Say "hi", then; stop', "completion": " null"},
    {"prompt": "Two\nlines\té 😀", "completion": "007"},
    {"prompt": "[1, 2]", "completion": "NA"},
]
CHAT = [{"role": "user", "content": 'It\'s "é"\u00a0\U000e0001\\\n'}, {"role": "assistant", "content": "42"}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_random(tmp_path_factory.mktemp("model"))


def ids_in(model, *paths, **flags):
    """Each row's ids, as training lays it out."""
    return [row["ids"] for row in rows_of(lathe("score", "--input", *paths, model=model, **flags).stdout)]


def data_line(model, *paths, **flags):
    report = lathe("finetune", "--data", *paths, model=model, dry_run=True, **flags).stdout
    return next(line for line in reversed(report.split("\n")) if line.startswith("data: "))


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def as_lines(rows, end="\n"):
    return "".join(json.dumps(row, ensure_ascii=False) + end for row in rows)


def as_table(rows, spell=str, **dialect):
    """Lists become what `spell` makes of them: pandas uses str."""
    text = io.StringIO()
    writer = csv.DictWriter(text, list({key: None for row in rows for key in row}), **dialect)
    writer.writeheader()
    for row in rows:
        writer.writerow({key: spell(cell) if isinstance(cell, list) else cell for key, cell in row.items()})
    return text.getvalue()


def as_zstd(data):
    """A frame of stored blocks."""
    blocks = [data[at : at + 2**16] for at in range(0, len(data), 2**16)] + [b""]
    return b"\x28\xb5\x2f\xfd\0\x38" + b"".join(
        (len(b) << 3 | (not b)).to_bytes(3, "little") + b for b in blocks
    )


def shouted(value, key=""):
    """Other letter case and spacing in keys and roles. Tools are the model's to read, so they stay."""
    if key in ("tools", "tool_calls"):
        return value
    if isinstance(value, dict):
        return {f" {name.upper()} ": shouted(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [shouted(item) for item in value]
    return f"{value.title()} " if key in ("role", "from") else value


def text_saved_again(folder, text, extension):
    data = text.encode()
    yield write(
        folder / f"bom{extension}", text.replace("\r\n", "\n").replace("\n", "\r\n").encode("utf-8-sig")
    )
    yield write(folder / f"wide{extension}", text.encode("utf-16"))
    yield write(folder / f"packed{extension}.gz", gzip.compress(data, 1))
    yield write(folder / f"packed{extension}.zst", as_zstd(data))
    yield write(folder / "alone" / f"data{extension}", data).parent


def rows_saved_again(folder, rows):
    """Lists of paths that each hold the same rows."""
    yield from ([path] for path in text_saved_again(folder / "json", as_lines(rows, "\n\n"), ".jsonl"))
    yield from ([path] for path in text_saved_again(folder / "csv", as_table(rows), ".csv"))
    yield [write(folder / "array.json", json.dumps(shouted(rows), indent=2))]
    yield [write(folder / "tabs.tsv", as_table(rows, json.dumps, delimiter="\t"))]
    table = as_table(shouted(rows), delimiter=";", quoting=csv.QUOTE_ALL, lineterminator="\n\n")
    blank = ";" * table.split("\n")[0].count(";") + "\n"
    yield [write(folder / "titled.csv", "Questions, answers" + blank * 2 + table + blank)]
    if len(rows) > 1:
        half = len(rows) // 2
        parts = [write(folder / "parts/a.csv", as_table(rows[:half]))]
        yield [*parts, write(folder / "parts/more/b.jsonl", as_lines(rows[half:]))]
        write(folder / "parts/README.md", "About this set")
        write(folder / "parts/.cache/c.json", "{}")
        yield [folder / "parts"]


@pytest.mark.parametrize("rows", [PAIRS, [{"messages": CHAT}] * 2], ids=["pairs", "chats"])
def test_every_way_of_saving_gives_the_same_rows(model, tmp_path, rows):
    clean = write_rows(tmp_path / "clean.jsonl", rows)
    ids, line = ids_in(model, clean), data_line(model, clean)
    for paths in rows_saved_again(tmp_path, rows):
        assert ids_in(model, *paths) == ids, paths
        assert data_line(model, *paths) == line, paths


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    cells=st.lists(
        st.text(" ,;|\n\"'\\[]{}0é", max_size=8).map(lambda cell: cell + "."), min_size=1, max_size=9
    ),
    delimiter=st.sampled_from(",;|\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    columns=st.sampled_from([["text"], ["text", "note"], ["", "note", "text"]]),
)
def test_cells_are_what_pythons_writer_was_given(tmp_path_factory, cells, delimiter, quoting, columns):
    folder = tmp_path_factory.mktemp("cells")
    table = as_table([dict.fromkeys(columns, cell) for cell in cells], delimiter=delimiter, quoting=quoting)
    lathe("corpus", "build", write(folder / "a.csv", table), tokenizer="bytes", out=folder / "c")
    assert np.fromfile(folder / "c.bin", np.uint16).tolist() == [i for c in cells for i in [*c.encode(), 256]]


@pytest.mark.parametrize(
    ("name", "table", "prompt"),
    [
        ("a.csv", 'prompt,completion\na 5" disk,b', 'a 5" disk'),
        ("a.csv", 'prompt, completion\n"a, c", "b"\n', "a, c"),
        ("a.csv", "sep=;\nprompt;completion;note\na,c;b\n", "a,c"),
        ("a.csv", "Made on,Monday\nprompt,completion\na,b,,\n", "a"),
        ("a.tsv", 'prompt\tcompletion\n"Hi," she said\tb\n', '"Hi," she said'),
        ("a.txt", "prompt\tcompletion\na\tb\n", "a"),
        ("unnamed", "prompt|completion\na|b\n", "a"),
    ],
)
def test_hand_made_tables(model, tmp_path, name, table, prompt):
    clean = write_rows(tmp_path / "clean.jsonl", [{"prompt": prompt, "completion": "b"}])
    flags = {"model": model, "prompt_key": "prompt", "dry_run": True}
    reports = [
        lathe("finetune", data=path, **flags).stdout for path in (write(tmp_path / name, table), clean)
    ]
    assert reports[0].split("\n")[1:] == reports[1].split("\n")[1:]


def test_what_is_skipped_is_counted(model, tmp_path):
    write(tmp_path / "a.csv", "Title\n\ntext,n\na,1\n,\n,\ntext,n\n,2\nb c d e f,3\n")
    write(tmp_path / "notes.txt", "not data")
    common = ["the header is on line 3", "every cell is empty: 2", "repeat the header: 1", "1 of 2 files"]
    tuning = lathe("finetune", model=model, data=tmp_path, dry_run=True)
    for part in [*common, "dropped 1 of 3 rows with nothing to train on (line 8)"]:
        assert part in tuning.stderr
    pretraining = lathe("pretrain", model=model, data=tmp_path, seq=4, dry_run=True)
    assert "data: 14 tokens" in pretraining.stdout
    for part in [*common, "have no text: 1"]:
        assert part in pretraining.stderr


@pytest.mark.parametrize(
    ("name", "content", "parts"),
    [
        ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f\n', ["a.csv:4: ", "3 cells", "between quotes"]),
        ("a.csv", 'prompt,completion\n"a,b\nc,d\n"e",f\n', ["a.csv:2: ", "never closes"]),
        ("a.csv", 'prompt,completion\n"a \\"b\\"",c\n', ["a.csv:2: ", "double the quotes"]),
        ("a.csv", "prompt,completion\na,b\nc\n", ["a.csv:3: ", '"completion" is missing']),
        ("a.csv", "prompt,prompt,completion\na,b,c\n", ["a.csv:2: ", "more than one key"]),
        ("a.csv", "body,kind\na,text\nb,text\n", ["a.csv:2: ", '"body", "kind"', "--text-key"]),
        ("a.csv", "prompt,completion\n", ["holds no rows"]),
        ("a.csv", "text,n\na" + "," * 20000, ["a.csv:2: ", "16384 cells"]),
        ("a.csv", b"text\ncaf\xe9\n", ["a.csv:2: ", "--encoding windows-1252"]),
        ("a.tsv", 'prompt\tcompletion\n"a\tb\nc"\td\n', ["a.tsv:2: ", "or 2 rows", "as CSV"]),
        ("a.tar", b"a".ljust(257, b"\0") + b"ustar", ["tar archive"]),
        ("a.jsonl", '{"text": ' + "[" * 100000, ["a.jsonl:1: ", "nested"]),
        ("a.jsonl", '{"prompt": "a", "chosen": "b", "rejected": "c"}', ["--completion-key chosen"]),
        ("a.jsonl", json.dumps({"prompt": "a", "chosen": CHAT, "rejected": CHAT}), ["--text-key chosen"]),
        ("a.jsonl", '{"input": {}, "preferred_output": []}', ["--prompt-key input.messages"]),
        ("a.jsonl", json.dumps(CHAT), ["a.jsonl:1: ", "a single message"]),
        ("a.json", json.dumps({"dialog": CHAT}), ["--text-key dialog"]),
        ("a.json", json.dumps({"data": PAIRS}), ['wrapped in "data"']),
        ("a.json", '{"instruction": "a", "instances": [{"output": "b"}, {"output": "c"}]}', ["several"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_ambiguous_is_refused(model, tmp_path, name, content, parts):
    message = refusal("finetune", model=model, data=write(tmp_path / name, content), dry_run=True)
    assert all(part in message for part in parts), message


def test_a_folder_that_is_ambiguous_is_refused(model, tmp_path):
    write(tmp_path / "train.xlsx", "PK")
    assert "found train.xlsx" in refusal("finetune", model=model, data=tmp_path, dry_run=True)
    write_rows(tmp_path / "train-00.jsonl", PAIRS)
    write_rows(tmp_path / "test.jsonl", PAIRS)
    assert "held-out data (test.jsonl)" in refusal("finetune", model=model, data=tmp_path, dry_run=True)


def test_data_that_would_be_read_twice_or_lost_is_not_passed_over(model, tmp_path):
    (tmp_path / "v1").mkdir()
    rows = write_rows(tmp_path / "v1/a.jsonl", PAIRS)
    (tmp_path / "latest").symlink_to("v1")
    (tmp_path / "v1/up").symlink_to("..")
    assert ids_in(model, tmp_path) == ids_in(model, rows)
    copy = write(tmp_path / "v1/a.csv.gz", gzip.compress(as_table(PAIRS).encode()))
    assert "a.jsonl are both read" in lathe("score", model=model, input=tmp_path).stderr
    assert "only the last --input counts" in lathe("score", "--input", copy, model=model, input=rows).stderr
    assert "only the last" not in lathe("score", "--input", copy, rows, model=model).stderr


def test_a_footer_is_pointed_out(model, tmp_path):
    table = write(tmp_path / "a.csv", "text,n\na,1\nb,2\nTotal: 3\n")
    assert "a.csv:4: this row has fewer cells" in lathe("score", model=model, input=table).stderr


def test_empty_cells_are_pointed_out(model, tmp_path):
    table = write(tmp_path / "a.csv", "prompt,completion\na,b\n,c\nd,\n")
    log = lathe("finetune", model=model, data=table, dry_run=True).stderr
    assert "prompt is blank (line 3)" in log and "answer is blank (line 4)" in log


@pytest.mark.parametrize("name", ["a.txt", "unnamed"])
def test_text_that_starts_like_a_table_stays_text(model, tmp_path, name):
    done = lathe("finetune", model=model, data=write(tmp_path / name, "question,answer\nc,d\n"), dry_run=True)
    assert "data: text rows" in done.stdout and "name it .csv" in done.stderr


def test_self_instruct_rows_train_as_alpaca_rows(model, tmp_path):
    instance = {"input": "1 2", "output": "3"}
    nested = write_rows(tmp_path / "a.jsonl", [{"instruction": "Add", "instances": [instance]}])
    flat = write_rows(tmp_path / "b.jsonl", [{"instruction": "Add"} | instance])
    reports = [lathe("finetune", model=model, data=path, dry_run=True).stdout for path in (nested, flat)]
    assert reports[0] == reports[1] and "1 2" in reports[0]
    assert (
        'under "instances" are not read'
        in lathe("generate", model=model, input=nested, max_new_tokens=1).stderr
    )


def test_chat_shapes_of_other_tools(model, tmp_path):
    def parts(kind):
        return [turn | {"content": [{"type": kind, "text": turn["content"]}]} for turn in CHAT]

    rows = [
        {"messages": CHAT},
        {"messages": parts("text")},
        {"messages": [turn | {"type": "message"} for turn in parts("input_text")]},
        {"messages": [CHAT[0], {"role": "assistant", "content": None, "refusal": "42"}]},
        {"messages": {key: [turn[key] for turn in CHAT] for key in CHAT[0]}},
        {"messages": json.dumps(CHAT)},
        {"messages": str([turn | {"name": None, "seen": True} for turn in CHAT])},
        {"messages": str(np.array([turn | {"tags": np.array(["a", "b"], object)} for turn in CHAT]))},
    ]
    ids = ids_in(model, write_rows(tmp_path / "a.jsonl", rows))
    assert ids == ids[:1] * len(rows)
    halves = as_table([{"prompt": CHAT[:1], "completion": CHAT[1:]}])
    assert ids_in(model, write(tmp_path / "a.csv", halves)) == ids[:1]

    call = {"name": "f", "arguments": '{"n": 1}'}
    calls = [
        [{"role": "assistant", "tool_calls": [{"function": call}]}, {"role": "tool", "content": "2"}],
        [{"role": "assistant", "function_call": call}, {"role": "function", "name": "f", "content": "2"}],
        [call | {"type": "function_call", "call_id": "c"}, {"type": "function_call_output", "output": "2"}],
    ]
    roles = ["system", "developer", "Developer"]
    rows = [
        {"messages": [{"role": r, "content": "s"}, *turns]} for r, turns in zip(roles, calls, strict=True)
    ]
    ids = ids_in(model, write_rows(tmp_path / "b.jsonl", rows))
    assert ids == ids[:1] * 3
    assert b'[assistant]{"name":"f","arguments":{"n":1}}' in bytes(i for i in ids[0] if i < 256)


def test_bad_answers_of_unpaired_preferences_are_pointed_out(model, tmp_path):
    rows = [pair | {"label": index != 1} for index, pair in enumerate(PAIRS)]
    done = lathe("finetune", model=model, data=write(tmp_path / "a.csv", as_table(rows)), dry_run=True)
    assert "1 of 3 rows whose label is false (line 3)" in done.stderr


def refusal_and_peak_mib(model, path, chunks=()):
    line = command_line("finetune", model=model, data=path, prompt_key="prompt", dry_run=True, threads=1)
    with subprocess.Popen(line, stdin=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0) as job:
        peak = 0
        try:
            for chunk in chunks:
                job.stdin.write(chunk)
                status = Path(f"/proc/{job.pid}/status").read_text().partition("VmHWM:")[2]
                peak = max(peak, int(status.split()[0]) // 1024 if status else 0)
        except BrokenPipeError:
            pass
        job.stdin.close()
        message = job.stderr.read().decode()
    assert job.returncode == 2, message
    return message, peak


@pytest.mark.parametrize("unit", [b"a", b"\n", b'{"text":"a"}\n'])
def test_a_gzip_bomb_is_refused(model, tmp_path, unit):
    member = gzip.compress(unit * (2**22 // len(unit)))
    message = refusal("finetune", model=model, data=write(tmp_path / "a.gz", member * 256), dry_run=True)
    assert "over 300 times its size" in message


@pytest.mark.parametrize(
    "start", [b'{"prompt": "a", "completion": "b"}\n{"prompt": "', b"prompt,completion\n"]
)
def test_an_endless_row_is_refused_in_bounded_memory(model, start):
    message, peak = refusal_and_peak_mib(model, "/dev/stdin", [start, *[b"a" * 2**20] * 512])
    assert "/dev/stdin:2: this row is longer than 128" in message
    assert 100 < peak < 400


def test_the_data_has_the_identity_that_older_checkpoints_hold(model, tmp_path):
    rows = [{"prompt": f"{i} squared", "completion": str(i * i)} for i in range(50)]
    data = write_rows(tmp_path / "a.jsonl", rows)
    flags = {"val_split": 0.2, "seed": 3, "steps": 4, "stop_after": 2, "status": 75}
    lathe("finetune", model=model, data=data, out=tmp_path / "out", **flags)
    assert '"137081c000fb99ae"' in next(tmp_path.glob("out/checkpoints/*/checkpoint.json")).read_text()


def test_an_end_of_turn_that_was_never_learnt_is_pointed_out(tmp_path):
    model = save_random(tmp_path)
    data = write_rows(tmp_path / "a.jsonl", PAIRS)
    assert "never learnt" not in lathe("finetune", model=model, data=data, dry_run=True).stderr
    weights = load_file(model / "model.safetensors")
    weights["lm_head.weight"][END:] = weights["lm_head.weight"][END]
    save_file(weights, model / "model.safetensors")
    message = lathe("finetune", model=model, data=data, dry_run=True).stderr
    assert "never learnt the token <end>" in message and "--method full" in message


# Key flags, and the number of rows.
EXAMPLE_FILES = {
    "gsm8k-train.jsonl": ({}, 7473),
    "self-instruct-seed_tasks.jsonl": ({}, 175),
    "fastchat-dummy_conversation.json": ({}, 500),
    "banking77-train.csv": ({"prompt_key": "text", "completion_key": "category"}, 10003),
    "mistral-tool-call-sample.json": ({}, 1),
}


def read_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            return list(csv.DictReader(file))
        rows = rows_of(file.read()) if path.suffix == ".jsonl" else json.load(file)
    return rows if isinstance(rows, list) else [rows]


def first_step(out, command, paths, **flags):
    """The loss, the hash of all the data that a checkpoint holds, and the counts."""
    flags |= {"steps": 2, "stop_after": 1, "batch": 2, "status": 75}
    shutil.rmtree(out, ignore_errors=True)
    log = lathe(command, "--data", *paths, out=out, **flags).stderr
    identity = re.search(
        r'training data\]": "(\w+)"', next(out.glob("checkpoints/*/checkpoint.json")).read_text()
    )
    return metrics_of(out)[0]["loss"], identity[1], re.search(r"data: .*", log)[0]


@pytest.mark.long
@pytest.mark.parametrize("name", EXAMPLE_FILES)
def test_published_examples_train_however_they_are_saved(model, tmp_path, name):
    keys, count = EXAMPLE_FILES[name]
    flags = keys | {"model": model, "max_length": 8192}
    original = first_step(tmp_path / "out", "finetune", [shared_data(name)], **flags)
    assert f" {count:,} examples" in original[2] and "0 cut at 8192 tokens, 0 dropped" in original[2]
    for paths in rows_saved_again(tmp_path, read_rows(shared_data(name))):
        assert first_step(tmp_path / "out", "finetune", paths, **flags) == original, paths


@pytest.mark.long
@pytest.mark.parametrize("name", ["tinyshakespeare.txt", "wikitext2-valid.txt", "botchan.txt"])
def test_published_texts_train_however_they_are_saved(model, tmp_path, name):
    saved = list(text_saved_again(tmp_path, shared_data(name).read_text("utf-8-sig"), ".txt"))
    for command, flags in (("pretrain", {"seq": 64}), ("finetune", {"max_length": 64})):
        original = first_step(tmp_path / "out", command, [shared_data(name)], model=model, **flags)
        for path in saved:
            assert first_step(tmp_path / "out", command, [path], model=model, **flags) == original, path


@pytest.mark.long
def test_published_prompts_are_sampled_however_they_are_saved(model, tmp_path):
    def samples(paths):
        flags = {"model": model, "prompt_key": "turns.0", "max_new_tokens": 2, "json": True}
        return rows_of(lathe("generate", "--input", *paths, **flags).stdout)

    source = shared_data("mt_bench-question.jsonl")
    original = samples([source])
    assert len(original) == 80
    for paths in rows_saved_again(tmp_path, read_rows(source)):
        assert samples(paths) == original, paths
