"""What only mixtures of experts have. test_families.py covers the rest."""

import json
import shutil

import pytest
import torch
from gradients import REVEAL_GRADIENT, TOKENIZER, UNEVEN, assert_same_change, finetune, trained
from peft import PeftModel
from program import lathe, metrics_of, refusal
from safetensors.torch import load_file, save_file
from scoring import assert_close, assert_scores_like, lathe_log_probs, random_rows, reference_log_probs
from tiny_families import all_families
from tiny_models import END, edit_json, load
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

FAMILIES = all_families()
ROWS = random_rows((2, 17, 70))
BALANCE_WEIGHT = 0.7


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return FAMILIES["qwen3_moe"].save(tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    return FAMILIES["gpt_oss"].save(tmp_path_factory.mktemp("gpt_oss"))


def with_tensors(base, folder, tensors):
    shutil.copytree(base, folder)
    save_file(tensors, folder / "model.safetensors")
    return folder


def losses_of(model, row):
    """The row's trained tokens, their summed loss, and the balance loss over the tokens that are read."""
    prompt, answer = TOKENIZER.encode(row["prompt"]), [*TOKENIZER.encode(row["completion"]), END]
    ids = torch.tensor(prompt + answer)
    output = model(input_ids=ids[None, :-1], use_cache=False, output_router_logits=True)
    losses = torch.nn.functional.cross_entropy(output.logits[0], ids[1:], reduction="none")
    return len(answer), losses[-len(answer) :].sum(), output.aux_loss


@pytest.mark.parametrize(("family", "recompute"), [("qwen", "none"), ("gpt_oss", "blocks")])
def test_each_micro_batch_adds_its_balance_loss_by_its_trained_tokens(family, recompute, request, tmp_path):
    base = shutil.copytree(request.getfixturevalue(family), tmp_path / "base")
    edit_json(base / "config.json", output_router_logits=True, router_aux_loss_coef=BALANCE_WEIGHT)
    rows = [
        {"prompt": "A long way round the hill", "completion": "s"},
        {"prompt": "On", "completion": " and on it went"},
    ]
    # No micro-batch holds both rows.
    flags = REVEAL_GRADIENT | {"method": "full", "max_tokens": 30, "recompute": recompute}
    result = finetune(tmp_path / "result", rows, model=base, **flags)

    start = load(base)
    counts, sums, balances = zip(*(losses_of(start, row) for row in rows), strict=True)
    loss = sum(sums) / sum(counts)
    balance = sum(count * value for count, value in zip(counts, balances, strict=True)) / sum(counts)
    (loss + BALANCE_WEIGHT * balance).backward()
    descent = {name: -weight.grad for name, weight in trained(start).items()}
    assert_same_change(trained(start), trained(load(result)), descent, share=2e-4)
    [metrics] = metrics_of(result)
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert metrics["balance_loss"] == pytest.approx(balance.item(), abs=1e-4)


def test_only_the_active_experts_count_as_flops(qwen, tmp_path):
    def flops(top):
        base = shutil.copytree(qwen, tmp_path / f"base{top}")
        edit_json(base / "config.json", num_experts_per_tok=top)
        [row] = metrics_of(finetune(tmp_path / str(top), UNEVEN[:2], model=base, method="full"))
        assert "balance_loss" not in row
        return 1e12 * row["tflops"] * row["seconds"] / row["tokens"]

    # Forward and two gradients, of three matrices in each of two layers.
    assert flops(3) - flops(2) == pytest.approx(3 * 2 * 3 * 2 * 128 * 32, rel=1e-3)


def test_stacked_experts_load_and_are_saved_stacked(qwen, tmp_path):
    reference = load(qwen)
    stacked = {name: weight.contiguous() for name, weight in reference.state_dict().items()}
    assert stacked.keys() != load_file(qwen / "model.safetensors").keys()
    folder = with_tensors(qwen, tmp_path / "stacked", stacked)
    assert_scores_like(reference, ROWS, model=folder)
    lathe("export", model=folder, out=tmp_path / "export")
    torch.testing.assert_close(load_file(tmp_path / "export/model.safetensors"), stacked, atol=0, rtol=0)


def test_a_missing_expert_is_named(qwen, tmp_path):
    tensors, name = load_file(qwen / "model.safetensors"), "model.layers.1.mlp.experts.4.up_proj.weight"
    del tensors[name]
    assert f"missing: {name}" in refusal(
        "export", model=with_tensors(qwen, tmp_path / "m", tensors), out=tmp_path / "o"
    )


def test_mxfp4_unpacks_as_in_transformers(gpt_oss, tmp_path):
    torch.manual_seed(0)
    packed, unpacked = load_file(gpt_oss / "model.safetensors"), {}
    for name in [name for name in packed if name.endswith("_proj")]:
        experts, inputs, outputs = packed.pop(name).shape
        blocks = packed[f"{name}_blocks"] = torch.randint(
            256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8
        )
        scales = packed[f"{name}_scales"] = torch.randint(120, 125, blocks.shape[:-1], dtype=torch.uint8)
        unpacked[name] = convert_moe_packed_tensors(blocks, scales).float()
    folder = with_tensors(gpt_oss, tmp_path / "packed", packed)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    lathe("export", model=folder, out=tmp_path / "export")
    exported = load_file(tmp_path / "export/model.safetensors")
    torch.testing.assert_close({name: exported[name] for name in unpacked}, unpacked, atol=0, rtol=0)
    assert_scores_like(load(tmp_path / "export"), ROWS, model=folder)


@pytest.mark.parametrize(
    ("flags", "parameters"),
    [
        ({"lora_dropout": 0.1}, ["mlp.experts.down_proj", "mlp.experts.gate_up_proj"]),
        ({"lora_targets": "gate_proj,up_proj,gate"}, ["mlp.experts.gate_up_proj", "mlp.gate.weight"]),
        ({"lora_targets": "q_proj,layers.1.mlp.experts.down_proj"}, ["model.layers.1.mlp.experts.down_proj"]),
        ({"lora_targets": "q_proj"}, None),
    ],
)
def test_peft_loads_any_choice_of_targets(qwen, tmp_path, flags, parameters):
    adapter = finetune(tmp_path, UNEVEN[:3], model=qwen, steps=2, lr=1e-2, warmup=0, **flags)
    assert json.loads((adapter / "adapter_config.json").read_text()).get("target_parameters") == parameters
    theirs = reference_log_probs(PeftModel.from_pretrained(load(qwen), adapter), ROWS)
    assert_close(lathe_log_probs(ROWS, model=qwen, adapter=adapter), theirs)


def test_half_of_a_stack_cannot_be_adapted(qwen, tmp_path):
    data = tmp_path / "rows.jsonl"
    data.write_text(json.dumps(UNEVEN[0]))
    assert "Name both" in refusal(
        "finetune", model=qwen, data=data, out=tmp_path / "o", lora_targets="up_proj"
    )


def test_a_checkpoint_of_transposed_experts_loads_as_a_model(gpt_oss, tmp_path):
    result = finetune(tmp_path, UNEVEN[:2], model=gpt_oss, method="full", lr=1e-3, warmup=0, save_every=1)
    [manifest] = result.rglob("shard-00000-of-*")
    assert_scores_like(load(result), ROWS, model=manifest.parent)
