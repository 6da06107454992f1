"""`pretrain` with Megatron's flags, on one rank."""

import json
import math
import statistics
import struct

import pytest
from megatron_launch import LLAMA_ARGS, NO_LLAMA, SEQ, launch, write_corpus, write_deepspeed_config
from program import lathe, metrics_of, refusal

THEIR_SIZES = f"--num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length {SEQ}".split()
OUR_SIZES = f"--layers 2 --hidden 32 --heads 4 --seq {SEQ}".split()


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("data") / "random")


@pytest.fixture
def pretrain(corpus, tmp_path):
    """pretrain("--flags as typed") trains in a new folder, and returns it."""

    def run(line, *words, sizes=THEIR_SIZES):
        out = tmp_path / f"run{len(list(tmp_path.glob('run*')))}"
        run.log = lathe("pretrain", *sizes, *line.split(), *words, data=corpus, out=out, dtype=None).stderr
        return out

    return run


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def column(folder, key):
    return [row[key] for row in metrics_of(folder)]


def std_of(folder, name):
    file = (folder / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(file[:8], "little")
    begin, end = json.loads(file[8:start])[name]["data_offsets"]
    return statistics.pstdev(struct.unpack_from(f"<{(end - begin) // 4}f", file, start + begin))


LLAMA = {"model_type": "llama", "num_key_value_heads": 2, "intermediate_size": 96, "attention_dropout": 0}
GPT = {
    "model_type": "gpt2",
    "activation_function": "gelu",
    "n_inner": 128,
    "attn_pdrop": 0.1,
    "resid_pdrop": 0.1,
}


@pytest.mark.parametrize(
    ("mode", "expected", "output"),
    [
        (LLAMA_ARGS, LLAMA | {"tie_word_embeddings": False}, "model.layers.1.mlp.down_proj.weight"),
        (NO_LLAMA, GPT | {"tie_word_embeddings": True}, "transformer.h.1.mlp.c_proj.weight"),
    ],
    ids=["llama", "no-llama"],
)
def test_the_launch_works_in_both_modes(corpus, tmp_path, mode, expected, output):
    log = lathe("pretrain", *launch(tmp_path, corpus, mode), tokenizer="bytes", dtype=None).stderr
    run = tmp_path / "run"
    assert config_of(run).items() >= (expected | {"vocab_size": 384}).items()
    assert column(run, "tokens") == [8 * SEQ] * 4
    assert column(run, "loss")[0] == pytest.approx(math.log(384), abs=0.05)
    assert std_of(run, output) == pytest.approx(0.02 / math.sqrt(2 * 2), rel=0.05)
    assert f"up to {SEQ} tokens, recomputing each block" in log
    assert column(run, "loss_scale")[0] == 2**16
    [ignored] = [line for line in log.split("\n") if line.startswith("ignored")]
    assert all(name in ignored for name in ("--use-flash-attn-v2", "--data-cache-path", "flops_profiler"))
    assert "overrides" not in log


def test_the_rate_after_one_step_is_the_published_one(corpus, tmp_path):
    words = launch(tmp_path, corpus, LLAMA_ARGS, accumulation=32, iterations=317892)
    lathe("pretrain", *words, "--exit-interval", 2, status=75)
    assert column(tmp_path / "run", "lr") == [0, pytest.approx(1.887433467970254e-08, rel=1e-14)]


def test_a_skipped_step_does_not_advance_the_rate(pretrain):
    run = pretrain("--fp16 --train-iters 30 --lr 0.01 --min-lr 0.001 --global-batch-size 4")
    assert column(run, "loss_scale")[:3] == [2**32, 2**32, 2**31]
    skipped = [0, *column(run, "skipped_steps")]
    assert 0 < skipped[-1] < 28
    rates = [megatron_rate(4 * (step - skipped[step]), "linear", 0, 120) for step in range(30)]
    assert column(run, "lr") == pytest.approx(rates)


def megatron_rate(n, style, warmup, horizon, first=0.0, wsd_samples=0):
    """After n samples, from a peak of 0.01 to a floor of 0.001."""
    if warmup > 0 and n <= warmup:
        return first + (0.01 - first) * n / warmup
    if style == "constant":
        return 0.01
    if n > horizon:
        return 0.001
    if style == "root":
        return max(0.001, 0.01 * math.sqrt(max(warmup, 1) / max(n, 1)))
    u = max(1 - (horizon - n) / wsd_samples, 0) if wsd_samples else (n - warmup) / (horizon - warmup)
    left = {
        "linear": 1 - u,
        "cosine": (1 + math.cos(math.pi * u)) / 2,
        "half": 2 * 0.5**u - 1,
        "sqrt": 1 - u**0.5,
    }
    return 0.001 + 0.009 * left[style]


WSD = "--train-iters 12 --lr-decay-style WSD"


@pytest.mark.parametrize(
    ("line", "rule"),
    [
        ("--train-iters 12", ("linear", 0, 48)),
        ("--train-samples 50 --lr-warmup-samples 10 --lr-decay-style cosine", ("cosine", 10, 50)),
        (
            "--train-iters 12 --lr-decay-iters 9 --lr-warmup-fraction 0.3 --lr-warmup-iters 0",
            ("linear", 10.8, 36),
        ),
        (
            "--train-iters 12 --lr-warmup-iters 3 --lr-warmup-init 0.002 --lr-decay-style constant",
            ("constant", 12, 48, 0.002),
        ),
        ("--train-samples 48 --lr-decay-samples 30 --lr-decay-style inverse-square-root", ("root", 0, 30)),
        ("--train-iters 12 --lr-warmup-iters 2 --lr-decay-style inverse-square-root", ("root", 8, 48)),
        (f"{WSD} --lr-wsd-decay-iters 5", ("half", 0, 48, 0, 20)),
        (f"{WSD} --lr-wsd-decay-samples 18 --lr-wsd-decay-style minus_sqrt", ("sqrt", 0, 48, 0, 18)),
        (f"--train-iters 20 --train-tokens {48 * SEQ}", ("linear", 0, 80)),
    ],
)
def test_rates_follow_megatrons_rules(pretrain, line, rule):
    run = pretrain(f"--global-batch-size 4 --lr 0.01 --min-lr 0.001 {line}")
    assert column(run, "lr") == pytest.approx(
        [megatron_rate(4 * step, *rule) for step in range(12)], rel=1e-12
    )


@pytest.mark.parametrize(("start", "increment", "samples"), [(2, 2, 31), (1, 1, 5), (8, 4, 20)])
def test_the_batch_ramps_up(pretrain, start, increment, samples):
    run = pretrain(
        f"--global-batch-size 8 --rampup-batch-size {start} {increment} {samples} --train-samples 70 "
        "--lr 0.01 --min-lr 0.001"
    )
    taken, batches = [0], []
    while taken[-1] <= 70:
        batches.append(min(start + taken[-1] * ((8 - start) // increment) // samples * increment, 8))
        taken.append(taken[-1] + batches[-1])
    assert column(run, "tokens") == [SEQ * batch for batch in batches[:-1]]
    assert column(run, "lr") == pytest.approx([megatron_rate(n, "linear", 0, 70) for n in taken[:-2]])


def test_lathes_own_units_agree_with_each_other(pretrain):
    lines = ["--steps 10 --warmup 2", "--samples 40 --warmup-samples 8", "--steps 10 --warmup-fraction 0.2"]
    rates = [column(pretrain(f"--batch 4 --lr 1e-2 {line}", sizes=OUR_SIZES), "lr") for line in lines]
    assert rates[0][:3] == [0.005, 0.01, 0.01]
    assert rates[0] == rates[1] == rates[2]
    assert column(pretrain("--batch 4 --samples 6", sizes=OUR_SIZES), "tokens") == [4 * SEQ, 2 * SEQ]


def test_megatrons_defaults_are_these_flags(pretrain):
    run = "--train-iters 4 --lr 0.01"
    theirs = pretrain(f"{run} --micro-batch-size 2")
    spelt_out = (
        "--arch gpt --dropout 0.1 --attention-dropout 0.1 --seed 1234 --weight-decay 0.01 --beta2 0.999 "
        f"--dtype f32 --batch 2 --max-tokens {2 * SEQ} --schedule linear --warmup 0"
    )
    ours = pretrain(f"{run} {spelt_out}", sizes=OUR_SIZES)
    assert (theirs / "model.safetensors").read_bytes() == (ours / "model.safetensors").read_bytes()


def test_arch_is_the_one_switch(pretrain):
    parts = LLAMA_ARGS[: LLAMA_ARGS.index("--num-key-value-heads")]
    config = config_of(pretrain("--steps 1 --arch llama"))
    assert config == config_of(pretrain("--steps 1", *parts))
    assert config["intermediate_size"] == 64  # 8/3 of the width, rounded down


def test_an_lstm_takes_the_same_flags(pretrain):
    run = pretrain("--arch lstm --num-layers 2 --hidden 16 --dropout 0.25 --steps 2 --seq 8", sizes=[])
    assert config_of(run).items() >= {"num_layers": 2, "hidden_size": 16, "dropout": 0.25}.items()


def test_spellings_mix_and_the_later_flag_wins(pretrain, tmp_path):
    file = tmp_path / "run.yaml"
    file.write_text(
        "num_layers: 3\nhidden-size: 32\nheads: 4\nseq_length: 8\nswiglu: true\ndisable-bias-linear: false\n"
        "train_iters: 9\nrampup-batch-size: [2, 2, 4]\nbatch: 4\nuse_flash_attn: true\n"
    )
    run = pretrain("--layers 1 --steps 7 --train-iters 3 --config", file, sizes=[])
    assert config_of(run).items() >= {"num_hidden_layers": 1, "gated": True, "bias": True}.items()
    assert column(run, "tokens") == [16, 16, 32]
    assert "--layers overrides --num-layers" in pretrain.log
    assert "--train-iters overrides --steps" in pretrain.log
    assert "only Lathe loads" in pretrain.log


def test_a_deepspeed_config_sets_what_flags_leave_open(pretrain, tmp_path):
    adam = {"type": "AdamW", "params": {"lr": 0.02, "betas": [0.5, 0.6], "eps": "auto", "weight_decay": 0.3}}
    file = write_deepspeed_config(
        tmp_path / "ds.json",
        accumulation=3,
        train_batch_size="auto",
        gradient_clipping=0.1,
        optimizer=adam,
        fp16={},
    )
    from_file = pretrain("--steps 4 --lr 0.01 --deepspeed_config", file)
    assert "--lr overrides" in pretrain.log
    flags = f"--steps 4 --lr 0.01 --batch 3 --max-tokens {SEQ}"
    flags += " --clip 0.1 --beta1 0.5 --beta2 0.6 --weight-decay 0.3"
    assert column(from_file, "loss") == column(pretrain(flags), "loss")


@pytest.mark.parametrize(
    "changes",
    [
        {"scheduler": {"type": "WarmupLR"}},
        {"curriculum_learning": {"enabled": True}},
        {"optimizer": {"type": "Lamb"}},
        {"train_batch_size": -1},
        {"zero_optimization": {"stage": 4}},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_deepspeed_setting_is_refused_by_name(corpus, tmp_path, changes):
    file = write_deepspeed_config(tmp_path / "ds.json", **changes)
    message = refusal("pretrain", data=corpus, out=tmp_path / "out", deepspeed_config=file)
    assert "ds.json" in message and next(iter(changes)) in message


@pytest.mark.parametrize(
    "line",
    [
        "--tensor-model-parallel-size 0",
        "--expert-model-parallel-size 2",
        "--context-parallel-size 2",
        "--ds-sequence-parallel-size 2",
        "--optimizer sgd",
        "--reset-attention-mask",
        "--fp8-amax-history-len 1024",
        "--fp16 --bf16",
        "--num-layers 0",
        "--normalization batchnorm",
        "--rampup-batch-size 2 2",
        "--tokenizer-type BertWordPieceCase",
        "--finetune",
        "--swiglu --shape llama-tiny",
        "--num-layer 2",
        "--heads 2 --arch lstm",
    ],
)
def test_a_flag_is_refused_by_name(corpus, tmp_path, line):
    assert line.split()[0] in refusal("pretrain", *line.split(), data=corpus, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_load_resumes_or_with_finetune_starts_again(pretrain, corpus, tmp_path):
    line = "--train-iters 4 --lr 0.01 --save-interval 2"
    unbroken, first = pretrain(line), tmp_path / "first"
    lathe("pretrain", *THEIR_SIZES, *line.split(), data=corpus, save=first, exit_interval=2, status=75)
    losses = column(unbroken, "loss")
    assert column(pretrain(line, "--load", first), "loss") == losses[2:]
    fresh = column(pretrain(line, "--no-load-optim", "--load", first), "loss")
    assert fresh[0] == losses[2] and fresh[1] != losses[3]
    tuned = pretrain(line, "--finetune", "--load", first)
    assert column(tuned, "step") == [1, 2, 3, 4] and column(tuned, "loss")[0] != losses[0]
    lathe("pretrain", *THEIR_SIZES, *line.split(), data=corpus, save=first, load=first)
    assert column(first, "loss") == losses


@pytest.mark.parametrize(
    ("line", "dtype"),
    [
        ("--bf16", "bf16"),
        ("--fp8-hybrid --bf16 --fp8-margin 0", "fp8"),
        ("--bf16 --fp8-format hybrid", "fp8"),
    ],
)
def test_precision_flags_choose_the_dtype(pretrain, line, dtype):
    theirs, ours, exact = (
        column(pretrain(f"--steps 2 {words}"), "loss") for words in (line, f"--dtype {dtype}", "")
    )
    assert theirs == ours != exact


def test_the_llama_examples_switches_are_named_and_change_nothing(pretrain):
    plain = column(pretrain("--steps 2"), "loss")
    noted = "--grad-reduce-in-bf16 --manual-gc --no-create-attention-mask-in-dataloader --fp8-param-gather"
    rest = "--calculate-per-token-loss --profile --profile-step-start 4 --profile-step-end 6"
    assert column(pretrain(f"--steps 2 {noted} {rest}"), "loss") == plain
    assert [flag for flag in noted.split() if flag not in pretrain.log] == []
    assert "--profile is ignored" in pretrain.log and "--trace" in pretrain.log


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("--mock-data", "lathe bench pretrain"),
        ("--fp8-format e4m3", "hybrid"),
        ("--decoupled-lr 5e-4", "one"),
    ],
)
def test_the_rest_of_that_example_is_refused_by_name(tmp_path, line, remedy):
    message = refusal("pretrain", *line.split(), save=tmp_path)
    assert line in message and remedy in message and "unknown" not in message


def test_load_starts_without_a_folder_but_refuses_megatrons_own(pretrain, corpus, tmp_path):
    pretrain("--steps 1 --load", tmp_path / "theirs")
    assert "nothing to go on from" in pretrain.log
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("200")
    assert "Megatron's checkpoints" in refusal("pretrain", data=corpus, save=tmp_path, load=tmp_path)


def test_blends_splits_and_the_null_tokenizer(corpus, tmp_path):
    other = write_corpus(tmp_path / "other", ids=range(290, 301))
    line = (
        "--split 8,1,1 --train-iters 4 --micro-batch-size 2 --eval-iters 3 --eval-interval 2 --eod-mask-loss"
    )
    line += " --tokenizer-type NullTokenizer --vocab-size 300 --make-vocab-size-divisible-by 8"
    out = tmp_path / "out"
    done = lathe("pretrain", *THEIR_SIZES, *line.split(), "--data-path", 1, corpus, 3, other, save=out)
    assert f"75% from {other}" in done.stderr and "6 sequences are scored" in done.stderr
    assert config_of(out).items() >= {"vocab_size": 304, "eos_token_id": 300}.items()
    assert [row["step"] for row in metrics_of(out, "val_loss")] == [0, 2, 4]
    assert sum(column(out, "trained_tokens")) < sum(column(out, "tokens"))


def test_a_flag_without_its_value_is_named():
    assert "--train-iters" in refusal("pretrain", "--train-iters", device=None, dtype=None)


def test_the_help_leaves_megatrons_flags_out():
    assert "--num-layers" not in lathe("pretrain", "--help").stdout
