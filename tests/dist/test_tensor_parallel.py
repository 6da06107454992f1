"""What is particular to training on tensor ranks. test_model_parallel.py has every mesh."""

import sys

import pytest
from launching import mpirun, run
from program import PEAK_OF_CHILD, command_line, lathe, metrics_of, write_rows

pytestmark = pytest.mark.needs("mpirun")

SHAPE = {"layers": 2, "hidden": 64, "heads": 4, "kv_heads": 1, "init_std": 0.1, "seq": 31, "steps": 3}


def results_in(out):
    return [row[key] for key in ("loss", "grad_norm", "val_loss") for row in metrics_of(out, key)]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    file = tmp_path_factory.mktemp("text") / "text.txt"
    file.write_text("".join(f"Turn {i} of the handle.\n" for i in range(200)))
    return file


@pytest.fixture(scope="module")
def alone(text, tmp_path_factory):
    out = tmp_path_factory.mktemp("alone")
    lathe("pretrain", data=text, out=out, dropout=0.1, attention_dropout=0.1, **SHAPE)
    return out


@pytest.mark.parametrize("zero", [pytest.param(0, marks=pytest.mark.long), 2])
def test_a_new_model_with_a_shared_kv_head_trains_like_one_rank(zero, text, alone, tmp_path):
    """ZeRO's shards cut through the rows that the tensor ranks share."""
    flags = {"dropout": 0.1, "attention_dropout": 0.1, "tensor_parallel": 2, "zero": zero}
    run(mpirun(6) + command_line("pretrain", data=text, out=tmp_path, **flags, **SHAPE))
    assert results_in(tmp_path) == pytest.approx(results_in(alone), abs=1e-4)


@pytest.mark.long
@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("finetune", {"lora_dropout": 0.1, "recompute": "blocks"}),
        ("finetune", {"train_embeddings": True}),
        ("finetune", {"add_tokens": "ab"}),
        ("dpo", {}),
        ("dpo", {"method": "full"}),
        ("kto", {}),
    ],
    ids=str,
)
def test_tensor_ranks_tune_like_one_rank(command, flags, alone, tmp_path):
    rows = {
        "finetune": [{"prompt": "a" * i, "completion": "ab" * i} for i in range(1, 9)],
        "dpo": [{"prompt": "a" * i, "chosen": "b" * i, "rejected": "c" * (9 - i)} for i in range(1, 9)],
        "kto": [{"prompt": "a" * i, "completion": "bc"[i % 2] * i, "label": i % 2 > 0} for i in range(1, 9)],
    }
    data = write_rows(tmp_path / "rows.jsonl", rows[command])
    flags = {"model": alone, "data": data, "batch": 4, "steps": 3, "lr": 1e-3} | flags
    for ranks, tensor in ((1, 1), (4, 2)):
        run(mpirun(ranks) + command_line(command, out=tmp_path / str(ranks), tensor_parallel=tensor, **flags))
    assert results_in(tmp_path / "4") == pytest.approx(results_in(tmp_path / "1"), rel=1e-4, abs=1e-4)


@pytest.mark.long
def test_what_cannot_be_split_is_refused_by_name(text, alone, tmp_path):
    absent = tmp_path / "absent"  # the refusal comes before it is looked for
    for command, flags, name in [
        ("pretrain", {"data": text, "arch": "lstm", "hidden": 16}, "an LSTM"),
        ("finetune", {"data": absent, "model": alone, "method": "adapter"}, "LLaMA-Adapter cannot"),
        ("distill", {"data": absent, "model": alone, "teacher": absent}, "distill cannot"),
    ]:
        line = command_line(command, out=tmp_path / command, tensor_parallel=2, **flags)
        assert run(mpirun(2) + line, 2).stderr.count(name) == 1


@pytest.mark.long
def test_four_tensor_ranks_each_take_under_30_percent_of_the_memory(text, tmp_path):
    def peak(ranks):
        """The largest resident size of any process, with MPI, the activations and the final save."""
        shape = {"layers": 8, "hidden": 1024, "seq": 64, "batch": 2, "steps": 2, "tensor_parallel": ranks}
        line = command_line("pretrain", data=text, out=tmp_path / str(ranks), **shape)
        meter = [sys.executable, "-Sc", PEAK_OF_CHILD, "/usr/bin/env"]
        return int(run([*meter, *mpirun(ranks), *line]).stdout.split()[-1])

    share = peak(4) / peak(1)
    print(f"a rank takes {share:.1%}")
    assert share <= 0.3
