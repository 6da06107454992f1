"""Gradients and optimizer steps of the real commands, against PyTorch and PEFT."""

import math

import pytest
import torch
from gradients import (
    REVEAL_GRADIENT,
    UNEVEN,
    assert_same_change,
    check_gradients,
    finetune,
    loss_of,
    pairs,
    trained,
)
from peft import PeftModel
from program import lathe, metrics_of, rows_of, write_rows
from safetensors.torch import load_file
from scoring import assert_close, assert_scores_like
from tiny_models import END, FAMILIES, load
from transformers import AutoTokenizer

GRADIENT_VARIANTS = [
    *FAMILIES,
    *["llama-tied", "llama-biases", "llama-wide-heads", "llama-gelu", "rope-yarn", "qwen3-biases-windows"],
    *["gpt2-untied-relu", "gpt2-layer-scaled"],
]


def load_result(base, folder, method):
    if method == "full":
        return load(folder)
    return PeftModel.from_pretrained(load(base), folder, is_trainable=True)


def load_start(base, folder, method, **flags):
    """The weights that a run starts from. An adapter's are random: a negligible step saves them."""
    if method == "full":
        return load(base)
    finetune(folder, UNEVEN[:1], model=base, lr=1e-30, **flags)
    return load_result(base, folder, method)


@pytest.mark.parametrize("name", GRADIENT_VARIANTS)
def test_every_gradient_of_a_full_model(tiny, tmp_path, name):
    finetune(tmp_path, UNEVEN, model=tiny(name), method="full", **REVEAL_GRADIENT)
    check_gradients(load(tiny(name)), load(tmp_path), UNEVEN, metrics_of(tmp_path)[0])


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        *((name, None) for name in FAMILIES),
        ("llama-wide-heads", "q_proj,v_proj"),
        ("llama-biases", "up_proj"),
    ],
)
def test_every_gradient_of_an_adapter(tiny, tmp_path, name, targets):
    """B starts at zero, and so does the gradient of A, so the second step is the one to check."""
    # Without momentum, it too changes each weight by -g.
    flags = {"model": tiny(name), "lora_rank": 5, "lora_alpha": 3.5, "lora_targets": targets}
    flags |= REVEAL_GRADIENT | {"beta1": 0, "schedule": "constant"}
    first, second = (finetune(tmp_path / str(steps), UNEVEN, steps=steps, **flags) for steps in (1, 2))
    start, result = (load_result(tiny(name), folder, "lora") for folder in (first, second))
    check_gradients(start, result, UNEVEN, metrics_of(second)[1])
    assert all(weight.grad.abs().max() > 1e-4 for weight in trained(start).values())


@pytest.mark.parametrize(
    "flags", [{"max_tokens": 240}, {"recompute": "cheap"}, {"recompute": "blocks"}, {"threads": 3}], ids=str
)
@pytest.mark.parametrize("name", ["qwen3", "gpt2"])
def test_gradients_do_not_depend_on_how_the_step_is_run(tiny, tmp_path, name, flags):
    finetune(tmp_path, UNEVEN, model=tiny(name), method="full", **REVEAL_GRADIENT, **flags)
    check_gradients(load(tiny(name)), load(tmp_path), UNEVEN, metrics_of(tmp_path)[0])


@pytest.mark.parametrize("name", FAMILIES)
def test_bf16_gradients_are_as_accurate_as_those_of_autocast(tiny, tmp_path, name):
    finetune(tmp_path, UNEVEN, model=tiny(name), method="full", dtype="bf16", **REVEAL_GRADIENT)
    model = load(tiny(name))
    weights = list(model.parameters())
    flat = torch.nn.utils.parameters_to_vector
    exact = flat(torch.autograd.grad(loss_of(model, UNEVEN), weights))
    with torch.autocast("cpu", torch.bfloat16):
        loss = loss_of(model, UNEVEN)
    theirs = torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, weights)])
    ours = flat(weights) - flat(load(tmp_path).parameters())
    assert (ours - exact).norm() < 1.5 * (theirs - exact).norm()


STEPS, BATCH, WARMUP, PEAK, FLOOR = 20, 6, 4, 2e-3, 2e-4


def learning_rate(step, schedule):
    if step < WARMUP:
        return PEAK * (step + 1) / WARMUP
    done = (step - WARMUP) / (STEPS - WARMUP)
    left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}[schedule]
    return FLOOR + (PEAK - FLOOR) * left


@pytest.mark.parametrize(
    ("name", "method", "schedule"),
    [
        ("llama-biases", "full", "cosine"),
        ("gpt2", "full", "linear"),
        ("qwen3", "lora", "cosine"),
        ("gpt2", "lora", "constant"),
    ],
)
def test_twenty_optimizer_steps(tiny, tmp_path, name, method, schedule):
    rows, held_out = pairs(range(3, 43)), UNEVEN[:3]
    # An epsilon well above rounding error keeps Adam from magnifying gradients that should be zero.
    adam = {"beta1": 0.8, "beta2": 0.95, "adam_eps": 1e-5, "weight_decay": 0.3, "clip": 0.7}
    run = {
        "steps": STEPS,
        "batch": BATCH,
        "warmup": WARMUP,
        "lr": PEAK,
        "min_lr": FLOOR,
        "schedule": schedule,
    }
    # A step has several micro-batches of 80 tokens, and the run takes three epochs.
    run |= {"max_tokens": 80, "val_data": write_rows(tmp_path / "held-out.jsonl", held_out)}
    out = finetune(tmp_path / "out", rows, model=tiny(name), method=method, **adam, **run)

    model = load_start(tiny(name), tmp_path / "start", method)
    weights = trained(model)
    before = {key: weight.detach().clone() for key, weight in weights.items()}
    groups = [
        {"params": [w for w in weights.values() if w.ndim == 2], "weight_decay": adam["weight_decay"]},
        {"params": [w for w in weights.values() if w.ndim == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(adam["beta1"], adam["beta2"]), eps=adam["adam_eps"])
    validation = [loss_of(model, held_out).item()]
    for step, metrics in zip(range(STEPS), metrics_of(out), strict=True):
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(step, schedule)
        loss = loss_of(model, [rows[(step * BATCH + i) % len(rows)] for i in range(BATCH)])
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), adam["clip"]).item()
        optimizer.step()
        optimizer.zero_grad()
        assert metrics["lr"] == pytest.approx(learning_rate(step, schedule))
        assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-4)
        assert metrics["grad_norm"] == pytest.approx(norm, rel=1e-4)
    validation.append(loss_of(model, held_out).item())

    assert max(row["grad_norm"] for row in metrics_of(out)) > adam["clip"]
    assert_close([row["val_loss"] for row in metrics_of(out, "val_loss")], validation, 1e-4)
    change = {key: weights[key].detach() - before[key] for key in weights}
    assert_same_change(before, trained(load_result(tiny(name), out, method)), change, share=2e-3)


@pytest.mark.parametrize("name", FAMILIES)
def test_transformers_loads_a_full_fine_tune(tiny, tmp_path, name):
    finetune(tmp_path, UNEVEN, model=tiny(name), method="full", steps=2, lr=1e-2)
    assert_scores_like(load(tmp_path), model=tmp_path)
    assert (
        load_file(tmp_path / "model.safetensors").keys() == load_file(tiny(name) / "model.safetensors").keys()
    )
    ours, original = AutoTokenizer.from_pretrained(tmp_path), AutoTokenizer.from_pretrained(tiny(name))
    assert ours.encode("Turn, café<|end|>") == original.encode("Turn, café<|end|>")
    assert ours.eos_token_id == END


@pytest.mark.parametrize("tokenizer", ["bytes", "folder"])
@pytest.mark.parametrize("arch", ["llama", "gpt"])
def test_transformers_loads_a_pretrained_model(tiny, tmp_path, arch, tokenizer):
    text = "Round and round it goes — naïvely, 円.\n"
    (tmp_path / "text.txt").write_text(text * 40, encoding="utf-8")
    out = tmp_path / "model"
    shape = {"arch": arch, "layers": 2, "hidden": 64, "heads": 2, "seq": 64}
    source = tiny("llama") if tokenizer == "folder" else tokenizer
    lathe(
        "pretrain", data=tmp_path / "text.txt", out=out, tokenizer=source, steps=30, batch=4, lr=5e-3, **shape
    )
    assert metrics_of(out)[-1]["loss"] < metrics_of(out)[0]["loss"] / 2

    saved = AutoTokenizer.from_pretrained(out)
    ids = saved.encode(text)
    assert rows_of(lathe("tokenize", tokenizer=source, text=text).stdout) == [ids]
    assert saved.decode(ids, skip_special_tokens=True) == text
    assert_scores_like(load(out), [ids], model=out)
