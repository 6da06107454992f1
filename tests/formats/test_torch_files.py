"""Files that torch.save() wrote, as the weights of a Hugging Face folder."""

import argparse
import json
import pickle
import shutil
import zipfile

import pytest
import torch
from program import lathe, refusal
from safetensors.torch import load_file
from scoring import assert_scores_like
from tiny_models import load


@pytest.fixture
def folder(tiny, tmp_path):
    """A model's folder without its weights."""
    return shutil.copytree(tiny("llama"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.fixture
def tensors(tiny):
    return load_file(tiny("llama") / "model.safetensors")


def assert_holds(folder, tensors):
    lathe("export", model=folder, out=folder / "out", dtype=None)
    torch.testing.assert_close(load_file(folder / "out/model.safetensors"), tensors, rtol=0, atol=0)


def refusal_of(folder):
    message = refusal("generate", model=folder, prompt="a")
    assert "pytorch_model" in message
    return message.replace(str(folder), "")


def repack(path, change=lambda name, data: data, **options):
    with zipfile.ZipFile(path) as archive:
        entries = {name: change(name.split("/", 1)[1], archive.read(name)) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", **options) as archive:
        for name, data in entries.items():
            if data is not None:
                archive.writestr(name, data)


def in_one_storage(tensors):
    flat = torch.cat([tensor.flatten() for tensor in tensors.values()])
    parts = flat.split([tensor.numel() for tensor in tensors.values()])
    return {name: part.view_as(tensors[name]) for name, part in zip(tensors, parts, strict=True)}


def each(change):
    return lambda tensors: {name: change(tensor) for name, tensor in tensors.items()}


FORMS = {
    "shared": in_one_storage,
    "by-columns": each(lambda tensor: tensor.t().contiguous().t()),
    "every-other": each(lambda tensor: torch.stack([-tensor, tensor], -1)[..., 1]),
    "parameters": each(torch.nn.Parameter),
    "extras": lambda tensors: (
        tensors | {"notes": [1.5, None, 2**70, b"x", {"a"}, torch.Size([2]), torch.half]}
    ),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.bfloat16, {"pickle_protocol": 5}),
        (torch.float16, {"_use_new_zipfile_serialization": False}),
    ],
    ids=["zip", "protocol-5", "stream"],
)
def test_every_value_is_read(folder, tensors, form, dtype, options):
    tensors = {name: tensor.to(dtype) for name, tensor in tensors.items()}
    torch.save(FORMS[form](tensors), folder / "pytorch_model.bin", **options)
    assert_holds(folder, tensors)


@pytest.mark.parametrize("name", ["llama-tied", "gpt2"])
def test_a_state_dict_scores_as_in_transformers(tiny, tmp_path, name):
    model = load(tiny(name))
    state = model.state_dict()
    state.update(FORMS["by-columns"]({key: value for key, value in state.items() if "mlp" in key}))
    torch.save(state, tmp_path / "pytorch_model.bin")
    shutil.copy(tiny(name) / "config.json", tmp_path)
    assert_scores_like(model, model=tmp_path)


def test_zip64(folder, tensors, monkeypatch):
    torch.save(tensors, folder / "pytorch_model.bin")
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 1000)
    repack(folder / "pytorch_model.bin")
    assert b"PK\6\6" in (folder / "pytorch_model.bin").read_bytes()
    assert_holds(folder, tensors)


def test_entries_may_lie_past_4_gib(folder, tensors):
    torch.save(tensors, folder / "small.bin")
    with zipfile.ZipFile(folder / "small.bin") as small, (folder / "pytorch_model.bin").open("wb") as file:
        file.write(b"PK\3\4")
        file.seek(2**32 + 64)  # a hole, which takes no room on the disk
        with zipfile.ZipFile(file, "w") as archive:
            for name in small.namelist():
                archive.writestr(name, small.read(name))
    assert_holds(folder, tensors)


def test_shards_stay_inside_the_folder(folder, tensors):
    shard_of = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        torch.save({name: tensors[name] for name in tensors if shard_of[name] == shard}, folder / shard)
    index = folder / "pytorch_model.bin.index.json"
    index.write_text(json.dumps({"weight_map": shard_of}))
    assert_holds(folder, tensors)
    index.write_text(json.dumps({"weight_map": {name: f"../model/{shard_of[name]}" for name in tensors}}))
    assert "inside the model's folder" in refusal_of(folder)


def test_safetensors_are_preferred(tiny, folder, tensors):
    (folder / "pytorch_model.bin").write_text("not read")
    shutil.copy(tiny("llama") / "model.safetensors", folder)
    assert_holds(folder, tensors)


class WritesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("protocol", [2, 4])
def test_other_objects_are_refused_by_name(folder, tensors, protocol):
    others = {
        "io.open": WritesAFile(folder / "written"),
        "argparse.Namespace": argparse.Namespace(),
        "torch.nn.modules.linear.Linear": torch.nn.Linear(1, 1),
        "_rebuild_sparse_tensor": torch.eye(2).to_sparse(),
    }
    for name, other in others.items():
        torch.save(tensors | {"other": other}, folder / "pytorch_model.bin", pickle_protocol=protocol)
        assert name in refusal_of(folder)
    assert not (folder / "written").exists()


def with_pickle(data):
    return lambda path: repack(path, lambda name, old: data if name == "data.pkl" else old)


def doubling(depth):
    value = []
    for _ in range(depth):
        value = [value, value]
    return pickle.dumps(value)


def with_first_storage(change):
    return lambda path: repack(path, lambda name, data: change(data) if name == "data/0" else data)


def overwriting(signature, offset, data):
    """Overwrites a field of the first ZIP record with that signature."""

    def spoil(path):
        whole = path.read_bytes()
        at = whole.index(signature) + offset
        path.write_bytes(whole[:at] + data + whole[at + len(data) :])

    return spoil


def cut_stream(path):
    torch.save(torch.load(path), path, _use_new_zipfile_serialization=False)
    path.write_bytes(path.read_bytes()[:-1])


DAMAGE = {
    "cut": (lambda path: path.write_bytes(path.read_bytes()[:-200]), "incomplete"),
    "cut-end-record": (lambda path: path.write_bytes(path.read_bytes()[:-1]), "incomplete"),
    "entry-size": (overwriting(b"PK\1\2", 20, b"\0\0\0\x7f" * 2), "ZIP directory does not fit"),
    "entry-offset": (overwriting(b"PK\1\2", 42, b"\1"), "ZIP directory does not fit"),
    "cut-stream": (cut_stream, "incomplete"),
    "empty": (lambda path: path.write_text(""), "torch.save()"),
    "pointer": (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
    "compressed": (lambda path: repack(path, compression=zipfile.ZIP_DEFLATED), "compressed"),
    "short-storage": (with_first_storage(lambda data: data[:-1]), "reaches outside"),
    "no-storage": (with_first_storage(lambda data: None), "lacks the data"),
    "expanded": (lambda path: torch.save({"a": torch.ones(1).expand(2**20, 2**20)}, path), "contiguous()"),
    "negated": (lambda path: torch.save({"a": torch.ones(2)._neg_view()}, path), "clone()"),
    "no-stop": (with_pickle(b"\x80\x02}"), "ends early"),
    "deep": (with_pickle(b")" + b"\x85" * 200_000 + b"."), "limit"),
    "cycle": (with_pickle(b"]q\0h\0a."), "limit"),
    "doubling": (with_pickle(doubling(30)), "limit"),
    "long": (with_pickle(b"(" * 2**21 + b"N."), "limit"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_named(folder, tensors, damage):
    spoil, cause = DAMAGE[damage]
    torch.save(tensors, folder / "pytorch_model.bin")
    spoil(folder / "pytorch_model.bin")
    assert cause in refusal_of(folder)
