"""The LSTM language model in the real commands, against one made of torch.nn's layers."""

import json
from pathlib import Path

import pytest
import torch
from program import DEVICE, lathe, metrics_of, refusal, write_rows
from published import shared_data
from safetensors.torch import load_file, save_file
from scoring import assert_close, lathe_log_probs, random_rows, run_on_ids

# What version 1 of the config holds. Never change the file.
FROZEN_CONFIG = json.loads((Path(__file__).parent / "lstm_config_v1.json").read_text())
VARIANTS = {"frozen": {}, "projected": {"input_size": 9, "proj_size": 7, "bias": False, "num_layers": 3}}
TEXT = b"Round and round it goes, and where it stops, nobody knows.\n" * 3


class LanguageModel(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        keys = ("input_size", "hidden_size", "num_layers", "bias", "dropout", "proj_size")
        width = config["proj_size"] or config["hidden_size"]
        self.embedding = torch.nn.Embedding(config["vocab_size"], config["input_size"])
        self.lstm = torch.nn.LSTM(**{key: config[key] for key in keys}, batch_first=True)
        self.lm_head = torch.nn.Linear(width, config["vocab_size"], bias=False)

    def forward(self, ids):
        return self.lm_head(self.lstm(self.embedding(ids))[0]).log_softmax(-1)

    def log_probs(self, ids):
        ids = torch.as_tensor(ids)
        return self(ids[..., :-1]).gather(-1, ids[..., 1:, None])[..., 0]


def saved_model(folder, **changes):
    """With weights large enough that mistakes show."""
    torch.manual_seed(0)
    config = FROZEN_CONFIG | changes
    model = LanguageModel(config)
    model.load_state_dict({name: 3 * weight for name, weight in model.state_dict().items()})
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "text.txt").write_bytes(TEXT)
    save_file(model.state_dict(), folder / "model.safetensors")
    return model


def pretrain(folder, out="out", **flags):
    lathe("pretrain", data=folder / "text.txt", out=folder / out, tokenizer="bytes", **flags)
    return folder / out


@pytest.mark.parametrize("name", VARIANTS)
def test_scores_and_every_gradient(tmp_path, name):
    model, rows = saved_model(tmp_path, **VARIANTS[name]), random_rows(vocabulary=256)
    expected = torch.cat([model.log_probs(ids) for ids in rows]).detach()
    assert_close(lathe_log_probs(rows, model=tmp_path), expected, 1e-4)

    # AdamW's first step changes a weight by -lr g / (|g| + eps). With lr = eps, both huge, that is -g.
    reveal = {"lr": 1e9, "adam_eps": 1e9, "clip": 0, "weight_decay": 0, "warmup": 0}
    out = pretrain(tmp_path, model=tmp_path, seq=40, batch=4, steps=1, no_shuffle=True, **reveal)
    loss = -model.log_probs([list(TEXT[start : start + 41]) for start in range(0, 160, 40)]).mean()
    loss.backward()
    assert metrics_of(out)[0]["loss"] == pytest.approx(loss.item(), abs=1e-5)
    after = load_file(out / "model.safetensors")
    for key, weight in model.named_parameters():
        rounding = torch.finfo(torch.float32).eps * weight.abs().max().item()
        assert_close(
            weight.detach() - after[key], weight.grad, 1e-5 * weight.grad.abs().max().item() + rounding
        )


def test_a_pretrained_model_loads_in_pytorch_and_samples_alike(tmp_path):
    (tmp_path / "text.txt").write_bytes(TEXT)
    out = pretrain(tmp_path, arch="lstm", layers=2, hidden=24, seq=32, batch=4, steps=60, lr=2e-2)
    assert metrics_of(out)[-1]["loss"] < metrics_of(out)[0]["loss"] / 2
    assert json.loads((out / "config.json").read_text()).items() >= FROZEN_CONFIG.items()
    model = LanguageModel(FROZEN_CONFIG).requires_grad_(False)
    model.load_state_dict(load_file(out / "model.safetensors"))

    prompts = [list(TEXT[:length]) for length in (1, 40, 60, 130)]
    for row in run_on_ids("generate", prompts, model=out, temperature=0, max_new_tokens=12, json=True):
        expected = model(torch.tensor(row["prompt_ids"] + row["ids"][:-1]))[-12:].max(-1)
        assert row["ids"] == expected.indices.tolist()
        assert_close(row["logprobs"], expected.values, 1e-4)


def test_dropout_follows_the_seed_across_a_resume(tmp_path):
    saved_model(tmp_path, dropout=0.5)
    flags = {"model": tmp_path, "seq": 16, "batch": 4, "steps": 4, "no_shuffle": True, "deterministic": True}
    pretrain(tmp_path, "resumed", stop_after=2, status=75, **flags)
    whole, resumed, other = (
        [row["loss"] for row in metrics_of(pretrain(tmp_path, out, seed=seed, **flags))]
        for out, seed in (("whole", None), ("resumed", None), ("other", 5))
    )
    assert whole == resumed
    assert whole[0] != other[0]


def test_flags_of_transformers_are_refused(tmp_path):
    (tmp_path / "text.txt").write_bytes(TEXT)
    assert "--heads" in refusal(
        "pretrain", data=tmp_path / "text.txt", out=tmp_path / "out", arch="lstm", heads=2
    )


def test_lora_is_refused(tmp_path):
    saved_model(tmp_path)
    out = pretrain(tmp_path, model=tmp_path, seq=8, batch=1, steps=1)
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "completion": "b"}])
    assert "--method full" in refusal("finetune", model=out, data=rows, out=tmp_path / "adapter")


def test_every_length_runs_the_same_few_kernels(tmp_path):
    saved_model(tmp_path)
    for length in (1, 77, 4096):
        lathe_log_probs([[1] * (length + 1)], model=tmp_path, trace=tmp_path / "trace.json")
        events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
        kernels = [event["name"] for event in events if event.get("args", {}).get("scope")]
        assert kernels == ["embedding", "lstm", "lstm", "embedding", "linear_cross_entropy", "sum"]


@pytest.mark.long
def test_a_character_model_reaches_pytorchs_validation_loss(tmp_path):
    """Each side draws its own initial weights and batches. Lathe runs in the device's default type."""
    steps, batch, seq, hidden, rate = 1000, 32, 64, 128, 3e-3
    file = shared_data("tinyshakespeare.txt")
    run = {"steps": steps, "batch": batch, "seq": seq, "lr": rate, "warmup": 0, "schedule": "constant"}
    run |= {"weight_decay": 0, "beta1": 0.9, "beta2": 0.999, "clip": 1, "val_split": 0.1, "dtype": None}
    lathe("pretrain", data=file, out=tmp_path, tokenizer="bytes", arch="lstm", layers=1, hidden=hidden, **run)
    ours = metrics_of(tmp_path, "val_loss")[-1]["val_loss"]

    torch.manual_seed(0)
    ids = torch.tensor(list(file.read_bytes()))
    training, held_out = ids.tensor_split([len(ids) * 9 // 10])
    windows = training.unfold(0, seq + 1, 1)
    model = LanguageModel(FROZEN_CONFIG | {"input_size": hidden, "hidden_size": hidden, "num_layers": 1})
    optimizer = torch.optim.Adam(model.parameters(), rate)
    for _ in range(steps):
        (-model.log_probs(windows[torch.randint(len(windows), (batch,))]).mean()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        theirs = -model.log_probs(held_out.unfold(0, seq + 1, seq)).mean().item()
    print(f"validation loss on {DEVICE}: Lathe {ours:.4f}, PyTorch {theirs:.4f}")
    assert ours == pytest.approx(theirs, rel=0.02)
