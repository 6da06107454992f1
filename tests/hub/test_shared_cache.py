"""Lathe and huggingface_hub against one mock hub, with one cache."""

import hashlib
import http.server
import json
import os
import random
import threading
import urllib.parse

import datasets
import huggingface_hub
import pytest
from program import lathe, refusal

COMMIT = "c" * 40
CARD = "---\nconfigs:\n- config_name: en\n  data_dir: en\n- config_name: fr\n  data_dir: fr\n---\n"
ROWS = {"README.md": CARD.encode()} | {
    f"{language}/{split}-{shard}.jsonl": f'{{"text": "{language} {split} {shard}"}}\n'.encode()
    for language in ("en", "fr")
    for split in ("train", "test")
    for shard in range(2)
}


def entry_of(path, data):
    """Rows and weights are in Git LFS."""
    entry = {"type": "file", "path": path, "size": len(data)}
    entry["oid"] = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
    if path.endswith((".jsonl", ".safetensors")):
        entry["lfs"] = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
    return entry


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        url = urllib.parse.urlsplit(self.path)
        files = self.server.rows if "/datasets/" in url.path else self.server.model
        if "/resolve/" in url.path:
            return self.send_file(files, url.path.partition("/resolve/")[2].partition("/")[2])
        entries = [entry_of(*file) for file in files.items()]
        if "/tree/" not in url.path:
            info = {"id": "owner/name", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            return self.send(200, json.dumps(info).encode(), {})
        end = int(urllib.parse.parse_qs(url.query).get("cursor", ["0"])[0]) + 4
        link = {"Link": f'<{self.server.url}{url.path}?recursive=true&cursor={end}>; rel="next"'}
        return self.send(200, json.dumps(entries[end - 4 : end]).encode(), link if end < len(entries) else {})

    do_HEAD = do_GET

    def send_file(self, files, name):
        if name not in files:
            return self.send(404, b"", {"X-Error-Code": "EntryNotFound"})
        if self.command == "GET":
            self.server.downloads.append(name)
        entry = entry_of(name, files[name])
        return self.send(200, files[name], {"ETag": f'"{entry.get("lfs", entry)["oid"]}"'})

    def send(self, status, body, headers):
        self.send_response(status)
        for header in (headers | {"X-Repo-Commit": COMMIT, "Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *message):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.downloads = f"http://127.0.0.1:{server.server_port}", []
        server.rows = ROWS
        server.options = {"endpoint": server.url, "cache_dir": tmp_path / "home/hub", "token": False}
        for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_"))]:
            monkeypatch.delenv(name)
        for name, value in {"HF_HOME": tmp_path / "home", "HF_ENDPOINT": server.url, "no_proxy": "*"}.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def texts_of(path, tmp_path, name="owner/rows"):
    prefix = tmp_path / "corpus"
    uri = f"hf://datasets/{name}/{path}"
    lathe("corpus", "build", input=uri, tokenizer="bytes", out=prefix, overwrite=True, no_eod=True)
    shown = lathe("corpus", "show", prefix, tokenizer="bytes", count=99, json=True).stdout
    return [json.loads(row)["text"] for row in shown.splitlines()]


def test_huggingface_hub_reads_the_dataset_that_lathe_fetched(hub, tmp_path):
    assert texts_of("fr", tmp_path) == ["fr train 0", "fr train 1"]
    assert hub.downloads == ["README.md", "fr/train-0.jsonl", "fr/train-1.jsonl"]
    options = hub.options | {"repo_type": "dataset"}
    huggingface_hub.snapshot_download(
        "owner/rows", allow_patterns="fr/train*", local_files_only=True, **options
    )
    huggingface_hub.snapshot_download("owner/rows", **options)
    assert sorted(hub.downloads) == sorted(ROWS)
    cache = huggingface_hub.scan_cache_dir(hub.options["cache_dir"])
    assert not cache.warnings
    assert [(repo.repo_type, repo.nb_files, list(repo.refs)) for repo in cache.repos] == [
        ("dataset", len(ROWS), ["main"])
    ]


def test_lathe_reads_offline_the_dataset_that_huggingface_hub_fetched(hub, tmp_path, monkeypatch):
    patterns = ["README.md", "en/*", "fr/train-0*"]
    huggingface_hub.snapshot_download(
        "owner/rows", repo_type="dataset", allow_patterns=patterns, **hub.options
    )
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert texts_of("en/test", tmp_path) == ["en test 0", "en test 1"]
    part = {"input": "hf://datasets/owner/rows/fr", "tokenizer": "bytes", "out": tmp_path / "part"}
    assert "lacks fr/train-1.jsonl" in refusal("corpus", "build", **part)


def random_layout(rng):
    folders = [
        "",
        "",
        "",
        "data/",
        "train/",
        "en/",
        "my_test/",
        "a/dev2/",
        "pretrain/",
        ".old/",
        "__pycache__/",
    ]
    names = [
        "train",
        "a_train",
        "training-1",
        "contest",
        "eval",
        "x.val",
        "valid_9",
        "rows",
        "Train",
        ".train",
    ]
    names += ["train-00000-of-00002", "train-00001-of-00002-ab", "other_one-00000-of-00001"]
    paths = ["rows", *(rng.choice(folders) + rng.choice(names) for _ in range(rng.randrange(6)))]
    return {f"{path}.jsonl": json.dumps({"text": f"{path}.jsonl"}).encode() for path in paths}


def test_each_split_holds_the_files_that_datasets_gives_it(hub, tmp_path):
    rng = random.Random(1)
    for case in range(30):
        hub.rows, folder = random_layout(rng), tmp_path / str(case)
        for name, data in hub.rows.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        patterns = datasets.data_files.get_data_patterns(str(folder))
        for split, files in datasets.data_files.DataFilesDict.from_patterns(patterns, str(folder)).items():
            expected = {os.path.relpath(file, folder) for file in files}
            assert set(texts_of(split, tmp_path, f"owner/case{case}")) == expected, (split, list(hub.rows))


def test_an_adapter_in_a_subfolder_and_its_base_come_through_one_cache(hub, tmp_path, monkeypatch):
    text, base = tmp_path / "text.txt", tmp_path / "base"
    text.write_text("Round and round the handle goes.\n" * 20)
    lathe("pretrain", data=text, out=base, steps=1, layers=1, hidden=64, heads=2, seq=31)
    lathe("finetune", model=base, data=text, out=base / "checkpoint-10", steps=2, lr=0.1, max_length=31)
    files = [*base.glob("*.*"), *base.glob("checkpoint-10/*.*")]
    hub.model = {str(file.relative_to(base)): file.read_bytes() for file in files}
    greedy = {"prompt": "Round", "temperature": 0, "max_new_tokens": 4, "json": True}
    expected = lathe("generate", model=base, adapter=base / "checkpoint-10", **greedy).stdout

    huggingface_hub.snapshot_download("owner/model", ignore_patterns="checkpoint-10/*", **hub.options)
    hub.downloads.clear()
    for offline in "01":
        monkeypatch.setenv("HF_HUB_OFFLINE", offline)
        done = lathe("generate", model="owner/model", adapter="owner/model/checkpoint-10", **greedy)
        assert done.stdout == expected
        assert "warning" not in done.stderr
    assert all(name.startswith("checkpoint-10/") for name in hub.downloads)
    options = hub.options | {"subfolder": "checkpoint-10", "local_files_only": True}
    huggingface_hub.hf_hub_download("owner/model", "adapter_model.safetensors", **options)
