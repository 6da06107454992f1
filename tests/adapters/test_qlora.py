"""Adapters that are trained beside quantized weights."""

import pytest
import torch
from gradients import UNEVEN, check_gradients, finetune, loss_of, second_step, trained
from llama_adapter import adapted
from peft import PeftModel
from program import lathe, metrics_of, refusal, rows_of, write_rows
from published import SMOLLM2, hub_model, shared_data
from quantized import load_quantized
from safetensors import safe_open

ROWS = UNEVEN[:3]


def load_tuned(base, kind, method, folder):
    model = load_quantized(base, kind)
    if method == "lora":
        return PeftModel.from_pretrained(model, folder, is_trainable=True)
    return adapted(model, method, folder)


@pytest.mark.parametrize(("method", "kind"), [("lora", "int4"), ("adapter", "int8"), ("adapter-v2", "int4")])
def test_gradients_are_those_of_the_quantized_model(tiny, tmp_path, method, kind):
    base = tiny("qwen3")

    def step_on(device):
        folders = second_step(base, tmp_path / device, method, ROWS, quantize=kind, device=device)
        return *(load_tuned(base, kind, method, folder) for folder in folders), metrics_of(folders[1])[1]

    start, result, metrics = step_on("reference")
    check_gradients(start, result, ROWS, metrics)

    # The CPU also rounds each matmul's inputs, by up to 1/254 of a block's largest.
    start, result, _ = step_on("cpu")
    flat, weights = torch.nn.utils.parameters_to_vector, list(trained(start).values())
    exact = torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss_of(start, ROWS), weights)])
    assert torch.cosine_similarity(flat(weights) - flat(trained(result).values()), exact, dim=0) > 0.99


def test_the_type_is_a_setting_of_the_run_and_the_adapter_notes_it(tiny, tmp_path):
    flags = {
        "model": tiny("gpt2"),
        "data": write_rows(tmp_path / "rows.jsonl", ROWS),
        "out": tmp_path,
        "steps": 3,
    }
    lathe("finetune", quantize="int4", stop_after=1, status=75, **flags)
    assert "--quantize was int4 and is now off" in refusal("finetune", **flags)
    lathe("finetune", quantize="int4", **flags)
    with safe_open(tmp_path / "adapter_model.safetensors", "pt") as file:
        assert file.metadata()["lathe_base_quantization_v1"] == "int4"
    flags = {"adapter": tmp_path, "prompt": "a", "max_new_tokens": 1}
    assert "trained with --quantize int4" in lathe("generate", **flags).stderr
    assert "trained with" not in lathe("generate", quantize="int4", **flags).stderr


def test_a_full_fine_tune_cannot_be_quantized(tiny, tmp_path):
    message = refusal(
        "finetune", model=tiny("gpt2"), data="unread", out=tmp_path, method="full", quantize="int8"
    )
    assert "--method lora" in message


@pytest.mark.long
def test_qlora_learns_as_lora_does(tmp_path):
    rows = rows_of(shared_data("gsm8k-train.jsonl").read_text())
    flags = {
        "model": hub_model(SMOLLM2),
        "dtype": None,
        "steps": 60,
        "batch": 3,
        "lr": 5e-4,
    }
    flags |= {"val_data": write_rows(tmp_path / "held-out.jsonl", rows[-50:])}
    before, after = {}, {}
    for kind in (None, "int8", "int4"):
        out = finetune(tmp_path / str(kind), rows[:180], quantize=kind, **flags)
        before[kind], after[kind] = (row["val_loss"] for row in metrics_of(out, "val_loss"))
    print(f"held-out loss before: {before}, after: {after}")
    assert after["int8"] == pytest.approx(after[None], rel=0.01)
    assert after["int4"] - after[None] <= before["int4"] - before[None]
