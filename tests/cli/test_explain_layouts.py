"""What `lathe explain` says of ranks that are not there, and how layouts are refused."""

import re

import pytest
from launching import mpirun, run
from program import command_line, lathe, refusal, rows_of

TINY = {"shape": "llama-tiny", "seq": 64}
WIDTH, GIB = 128, 2**30


def explain(*words, **flags):
    return rows_of(lathe("explain", *words, json=True, **flags).stdout)[0]


def test_memory_traffic_and_bubble_of_a_layout():
    flags = TINY | {"batch": 14, "max_tokens": 64, "recompute": "none"}
    whole = explain(**flags)["memory"]
    layout = explain(ranks=8, tensor_parallel=2, pipeline_parallel=2, zero=0, **flags)["layout"]
    assert (layout["data_parallel"], layout["micro_batches"], layout["bubble"]) == (2, 7, 1 / 8)
    first, last = layout["stages"]
    assert first["layers"] + last["layers"] == 2
    # Both stages hold the tied embedding, and both tensor ranks hold the norms.
    held = first["memory"]["optimizer"] + last["memory"]["optimizer"]
    assert held == pytest.approx((whole["optimizer"] + 8 * 1024 * WIDTH) / 2, rel=0.01)
    # A rank sends its half of each micro-batch's rows to the next stage, and the embedding's gradient once.
    # It sends half of the rows to the other tensor rank 8 times in a layer, and twice for the embedding.
    half_of_rows = 7 * 32 * WIDTH * 4
    assert first["traffic"]["pipeline"] == pytest.approx(half_of_rows + 4 * 512 * WIDTH, rel=0.01)
    assert first["traffic"]["tensor"] >= (8 * first["layers"] + 2) * half_of_rows
    assert (
        first["traffic"]["tensor"] <= (10 * first["layers"] + 2) * half_of_rows
    )  # if backward gathers again
    assert first["traffic"]["data"] == pytest.approx(first["memory"]["gradients"], rel=0.01)


def test_a_decoding_rank_holds_its_own_heads():
    one, two = (explain("--for", "decode", tensor_parallel=size, **TINY)["memory"] for size in (1, 2))
    assert two["kv_cache"] * 2 == one["kv_cache"]
    assert two["frozen_weights"] == pytest.approx(one["frozen_weights"] / 2, rel=0.02)
    enough = (one["total"] + two["total"]) / 2 / 0.95 / GIB
    assert explain("--for", "decode", device_memory=enough, **TINY)["tensor_parallel"] == 2


def test_a_proposal_fits_and_is_what_its_flags_give():
    flags = TINY | {"ranks": 4, "batch": 64, "device": "cuda", "dtype": "bf16"}
    ample = explain(device_memory=1, **flags)["layout"]
    less = max(stage["memory"]["total"] for stage in ample["stages"]) * 0.9 / GIB
    plan = explain(device_memory=less, **flags)
    assert plan["fits"] and plan["memory"]["total"] <= less * GIB
    efficiencies = [layout["estimated_efficiency"] for layout in plan["proposals"]]
    assert efficiencies == sorted(efficiencies, reverse=True)
    assert 0 < efficiencies[0] <= ample["estimated_efficiency"] <= 1
    assert explain(*plan["layout"]["flags"].split(), device_memory=less, **flags)["layout"] == plan["layout"]
    assert "No layout fits" in lathe("explain", device_memory=0.001, **flags).stdout


@pytest.mark.parametrize(
    ("flags", "nearest"),
    [
        ({"tensor_parallel": 8}, "--tensor-parallel 4 on 8 ranks"),
        ({"pipeline_parallel": 8}, "--tensor-parallel 4 --pipeline-parallel 2 on 8 ranks"),
        ({"tensor_parallel": 4, "ranks": 6}, "--tensor-parallel 2 on 6 ranks"),
    ],
)
def test_a_layout_that_cannot_work_names_the_nearest_that_can(flags, nearest):
    assert f"The nearest layout that can is {nearest}." in refusal("explain", **TINY, **flags)
    lathe("explain", *re.sub(r"on (\d+) ranks", r"--ranks \1", nearest).split(), **TINY)


@pytest.mark.needs("mpirun")
def test_training_refuses_it_before_it_reads_any_data(tmp_path):
    (tmp_path / "empty.txt").touch()
    line = command_line("pretrain", data=tmp_path / "empty.txt", out=tmp_path, arch="lstm", tensor_parallel=2)
    errors = run(mpirun(2) + line, 2).stderr
    assert "lathe_lstm" in errors
    assert errors.count("The nearest layout that can is --tensor-parallel 1 on 2 ranks.") == 1
