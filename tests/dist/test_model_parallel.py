"""Training with tensor and pipeline parallelism under mpirun, against one rank."""

import functools
import itertools
import json
import math
import os
import random
import signal
import sys

import pytest
from launching import has_steps, mpirun, rank_process, run, started, wait_until
from program import ROOT, command_line, lathe, metrics_of, write_rows

pytestmark = pytest.mark.needs("mpirun")

SIZES = {"vocab_size": 259, "initializer_range": 0.1}
LLAMA = SIZES | {
    "model_type": "llama",
    "num_hidden_layers": 8,
    "hidden_size": 64,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "intermediate_size": 128,
    "max_position_embeddings": 128,
}
CONFIGS = {
    "llama": LLAMA,
    "gpt": SIZES | {"model_type": "gpt2", "n_layer": 8, "n_embd": 64, "n_head": 8, "n_positions": 128},
    "experts": LLAMA
    | {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
}
# The numbers of data, tensor and pipeline ranks.
MESHES = [mesh for mesh in itertools.product([1, 2, 3, 4, 8], repeat=3) if mesh[0] * mesh[1] * mesh[2] <= 8]
CASES = [
    (family, method, *mesh, zero)
    for family in CONFIGS
    for method in ("full", "lora")
    for mesh in MESHES
    if mesh[1] * mesh[2] > 1
    for zero in (range(4) if mesh[0] > 1 else [1])
]
QUICK = [("llama", "full", 2, 2, 2, 1), ("gpt", "full", 1, 2, 3, 1), ("experts", "lora", 1, 2, 2, 1)]


def on_mesh(data, tensor, pipeline, /, *words, status=0, **flags):
    line = command_line(*words, tensor_parallel=tensor, pipeline_parallel=pipeline, threads=1, **flags)
    return run(mpirun(data * tensor * pipeline) + line, status)


def figures_in(out, keys=("loss", "grad_norm", "val_loss")):
    return [row[key] for key in keys for row in metrics_of(out, key)]


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder, draw = tmp_path_factory.mktemp("meshes"), random.Random(0)

    def words(most):
        return "".join(draw.choices("abcdefg ", k=draw.randint(1, most)))

    (folder / "text.txt").write_text("".join(f"Turn {i} of the handle.\n" for i in range(400)))
    write_rows(folder / "rows.jsonl", [{"prompt": words(10), "completion": words(25)} for _ in range(30)])
    pairs = [{"prompt": words(10), "chosen": "c" + words(9), "rejected": "r" + words(9)} for _ in range(20)]
    write_rows(folder / "pairs.jsonl", pairs)
    for family, config in CONFIGS.items():
        (folder / f"{family}.json").write_text(json.dumps(config))
    return folder


def pretraining(work, family="llama"):
    return {"shape": work / f"{family}.json", "data": work / "text.txt", "seq": 16, "batch": 4}


@functools.cache
def base_model(work, family):
    lathe("pretrain", out=work / family, steps=1, **pretraining(work, family))
    return work / family


def tuning(work, family, method):
    """Rows of uneven length, several to a micro-batch, and several micro-batches to a step."""
    flags = {"data": work / "rows.jsonl", "steps": 3, "batch": 8, "max_tokens": 48, "val_split": 0.2}
    return flags | {"model": base_model(work, family), "method": method, "lr": 1e-3, "adam_eps": 1e-4}


@functools.cache
def tuned_alone(work, family, method):
    out = work / f"{family}-{method}"
    lathe("finetune", out=out, **tuning(work, family, method))
    return figures_in(out)


@pytest.mark.parametrize(
    "family, method, data, tensor, pipeline, zero",
    [pytest.param(*case, marks=[] if case in QUICK else pytest.mark.long) for case in CASES],
)
def test_a_mesh_trains_like_one_rank(work, tmp_path, family, method, data, tensor, pipeline, zero):
    on_mesh(data, tensor, pipeline, "finetune", out=tmp_path, zero=zero, **tuning(work, family, method))
    assert figures_in(tmp_path) == pytest.approx(tuned_alone(work, family, method), abs=1e-4)


@pytest.mark.parametrize(
    "command, method, mesh",
    [("dpo", "full", (2, 1, 2)), pytest.param("kto", "lora", (1, 2, 3), marks=pytest.mark.long)],
)
def test_preference_tuning_is_pipelined(work, tmp_path, command, method, mesh):
    flags = tuning(work, "gpt", method) | {"data": work / "pairs.jsonl", "batch": 6}
    lathe(command, out=tmp_path / "alone", **flags)
    on_mesh(*mesh, command, out=tmp_path / "split", **flags)
    keys = ("loss", "grad_norm", "reward_margin", "val_loss")
    assert figures_in(tmp_path / "split", keys) == pytest.approx(
        figures_in(tmp_path / "alone", keys), abs=1e-4
    )


def expect_two_stages_to_match(work, folder, **flags):
    """Two steps, as in the third some of the tiny families turn a change in the last bit into over 1e-4."""
    flags = tuning(work, "llama", "full") | {"steps": 2} | flags
    lathe("finetune", out=folder / "alone", **flags)
    on_mesh(1, 1, 2, "finetune", out=folder / "split", **flags)
    assert figures_in(folder / "split") == pytest.approx(figures_in(folder / "alone"), abs=1e-4)


@pytest.mark.long
def test_every_family_is_pipelined(work, tmp_path):
    from tiny_families import all_families  # late, as the other tests need no PyTorch

    for name, family in all_families().items():
        print(name)
        expect_two_stages_to_match(work, tmp_path / name, model=family.save(tmp_path / f"{name}-base"))
    lathe(
        "pretrain",
        arch="lstm",
        layers=2,
        hidden=32,
        data=work / "text.txt",
        seq=16,
        steps=1,
        out=tmp_path / "lstm",
    )
    expect_two_stages_to_match(work, tmp_path / "recurrent", model=tmp_path / "lstm")


@pytest.mark.long
@pytest.mark.parametrize(
    "flags",
    [
        {"method": "adapter-v2"},
        {"method": "lora", "add_tokens": "ab,cd"},
        {"method": "lora", "train_embeddings": True},
        # Activations are rounded to int8, so the last bit of an update would change the next loss.
        {"method": "lora", "quantize": "int8", "lr": 0},
    ],
    ids=str,
)
def test_every_method_is_pipelined_with_a_tied_head(work, tmp_path, flags):
    expect_two_stages_to_match(work, tmp_path, model=base_model(work, "gpt"), **flags)


@pytest.mark.long
def test_fp8_on_a_mesh_is_about_as_exact_as_on_one_rank(work, tmp_path):
    def figures(mesh, dtype):
        out = tmp_path / f"{dtype}-{sum(mesh)}"
        flags = pretraining(work) | {"batch": 2, "steps": 40, "lr": 0, "max_tokens": 16}
        on_mesh(*mesh, "pretrain", out=out, dtype=dtype, **flags)
        return figures_in(out)

    exact, split = figures((1, 1, 1), "f32"), figures((2, 2, 2), "fp8")
    # Each tensor rank scales its own part of a matrix, so only that axis changes the rounding.
    assert split == pytest.approx(figures((1, 2, 1), "fp8"), abs=1e-4)
    assert 0 < math.dist(split, exact) < 2 * math.dist(figures((1, 1, 1), "fp8"), exact)


def test_megatrons_flags_choose_the_mesh(work, tmp_path):
    flags = pretraining(work) | {"batch": None, "micro_batch_size": 3, "steps": 1, "dry_run": True}
    sizes = {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 2, "sequence_parallel": True}
    report = run(mpirun(4) + command_line("pretrain", out=tmp_path, **flags, **sizes)).stdout
    assert "2 tensor ranks, 2 stages of 4+4 layers" in report and "batch 3," in report


@pytest.mark.parametrize(
    "command, flags, named",
    [
        ("grpo", {"reward": "exact"}, "grpo"),
        pytest.param("distill", {"teacher": "absent"}, "distill", marks=pytest.mark.long),
        pytest.param(
            "finetune", {"val_metric": "exact", "val_split": 0.2}, "--val-metric", marks=pytest.mark.long
        ),
    ],
)
def test_what_needs_every_layer_is_refused_by_name(work, tmp_path, command, flags, named):
    given = {"model": base_model(work, "llama"), "data": work / "rows.jsonl", "out": tmp_path / "out"}
    errors = on_mesh(1, 1, 2, command, status=2, **given, **flags).stderr
    assert errors.count(f"{named} cannot run with --pipeline-parallel") == 1


def test_a_mesh_that_does_not_divide_the_ranks_is_refused(work, tmp_path):
    errors = lathe("pretrain", status=2, out=tmp_path, pipeline_parallel=2, **pretraining(work)).stderr
    assert "--pipeline-parallel 2" in errors and "mpirun -np 2" in errors


@pytest.mark.long
def test_a_stages_memory_does_not_grow_with_the_micro_batches(work, tmp_path):
    def peak(micro_batches):
        report = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        report += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
        flags = pretraining(work) | {"seq": 128, "max_tokens": 512, "batch": 4 * micro_batches, "steps": 1}
        line = command_line(
            "pretrain", out=tmp_path / str(micro_batches), pipeline_parallel=2, threads=1, **flags
        )
        return int(run([sys.executable, "-c", report, *mpirun(2), *line]).stdout.split()[-1])

    # A stage keeps about 6 MiB for a micro-batch, and a whole process takes under 100.
    assert peak(64) < 1.05 * peak(4)


def test_zeros_gathers_end_within_the_forward_pass(work, tmp_path):
    trace = tmp_path / "trace.json"
    on_mesh(2, 1, 1, "pretrain", out=tmp_path / "out", steps=2, zero=1, trace=trace, **pretraining(work))
    names = [event["name"] for event in json.loads(trace.read_text())["traceEvents"]]
    second_step = [name for name in names[names.index("adamw") :] if name in ("await_weights", "linear")]
    assert second_step[1:65] == ["await_weights", "linear"] * 32


# Rank 7 shares no group with ranks 0, 1, 2 and 4, which only wait for ranks that wait for it.
@pytest.mark.long
@pytest.mark.parametrize("fate", [signal.SIGSTOP, signal.SIGKILL], ids=["hangs", "dies"])
@pytest.mark.parametrize(
    "ranks, tensor, pipeline, lost", [(8, 2, 2, 7), (4, 1, 4, 3), (4, 1, 4, 0), (4, 4, 1, 2)]
)
def test_a_lost_rank_is_named_on_any_mesh(work, tmp_path, fate, ranks, tensor, pipeline, lost):
    flags = pretraining(work) | {"tensor_parallel": tensor, "pipeline_parallel": pipeline, "threads": 1}
    line = command_line("pretrain", out=tmp_path, steps=10**7, rank_timeout=3, **flags)
    with started(mpirun(ranks) + line) as launcher:
        wait_until(lambda: has_steps(tmp_path), launcher)
        os.kill(rank_process(launcher, lost), fate)
        output, errors = launcher.communicate(timeout=30)
    assert launcher.returncode not in (0, 75)
    if fate == signal.SIGKILL:
        assert f"rank {lost}" in output + errors
    else:
        assert errors.count("gave no answer") == errors.count(f"rank {lost} gave no answer") > 0


@pytest.mark.long
def test_a_signal_to_one_stage_saves_on_all(work, tmp_path):
    line = command_line(
        "pretrain", out=tmp_path, steps=10**7, pipeline_parallel=3, threads=1, **pretraining(work)
    )
    with started(mpirun(3) + line) as launcher:
        wait_until(lambda: has_steps(tmp_path, 2), launcher)
        os.kill(rank_process(launcher, 1), signal.SIGTERM)
        launcher.communicate(timeout=30)
    assert launcher.returncode == 75
    assert (tmp_path / f"checkpoints/step-{len(metrics_of(tmp_path)):08}/checkpoint.json").exists()


@pytest.mark.long
def test_the_benchmark_times_both_modes(work):
    program = command_line()[0]
    words = ["--lathe", program, "--shape", str(work / "llama.json"), "--seq", "16", "--rounds", "1"]
    table = run([sys.executable, str(ROOT / "bench/model_parallel.py"), *words]).stdout
    assert [row.split()[1] for row in table.splitlines() if "85%: " in row] == ["tensor", "pipeline"]
