"""`lathe grpo` against TRL's GRPOTrainer, which is given Lathe's samples and rewards."""

import shutil

import pytest
import torch
from datasets import Dataset
from gradients import REVEAL_GRADIENT, assert_same_change, trained
from lora import save_peft_adapter
from peft import PeftModel
from program import lathe, metrics_of, write_rows
from rewards import DENSE, reward_command, samples_of
from tiny_models import END, VOCABULARY, byte_tokenizer, edit_json, llama, load, save_tiny_model
from transformers import PrinterCallback
from trl import GRPOConfig, GRPOTrainer

pytestmark = pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")

GROUP, NEW_TOKENS, WEIGHTS = 4, 9, [1.0, -0.5]
ROWS = [
    {"prompt": "A", "kind": "dense"},
    {"prompt": "Turn the handle, and then turn it back. " * 2, "kind": "dense"},
    {"prompt": "All of these are equal", "kind": "equal"},
    {"prompt": "Some have no reward", "kind": "gaps"},
]
# The second applies to only some samples, and the last row has samples to which neither does.
REWARDS = [
    reward_command(
        "{'dense': sum(ids) % 17 / 17, 'equal': 0.3, 'gaps': [None, ids[0] / 99][ids[0] % 2]}[row['kind']]"
    ),
    reward_command("len(ids) / 9 if row['kind'] == 'dense' and ids[0] % 3 else 'null'"),
]
# Lathe's names, where they are not TRL's.
TRL_NAMES = {"loss": "loss_type"}
SGD = {"optim": "sgd", "max_grad_norm": 0}


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    """With many stop tokens, its answers differ in length."""
    folder = shutil.copytree(tiny("llama"), tmp_path_factory.mktemp("grpo") / "model")
    edit_json(folder / "generation_config.json", eos_token_id=list(range(END, VOCABULARY)))
    return folder


def run_lathe(model, out, rate, steps, **flags):
    """Unless `flags` say otherwise, AdamW is set up to be SGD at `rate`."""
    flags = REVEAL_GRADIENT | {"lr": 1e9 * rate, "beta1": 0, "schedule": "constant"} | flags
    flags |= {"data": write_rows(out.with_suffix(".jsonl"), ROWS), "batch": len(ROWS), "no_shuffle": True}
    rewards = ["--reward-command", REWARDS[0], "--reward-command", REWARDS[1], "--reward-weights", *WEIGHTS]
    lathe(
        "grpo",
        *rewards,
        model=model,
        out=out,
        steps=steps,
        n=GROUP,
        max_new_tokens=NEW_TOKENS,
        threads=1,
        **flags,
    )


def run_trl(policy, samples, folder, rate, steps, **settings):
    """Trains `policy`, and returns the log of each update."""
    batches = iter([[sample for sample in samples if sample["step"] == step + 1] for step in range(steps)])

    def replay(_prompts, _trainer):
        batch = next(batches)
        ids = {"prompt_ids": [s["prompt_ids"] for s in batch], "completion_ids": [s["ids"] for s in batch]}
        return ids | {"logprobs": None, "given": [s["rewards"] for s in batch]}

    def command(given, **_):
        return [rewards["command"] for rewards in given]

    def command_2(given, **_):
        return [rewards["command_2"] for rewards in given]

    config = GRPOConfig(
        output_dir=str(folder),
        per_device_train_batch_size=GROUP * len(ROWS),
        num_generations=GROUP,
        max_completion_length=NEW_TOKENS,
        max_steps=steps * settings.get("num_iterations", 1),
        reward_weights=WEIGHTS,
        learning_rate=rate,
        lr_scheduler_type="constant",
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        logging_steps=1,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
        **SGD | {TRL_NAMES.get(name, name): value for name, value in settings.items()},
    )
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    data = Dataset.from_list(ROWS)
    trainer = GRPOTrainer(
        policy, [command, command_2], config, data, processing_class=tokenizer, rollout_func=replay
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return [row for row in trainer.state.log_history if "loss" in row]


def check_against_trl(policy, result, out, rate, steps, **settings):
    before = {name: weight.detach().clone() for name, weight in trained(policy).items()}
    samples = samples_of(out)
    assert {sample["finish_reason"] for sample in samples} == {"stop", "length"}
    assert any(sample["reward"] is None for sample in samples)
    logs = run_trl(policy, samples, out / "trl", rate, steps, **settings)
    change = {name: weight.detach() - before[name] for name, weight in trained(policy).items()}
    assert all(moved.abs().max() > 1e-4 for moved in change.values())
    assert_same_change(before, trained(result), change, share=1e-4)
    passes = len(logs) // steps
    for step, ours in enumerate(metrics_of(out)):
        theirs = logs[step * passes : (step + 1) * passes]
        assert ours["logprob_gap"] < 1e-4
        for name in ("reward", "reward_std", "rewards/command_2/mean", "completions/clipped_ratio"):
            assert ours[name] == pytest.approx(theirs[0][name], abs=1e-6), name
        for name in {"loss", "kl"} & theirs[0].keys():
            assert ours[name] == pytest.approx(sum(row[name] for row in theirs) / passes, abs=1e-4), name
    return metrics_of(out)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"loss": "grpo", "scale_rewards": "batch", "temperature": 0.7},
        {"loss": "dr_grpo", "scale_rewards": "none"},
        {"mask_truncated_completions": True},
        {"loss": "grpo", "mask_truncated_completions": True},
    ],
    ids=str,
)
def test_the_loss_and_every_gradient_are_trls(model, tmp_path, settings):
    run_lathe(model, tmp_path / "out", 1, 1, method="full", **settings)
    check_against_trl(load(model), load(tmp_path / "out"), tmp_path / "out", 1, 1, **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"beta": 0.5, "epsilon": 0.05, "epsilon_high": 0.1},
        {
            "beta": 0.5,
            "loss": "grpo",
            "importance_sampling_level": "sequence",
            "epsilon": 0.05,
            "temperature": 1.3,
        },
        {"loss": "dr_grpo", "epsilon": 0.01, "delta": 1.02},
    ],
    ids=str,
)
def test_later_passes_clip_and_feel_the_kl_as_in_trl(model, tmp_path, settings):
    settings = settings | {"num_iterations": 2}
    run_lathe(model, tmp_path / "out", 0.03, 2, method="full", **settings)
    metrics = check_against_trl(load(model), load(tmp_path / "out"), tmp_path / "out", 0.03, 2, **settings)
    assert all(0 < row["clip_ratio"] < 0.5 and row.get("kl", 1) > 1e-3 for row in metrics)


def test_the_reference_of_an_adapter_is_the_adapter_that_the_run_began_with(model, tmp_path):
    start, out = tmp_path / "start", tmp_path / "out"
    save_peft_adapter(model, start)
    run_lathe(model, out, 0.1, 2, adapter=start, beta=0.5)
    policy, result = (
        PeftModel.from_pretrained(load(model), path, is_trainable=True) for path in (start, out)
    )
    metrics = check_against_trl(policy, result, out, 0.1, 2, beta=0.5)
    assert metrics[0]["kl"] < 1e-8 and metrics[1]["kl"] > 1e-3


def test_a_run_with_adamw_and_clipping_follows_trls(model, tmp_path):
    start, out = tmp_path / "start", tmp_path / "out"
    save_peft_adapter(model, start)
    run_lathe(model, out, 0, 5, adapter=start, lr=3e-3, beta1=None, adam_eps=None, clip=None)
    policy, before, after = (
        PeftModel.from_pretrained(load(model), path, is_trainable=True) for path in (start, start, out)
    )
    logs = run_trl(policy, samples_of(out), out / "trl", 3e-3, 5, optim="adamw_torch", max_grad_norm=1)
    assert [row["grad_norm"] for row in metrics_of(out)] == pytest.approx(
        [row["grad_norm"] for row in logs], rel=1e-3
    )
    theirs, first, ours = (
        torch.cat([w.flatten() for w in trained(one).values()]) for one in (policy, before, after)
    )
    assert (ours - theirs).norm() < 1e-3 * (theirs - first).norm()


@pytest.mark.parametrize("name", ["qwen3-biases-windows", "gpt2"])
def test_the_sampler_and_the_trainer_agree_with_transformers(tiny, tmp_path, name):
    data = write_rows(tmp_path / "rows.jsonl", ROWS[:2])
    flags = {"n": 3, "max_new_tokens": 70, "temperature": 0.8, "top_k": 50, "steps": 1, "batch": 2}
    lathe(
        "grpo",
        model=tiny(name),
        data=data,
        out=tmp_path,
        reward_command=DENSE,
        method="full",
        **flags,
        **REVEAL_GRADIENT,
    )
    assert 0 < metrics_of(tmp_path)[0]["logprob_gap"] < 1e-4
    start, samples = load(tiny(name)), samples_of(tmp_path)
    for sample in samples:
        ids, count = torch.tensor([sample["prompt_ids"] + sample["ids"]]), len(sample["ids"])
        log_probs = (
            (start(ids).logits[0, -count - 1 : -1] / 0.8).log_softmax(-1).gather(1, ids[0, -count:, None])
        )
        (sample["advantage"] * log_probs.sum() / sum(len(s["ids"]) for s in samples)).backward()
    ascent = {name: weight.grad for name, weight in trained(start).items()}
    assert_same_change(trained(start), trained(load(tmp_path)), ascent, share=1e-4)


def test_longrope_is_trained_with_the_factors_that_it_was_sampled_with(tmp_path):
    """Only the longest prompt passes the short length."""
    rope = {"rope_type": "longrope", "rope_theta": 500.0, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    settings = llama(
        model_type="phi3", pad_token_id=0, rope_parameters=rope, original_max_position_embeddings=40
    )
    flags = {
        "model": save_tiny_model(tmp_path / "model", **settings),
        "data": write_rows(tmp_path / "rows.jsonl", ROWS),
    }
    done = lathe(
        "grpo", out=tmp_path / "out", reward_command=DENSE, batch=4, steps=1, max_new_tokens=5, **flags
    )
    assert "long factors" in done.stderr and metrics_of(tmp_path / "out")[0]["logprob_gap"] < 1e-4
