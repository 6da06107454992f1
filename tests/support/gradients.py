"""Reads the gradients out of a run of `lathe finetune`, and compares them with PyTorch's."""

import random
import string

import pytest
import torch
from program import lathe, write_rows
from scoring import next_token_log_probs
from tiny_models import END, byte_tokenizer

TOKENIZER = byte_tokenizer()
# AdamW's first step changes a weight by -lr g / (|g| + eps). With lr = eps, both huge, that is -g.
REVEAL_GRADIENT = {"lr": 1e9, "adam_eps": 1e9, "clip": 0, "weight_decay": 0, "warmup": 0}


def pairs(answer_lengths):
    chance = random.Random(0)

    def letters(count):
        return "".join(chance.choices(string.ascii_letters, k=count))

    return [{"prompt": letters(chance.randint(1, 30)), "completion": letters(n)} for n in answer_lengths]


# With the end token, 2, 3, 50 and 200 trained tokens: a mean of means would be far from the true mean.
UNEVEN = pairs([1, 2, 49, 199])


def finetune(folder, rows, **flags):
    folder.mkdir(parents=True, exist_ok=True)
    data = write_rows(folder / "rows.jsonl", rows)
    lathe("finetune", data=data, out=folder, no_shuffle=True, **{"batch": len(rows), "steps": 1} | flags)
    return folder


def loss_of(model, rows):
    """The mean over every answer token and end token of the rows."""
    losses = []
    for row in rows:
        prompt, answer = TOKENIZER.encode(row["prompt"]), [*TOKENIZER.encode(row["completion"]), END]
        losses.append(-next_token_log_probs(model, prompt + answer)[-len(answer) :])
    return torch.cat(losses).mean()


def trained(model):
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def assert_same_change(before, ours, theirs, share):
    """Every tensor's change agrees with `theirs` to a share of its largest element."""
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        # Both sides round weights near 1 to f32, and some gradients, such as a key bias's, are all rounding.
        tolerance = share * expected.abs().max().item() + 2 * torch.finfo(torch.float32).eps
        error = (ours[name] - before[name] - expected).abs().max().item()
        assert error <= tolerance, name


def check_gradients(start, result, rows, metrics):
    loss = loss_of(start, rows)
    loss.backward()
    descent = {name: -weight.grad for name, weight in trained(start).items()}
    assert_same_change(trained(start), trained(result), descent, share=2e-4)
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert metrics["grad_norm"] == pytest.approx(
        torch.nn.utils.get_total_norm(descent.values()).item(), rel=1e-4
    )


def second_step(model, folder, method, rows=UNEVEN, **flags):
    """The gates start at zero, and so do the prompts' gradients. Gives the results of steps 1 and 2."""
    flags |= REVEAL_GRADIENT | {"model": model, "method": method, "beta1": 0, "schedule": "constant"}
    return [finetune(folder / str(steps), rows, steps=steps, **flags) for steps in (1, 2)]
