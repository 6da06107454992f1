"""Pretraining on corpora, and what a run shows to TensorBoard."""

import json
import shutil
import xml.etree.ElementTree

import pytest
from launching import mpirun, run
from megatron_launch import write_corpus
from program import command_line, lathe, metrics_of, write_rows
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

RUN = {"layers": 1, "hidden": 32, "heads": 2, "seq": 16, "batch": 8, "steps": 6}


def corpus_of(folder, name, rows):
    folder.mkdir(exist_ok=True)
    file = write_rows(folder / f"{name}.jsonl", [{"text": f"{name} number {i}"} for i in range(rows)])
    lathe("corpus", "build", file, tokenizer="bytes", out=folder / name)
    return file


def losses_of(out, key="loss"):
    return [row[key] for row in metrics_of(out, key)]


def test_a_corpus_trains_as_the_rows_it_was_built_from(tmp_path):
    rows = corpus_of(tmp_path, "web", 30)
    for data, out in ((rows, "of-rows"), (tmp_path / "web", "of-corpus")):
        lathe("pretrain", data=data, val_split=0.1, out=tmp_path / out, **RUN)
    for key in ("loss", "val_loss"):
        assert losses_of(tmp_path / "of-corpus", key) == losses_of(tmp_path / "of-rows", key) != []


def test_a_preset_grows_to_the_ids_of_a_corpus(tmp_path):
    corpus = write_corpus(tmp_path / "corpus", ids=[0, 1999])
    lathe("pretrain", data=corpus, shape="llama-tiny", seq=8, batch=1, steps=1, out=tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["vocab_size"] == 2000


@pytest.mark.needs("mpirun")
def test_eight_ranks_with_their_own_read_only_copies_need_no_index_cache(tmp_path):
    for name, rows in (("web", 60), ("code", 9)):
        corpus_of(tmp_path / "data", name, rows)
    copies = [shutil.copytree(tmp_path / "data", tmp_path / f"node{rank}") for rank in range(8)]
    for copy in copies:
        copy.chmod(0o555)

    def state_of_the_data():  # root may write in a read-only folder, so look for that too
        return {path: path.stat().st_mtime_ns for copy in copies for path in (copy, *copy.iterdir())}

    def launch(out):
        return command_line(
            "pretrain", "--data", 2, "web", 1, "code", split="8,1,1", out=tmp_path / out, **RUN
        )

    before = state_of_the_data()
    # Each rank works in its own folder, and the first is the last to arrive.
    own_folder = 'r=$OMPI_COMM_WORLD_RANK; [ $r != 0 ] || sleep 0.3; cd "node$r" && exec "$@"'
    for out in ("cold", "warm"):
        run([*mpirun(8), "sh", "-c", own_folder, "sh", *launch(out)], cwd=tmp_path)
    run(launch("alone"), cwd=tmp_path / "data")
    assert state_of_the_data() == before
    for key, count in (("loss", 6), ("val_loss", 2), ("test_loss", 1)):
        assert losses_of(tmp_path / "cold", key) == losses_of(tmp_path / "warm", key)
        assert losses_of(tmp_path / "cold", key) == pytest.approx(
            losses_of(tmp_path / "alone", key), abs=1e-4
        )
        assert len(losses_of(tmp_path / "cold", key)) == count


def test_tensorboard_shows_each_step_once_after_a_resume(tmp_path):
    flags = RUN | {
        "data": corpus_of(tmp_path, "web", 30),
        "val_split": 0.1,
        "val_every": 2,
        "out": tmp_path / "out",
    }
    lathe("pretrain", status=75, stop_after=4, **flags)
    watcher = EventAccumulator(str(flags["out"])).Reload()
    assert len(watcher.Scalars("loss")) == 4
    lathe("pretrain", **flags)
    for board in (watcher.Reload(), EventAccumulator(str(flags["out"])).Reload()):
        for key, steps in (("loss", [1, 2, 3, 4, 5, 6]), ("val_loss", [0, 2, 4, 6])):
            assert [event.step for event in board.Scalars(key)] == steps
            assert [event.value for event in board.Scalars(key)] == pytest.approx(
                losses_of(flags["out"], key)
            )
    lines = xml.etree.ElementTree.parse(flags["out"] / "loss.svg").findall("{*}polyline")
    assert [len(line.get("points").split()) for line in lines] == [6, 4]
