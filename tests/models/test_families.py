"""All that a family must do, against transformers and PEFT. The models are in tests/support/families."""

import functools
import json
import math
import random
import warnings

import lathe as package
import pytest
import torch
from gradients import REVEAL_GRADIENT, UNEVEN, check_gradients, finetune, loss_of
from launching import mpirun, run
from peft import LoraConfig, PeftModel, get_peft_model
from program import DEVICE, command_line, lathe, metrics_of, write_rows
from safetensors.torch import load_file
from scoring import (
    assert_close,
    assert_scores_like,
    lathe_log_probs,
    random_rows,
    reference_log_probs,
    run_on_ids,
)
from serving import Server
from tiny_families import all_families
from tiny_models import VOCABULARY, load

FAMILIES = all_families()
ROWS = random_rows((2, 17, 70))


class Case:
    def __init__(self, name, folder):
        self.family, self.root = FAMILIES[name], folder
        self.folder = self.family.save(folder / "model")
        self.reference = self.load()  # shared, so not to be changed

    def load(self, folder=None):
        return self.family.load(folder or self.folder)

    def load_adapter(self, folder):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message=".*missing adapter keys")
            return PeftModel.from_pretrained(self.load(), folder, is_trainable=True).eval()

    @functools.cached_property
    def adapter(self):
        """Made by PEFT. B is not zero, so A has a gradient."""
        torch.manual_seed(0)
        settings = {"r": 4, "lora_alpha": 6, "target_modules": self.family.targets} | self.family.lora
        model = get_peft_model(self.load(), LoraConfig(**settings))
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(weight, std=0.1)
        model.save_pretrained(self.root / "adapter")
        return self.root / "adapter"


@pytest.fixture(scope="module", params=FAMILIES)
def case(request, tmp_path_factory):
    return Case(request.param, tmp_path_factory.mktemp(request.param))


def check_reached_gradients(start, result, metrics):
    """What the loss does not reach, such as a vision tower, must come back as it was."""
    loss_of(start, UNEVEN[:1]).backward()
    results = dict(result.named_parameters())  # PEFT's wrappers of bare parameters change their order
    for name, before in start.named_parameters():
        after = results[name]
        if before.grad is None:
            assert torch.equal(before, after)
            before.requires_grad = after.requires_grad = False
    start.zero_grad()
    check_gradients(start, result, UNEVEN, metrics)


def test_packed_rows_score_as_each_does_alone_in_transformers(case):
    assert_scores_like(case.reference, model=case.folder)


def test_reference_backend(case):
    assert_scores_like(case.reference, random_rows((2, 45)), model=case.folder, device="reference")


@pytest.mark.parametrize(
    "recompute", ["none", *(pytest.param(n, marks=pytest.mark.long) for n in ("cheap", "mlp", "blocks"))]
)
def test_every_gradient_of_the_full_model(case, tmp_path, recompute):
    finetune(tmp_path, UNEVEN, model=case.folder, method="full", recompute=recompute, **REVEAL_GRADIENT)
    check_reached_gradients(case.load(), case.load(tmp_path), metrics_of(tmp_path)[0])


def test_every_gradient_of_an_adapter_from_peft(case, tmp_path):
    finetune(tmp_path, UNEVEN, model=case.folder, adapter=case.adapter, recompute="blocks", **REVEAL_GRADIENT)
    check_reached_gradients(
        case.load_adapter(case.adapter), case.load_adapter(tmp_path), metrics_of(tmp_path)[0]
    )


def test_peft_loads_a_new_adapter_and_transformers_its_merge(case, tmp_path):
    adapter = finetune(tmp_path / "adapter", UNEVEN[:3], model=case.folder, steps=2, lr=1e-2, warmup=0)
    ours = lathe_log_probs(ROWS, model=case.folder, adapter=adapter)
    assert (ours - reference_log_probs(case.reference, ROWS)).abs().max() > 0.05
    assert_close(ours, reference_log_probs(case.load_adapter(adapter), ROWS))
    lathe("export", model=case.folder, adapter=adapter, out=tmp_path / "merged")
    assert_close(ours, reference_log_probs(case.load(tmp_path / "merged"), ROWS))


def test_an_export_has_the_tensors_of_the_checkpoint(case, tmp_path):
    lathe("export", model=case.folder, out=tmp_path)
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (tmp_path, case.folder))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def test_a_program_file_scores_as_its_folder(case, tmp_path):
    lathe("export", model=case.folder, format="program", out=tmp_path / "model.lathe")
    assert_scores_like(case.reference, ROWS, model=tmp_path / "model.lathe")


def test_any_split_into_extensions_equals_one_pass(case):
    chance, length = random.Random(0), min(200, case.family.short_length or 200)
    ids, other = random_rows((length, length))
    other[:70] = ids[:70]
    with torch.no_grad():
        expected = [
            case.reference(input_ids=torch.tensor([row]), use_cache=False).logits[0] for row in (ids, other)
        ]
    cache = package.Cache(package.Model(case.folder, device=DEVICE, dtype="f32"), sequences=3, length=length)
    first = cache.sequence()
    assert_close(torch.from_dlpack(cache.extend([(first, ids[:70])], logits="all")), expected[0][:70])
    # One goes on from a fork, and the other finds the first page by its tokens.
    pending = [(first.fork(), ids, expected[0]), (cache.sequence(), other, expected[1])]
    assert_close(torch.from_dlpack(cache.extend([(pending[1][0], other[:80])])), expected[1][79:80])
    while pending:
        parts = [
            slice(len(sequence), len(sequence) + chance.choice([1, 1, 2, 7, 65])) for sequence, *_ in pending
        ]
        steps = list(zip(pending, parts, strict=True))
        logits = cache.extend([(sequence, row[part]) for (sequence, row, _), part in steps], logits="all")
        assert_close(torch.from_dlpack(logits), torch.cat([wanted[part] for (*_, wanted), part in steps]))
        pending = [entry for entry in pending if len(entry[0]) < length]


def test_samples_have_the_log_probs_of_transformers(case):
    flags = {"n": 2, "max_new_tokens": 20, "ignore_eos": True, "json": True}
    samples = run_on_ids("generate", random_rows((2, 130)), model=case.folder, **flags)
    assert len(samples) == 4
    for row in samples:
        assert_close(
            row["logprobs"], reference_log_probs(case.reference, [row["prompt_ids"] + row["ids"]])[-20:]
        )


def test_qlora_starts_near_the_exact_loss_and_learns(case, tmp_path):
    finetune(tmp_path, UNEVEN, model=case.folder, quantize="int8", steps=4, lr=3e-3, warmup=0)
    losses = [row["loss"] for row in metrics_of(tmp_path)]
    with torch.no_grad():
        assert losses[0] == pytest.approx(loss_of(case.reference, UNEVEN).item(), rel=0.01)
    assert losses[-1] < losses[0] - 0.05


def test_pretraining_from_its_config(case, tmp_path):
    (tmp_path / "text.txt").write_text("Turn the handle slowly. " * 100)
    flags = {"tokenizer": case.folder, "seq": 32, "batch": 4, "steps": 8, "lr": 5e-3, "warmup": 0}
    lathe("pretrain", shape=case.folder, data=tmp_path / "text.txt", out=tmp_path, **flags)
    losses = [row["loss"] for row in metrics_of(tmp_path)]
    assert losses[0] == pytest.approx(math.log(VOCABULARY), abs=0.5)
    assert losses[-1] < losses[0] - 0.5
    assert "text_config" not in json.loads((tmp_path / "config.json").read_text())
    assert_scores_like(load(tmp_path), ROWS, model=tmp_path)


@pytest.mark.long
def test_every_gradient_under_zero_3(case, tmp_path):
    flags = {
        "data": write_rows(tmp_path / "rows.jsonl", UNEVEN),
        "batch": len(UNEVEN),
        "steps": 1,
        "threads": 1,
    }
    flags |= REVEAL_GRADIENT | {"model": case.folder, "method": "full", "zero": 3, "out": tmp_path}
    run(mpirun(2) + command_line("finetune", **flags))
    check_reached_gradients(case.load(), case.load(tmp_path), metrics_of(tmp_path)[0])


@pytest.mark.long
def test_a_server_continues_a_cached_prefix(case):
    [ids] = random_rows((140,))
    with Server(model=case.folder, context=case.family.short_length or 200) as server:
        for prompt in (ids[:130], ids):
            answer = server.complete(prompt, {"ignore_eos": True}, max_tokens=5, logprobs=0)
            [choice] = answer.choices
            expected = reference_log_probs(case.reference, [prompt + choice.token_ids])
            assert_close(choice.logprobs.token_logprobs, expected[-5:])
