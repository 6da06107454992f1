"""Train rank-8 LoRA with TRL, and print each step's seconds and reward and the peak memory as a line of JSON.

The flags are those of `lathe dpo` and `lathe grpo`. There is no activation checkpointing.
"""

import argparse
import importlib
import json
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from bench_rewards import REWARDS
from rival.timing import peak_gib
from rival.training import LORA_ALPHA, LORA_RANK

datasets, peft, transformers, trl = map(importlib.import_module, ["datasets", "peft", "transformers", "trl"])


def reward_function(name: str) -> Callable[..., list[float]]:
    def reward(completions: list[Any], answer: list[str], **_: object) -> list[float]:
        pairs = zip(completions, answer, strict=True)
        return [REWARDS[name](messages[0]["content"], reference) for messages, reference in pairs]

    return reward


def make_trainer(args: argparse.Namespace, folder: str) -> Any:
    rows = args.batch * (args.n if args.workload == "grpo" else 1)
    settings = {
        "output_dir": folder,
        "max_steps": args.steps,
        "per_device_train_batch_size": args.micro_batch,
        "gradient_accumulation_steps": rows // args.micro_batch,
        "learning_rate": args.lr,
        "lr_scheduler_type": "constant",
        "seed": args.seed,
        "bf16": args.dtype == "bf16",
        "use_cpu": args.device == "cpu",
        "activation_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    transformers.set_seed(args.seed)  # for the adapter's initial weights
    dtype = torch.bfloat16 if args.dtype == "bf16" else torch.float32
    parts = {
        "model": transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype),
        "processing_class": transformers.AutoTokenizer.from_pretrained(args.model),
        "train_dataset": datasets.Dataset.from_list(
            list(map(json.loads, args.data.read_text().splitlines()))
        ),
        "peft_config": peft.LoraConfig(r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules="all-linear"),
    }
    if args.workload == "dpo":
        return trl.DPOTrainer(args=trl.DPOConfig(**settings), **parts)
    config = trl.GRPOConfig(**settings, num_generations=args.n, max_completion_length=args.max_new_tokens)
    return trl.GRPOTrainer(args=config, reward_funcs=reward_function(args.reward), **parts)


def train(trainer: Any, device: str) -> list[float]:
    """The seconds of each step."""
    times: list[float] = []

    def mark(*_: object, **__: object) -> None:
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter())

    clock = transformers.TrainerCallback()
    clock.on_train_begin = clock.on_step_end = mark
    trainer.add_callback(clock)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return [end - start for start, end in pairwise(times)]


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("workload", choices=["dpo", "grpo"])
    add("--model", required=True)
    add("--data", type=Path, required=True, help="JSON lines whose prompts are chats")
    add("--out", type=Path, help="a folder for the adapter")
    add("--steps", type=int, required=True)
    add("--batch", type=int, required=True, help="pairs or prompts in a step")
    add("--micro-batch", type=int, required=True, help="pairs or samples that are trained at a time")
    add("--lr", type=float, required=True, help="it is constant")
    add("-n", type=int, default=8)
    add("--max-new-tokens", type=int, default=64)
    add("--reward", choices=REWARDS, default="digits")
    add("--seed", type=int, default=0)
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--dtype", choices=["f32", "bf16"], default="f32")
    return parser.parse_args()


def main() -> None:
    args = read_arguments()
    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(args, folder)
        seconds = train(trainer, args.device)
    if args.out:
        trainer.model.save_pretrained(args.out)
    rewards = [row["reward"] for row in trainer.state.log_history if "reward" in row]
    print(json.dumps({"seconds": seconds, "rewards": rewards, "peak_gib": peak_gib(args.device)}))


if __name__ == "__main__":
    main()
