"""Tune a real model on GSM8K with Lathe and with PEFT, and compare how far the held-out loss falls.

PEFT's half takes about half an hour on two cores, so this is `make parity-long` and not part of CI.
Its result is kept in the work folder and reused.
"""

import argparse
import json
import math
import subprocess
import sys
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

STEPS, WARMUP, RATE = 60, 6, 5e-4
# By Lathe's dtype: how far the two programs' losses for one adapter may differ.
TOLERANCES = {"f32": 1e-3, "bf16": 1e-2}


def encode(tokenizer, line):
    """The ids up to the end-of-turn token, and where the answer starts."""
    row = json.loads(line)
    chat = [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]
    prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_dict=False)
    ids = tokenizer.apply_chat_template(chat, return_dict=False)
    while ids[-1] != tokenizer.eos_token_id:
        ids.pop()
    return torch.tensor(ids), len(prompt)


def summed_loss(model, example):
    ids, start = example
    logits = model(input_ids=ids[None, :-1], logits_to_keep=len(ids) - start, use_cache=False).logits[0]
    return torch.nn.functional.cross_entropy(logits.float(), ids[start:], reduction="sum")


def answer_tokens(examples):
    return sum(len(ids) - start for ids, start in examples)


@torch.no_grad()
def mean_loss(model, examples):
    model.eval()
    return sum(summed_loss(model, example).item() for example in examples) / answer_tokens(examples)


def load_base(args):
    """Always in f32: on a CPU without bf16, PyTorch takes minutes for each step in it."""
    return AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)


def tune_with_peft(args, train, held_out):
    torch.manual_seed(0)
    model = get_peft_model(load_base(args), LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    before = mean_loss(model, held_out)
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, RATE, weight_decay=0)
    model.train()
    for step in range(STEPS):
        cosine = (1 + math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))) / 2
        optimizer.param_groups[0]["lr"] = RATE * ((step + 1) / WARMUP if step < WARMUP else cosine)
        batch = train[step * args.batch : (step + 1) * args.batch]
        for example in batch:
            (summed_loss(model, example) / answer_tokens(batch)).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(f"PEFT step {step + 1}/{STEPS}", file=sys.stderr)
    return {"before": before, "after": mean_loss(model, held_out)}


def tune_with_lathe(args):
    work = args.work
    flags = (
        f"--model {args.model} --dtype {args.dtype} --steps {STEPS} --batch {args.batch} --lr {RATE} "
        f"--warmup {WARMUP} --lora-rank 8 --lora-alpha 16 --weight-decay 0 --min-lr 0 "
        "--no-shuffle --overwrite"
    )
    files = ["--data", work / "train.jsonl", "--val-data", work / "held-out.jsonl", "--out", work / "adapter"]
    subprocess.run([args.lathe, "finetune", *flags.split(), *files], check=True)
    rows = [json.loads(line) for line in (work / "adapter/metrics.jsonl").read_text().splitlines()]
    losses = [row["val_loss"] for row in rows if "val_loss" in row]
    return {"before": losses[0], "after": losses[-1]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lathe", required=True)
    parser.add_argument("--data", type=Path, required=True, help="GSM8K's train.jsonl")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", choices=TOLERANCES, default="f32", help="Lathe's compute dtype")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--held-out", type=int, default=100, help="how many examples to measure the loss on")
    args = parser.parse_args()

    lines = args.data.read_bytes().splitlines(keepends=True)
    parts = {"train": lines[: STEPS * args.batch], "held-out": lines[-args.held_out :]}
    args.work.mkdir(parents=True, exist_ok=True)
    for name, part in parts.items():
        (args.work / f"{name}.jsonl").write_bytes(b"".join(part))
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    train, held_out = ([encode(tokenizer, line) for line in part] for part in parts.values())

    kept = args.work / "peft.json"
    if not kept.exists():
        kept.write_text(json.dumps(tune_with_peft(args, train, held_out)))
    peft = json.loads(kept.read_text())
    lathe = tune_with_lathe(args)
    loaded = mean_loss(PeftModel.from_pretrained(load_base(args), args.work / "adapter"), held_out)

    ratio = (lathe["before"] - lathe["after"]) / (peft["before"] - peft["after"])
    for name, losses in (("PEFT", peft), ("Lathe", lathe)):
        print(f"{name}: held-out loss {losses['before']:.4f} -> {losses['after']:.4f}")
    print(f"Lathe's fall is {ratio:.3f} of PEFT's; its adapter, loaded in PEFT, gives {loaded:.4f}")
    assert abs(ratio - 1) < 0.05
    assert abs(loaded - lathe["after"]) < TOLERANCES[args.dtype]


if __name__ == "__main__":
    main()
