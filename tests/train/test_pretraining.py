"""The models that `pretrain` makes, part by part and over a whole run, against PyTorch."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
from program import lathe, metrics_of, rows_of
from published import shared_data
from safetensors.torch import load_file, save_file
from scoring import assert_close, assert_scores_like, lathe_log_probs, random_rows
from tiny_models import load
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

TEXT = "Round and round it goes — naïvely, 円. It's 42 turns.\n" * 20
ROWS = random_rows((2, 17, 70), vocabulary=257)
SIZES = {"layers": 2, "hidden": 48, "heads": 4, "ffn": 72, "seq": 16, "max_positions": 70}
PARTS = {
    "llama": {"norm": "rmsnorm", "activation": "swiglu", "positions": "rope", "biases": "no"},
    "gpt": {"norm": "layernorm", "activation": "gelu-tanh", "positions": "learned", "biases": "yes"},
}
FUNCTIONS = {
    "swiglu": F.silu,
    "silu": F.silu,
    "geglu": F.gelu,
    "gelu": F.gelu,
    "reglu": F.relu,
    "relu": F.relu,
}
FUNCTIONS["gelu-tanh"] = lambda x: F.gelu(x, approximate="tanh")


def pretrain(folder, **flags):
    """Large weights, and steps that move norm weights and biases, so that every part matters."""
    folder.mkdir(exist_ok=True)
    (folder / "text.txt").write_text(TEXT, encoding="utf-8")
    run = {"init_std": 0.2, "steps": 3, "batch": 2, "lr": 0.03}
    lathe("pretrain", data=folder / "text.txt", out=folder, **SIZES | run | flags)
    return folder


def rope(x, base, share):
    """RoPE as Megatron has it, on a head's leading columns. Lathe keeps those at the start of each half."""
    width, half = x.shape[-1], int(x.shape[-1] * share) // 2
    first, rest, second, others = x.split([half, width // 2 - half] * 2, -1)
    angles = torch.outer(torch.arange(x.shape[-2]), base ** -(torch.arange(half) / half))
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest, others], -1)


def custom_log_probs(weights, ids, flags):
    """What the flags describe, in plain PyTorch. It has to use every tensor."""
    part, unused = SIZES | PARTS[flags["arch"]] | flags, dict(weights)

    def linear(x, name):
        return F.linear(
            x, unused.pop(f"{name}.weight"), unused.pop(f"{name}.bias") if part["biases"] == "yes" else None
        )

    def norm(x, name):
        weight, epsilon = unused.pop(f"{name}.weight"), part.get("norm_eps", 1e-5)
        if part["norm"] == "rmsnorm":
            return F.rms_norm(x, weight.shape, weight, epsilon)
        return F.layer_norm(x, weight.shape, weight, unused.pop(f"{name}.bias"), epsilon)

    ids, table = torch.tensor(ids), unused.pop("model.embed_tokens.weight")
    x = table[ids[:-1]]
    if part["positions"] == "learned":
        x = x + unused.pop("model.embed_positions.weight")[: len(x)]
    width = part.get("head_width", part["hidden"] // part["heads"])
    for layer in range(part["layers"]):
        block = f"model.layers.{layer}"
        h = norm(x, f"{block}.input_layernorm")
        q, k, v = (
            linear(h, f"{block}.self_attn.{n}_proj").view(len(x), -1, width).transpose(0, 1) for n in "qkv"
        )
        assert (len(q), len(k)) == (part["heads"], part.get("kv_heads", part["heads"]))
        if part["positions"] == "rope":
            q, k = (rope(t, part.get("rope_base", 1e4), part.get("rope_share", 1)) for t in (q, k))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + linear(mixed.transpose(0, 1).flatten(1), f"{block}.self_attn.o_proj")
        h, function = norm(x, f"{block}.post_attention_layernorm"), FUNCTIONS[part["activation"]]
        up = linear(h, f"{block}.mlp.up_proj")
        wide = (
            function(linear(h, f"{block}.mlp.gate_proj")) * up
            if "glu" in part["activation"]
            else function(up)
        )
        x = x + linear(wide, f"{block}.mlp.down_proj")
    logits = (
        norm(x, "model.norm") @ (unused.pop("lm_head.weight") if part.get("tied_head") == "no" else table).T
    )
    assert not unused
    return logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def assert_computes(folder, flags):
    weights = load_file(folder / "model.safetensors")
    expected = torch.cat([custom_log_probs(weights, ids, flags) for ids in ROWS])
    assert_close(lathe_log_probs(ROWS, model=folder), expected)


@pytest.mark.parametrize(
    ("model_type", "flags"),
    [
        ("llama", {"arch": "llama", "biases": "yes", "tied_head": "no", "kv_heads": 2, "head_width": 20}),
        ("llama", {"arch": "llama", "activation": "geglu", "norm_eps": 0.1, "rope_base": 50, "dropout": 0.2}),
        ("llama", PARTS["llama"] | {"arch": "gpt", "activation": "reglu"}),
        ("lathe_transformer", {"arch": "llama", "norm": "layernorm", "norm_eps": 0.1}),
        ("lathe_transformer", {"arch": "llama", "activation": "silu"}),
        ("lathe_transformer", {"arch": "llama", "positions": "learned"}),
        ("lathe_transformer", {"arch": "llama", "positions": "none", "tied_head": "no"}),
        ("lathe_transformer", {"arch": "llama", "rope_share": 0.5, "rope_base": 50, "kv_heads": 1}),
        ("lathe_transformer", {"arch": "llama", "heads": 5, "head_width": 8}),
        ("lathe_transformer", {"arch": "gpt", "norm": "rmsnorm", "activation": "relu"}),
        ("lathe_transformer", {"arch": "gpt", "activation": "swiglu"}),
        ("lathe_transformer", {"arch": "gpt", "positions": "rope", "activation": "gelu"}),
        ("lathe_transformer", {"arch": "gpt", "biases": "no"}),
        ("lathe_transformer", {"arch": "gpt", "kv_heads": 2}),
        ("lathe_transformer", {"arch": "gpt", "head_width": 7}),
    ],
    ids=str,
)
def test_each_part_computes_what_pytorch_does(tmp_path, model_type, flags):
    pretrain(tmp_path, **flags)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == model_type
    assert_computes(tmp_path, flags)
    if model_type == "llama":
        assert_scores_like(load(tmp_path), ROWS, model=tmp_path)


def test_a_gpt_keeps_transformers_form_where_it_can(tmp_path):
    flags = {
        "activation": "gelu",
        "tied_head": "no",
        "norm_eps": 0.1,
        "dropout": 0.2,
        "attention_dropout": 0.3,
    }
    model = load(pretrain(tmp_path, arch="gpt", vocab_size=300, **flags))
    expected = {
        "model_type": "gpt2",
        "activation_function": "gelu",
        "tie_word_embeddings": False,
        "vocab_size": 300,
    }
    expected |= {"layer_norm_epsilon": 0.1, "embd_pdrop": 0.2, "resid_pdrop": 0.2, "attn_pdrop": 0.3}
    assert model.config.to_dict().items() >= expected.items()
    assert_scores_like(model, ROWS, model=tmp_path)


@pytest.mark.parametrize("dropout", ["dropout", "attention_dropout"])
def test_dropout_acts_in_training_only(tmp_path, dropout):
    plain, dropped = (pretrain(tmp_path / str(rate), val_split=0.1, **{dropout: rate}) for rate in (0, 0.5))
    assert metrics_of(plain, "val_loss")[0]["val_loss"] == metrics_of(dropped, "val_loss")[0]["val_loss"]
    assert abs(metrics_of(plain)[0]["loss"] - metrics_of(dropped)[0]["loss"]) > 1e-3


# Users' models hold this config and the tensor names of custom_log_probs(), so neither may change.
CUSTOM_VERSION_1 = """{"model_type": "lathe_transformer", "format_version": 1, "norm": "layernorm",
    "norm_eps": 0.01, "gated": false, "bias": true, "positions": "rope", "rope_theta": 50.0, "rotary_dim": 4,
    "vocab_size": 257, "hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 72, "max_position_embeddings": 70,
    "hidden_act": "gelu_new", "attention_dropout": 0.1, "initializer_range": 0.02,
    "tie_word_embeddings": true, "lathe_training_v1": {"hidden_dropout": 0.1, "scale_output_init": true}}"""


def test_version_one_of_a_custom_architecture_loads_in_every_command(tmp_path):
    shapes = {"input_layernorm": (48,), "post_attention_layernorm": (48,), "mlp.up_proj": (72, 48)}
    shapes |= {"mlp.down_proj": (48, 72), "self_attn.q_proj": (64, 48), "self_attn.o_proj": (48, 64)}
    shapes |= {"self_attn.k_proj": (32, 48), "self_attn.v_proj": (32, 48)}
    shapes = {f"model.layers.{i}.{name}": shapes[name] for i in range(2) for name in shapes} | {
        "model.norm": (48,)
    }
    torch.manual_seed(0)
    weights = {"model.embed_tokens.weight": torch.randn(257, 48)}
    for name, shape in shapes.items():
        weights |= {f"{name}.weight": torch.randn(shape) / 4, f"{name}.bias": torch.randn(shape[0]) / 4}
    save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(CUSTOM_VERSION_1)
    flags = {"arch": "gpt", "positions": "rope", "rope_base": 50, "rope_share": 0.25, "norm_eps": 0.01}
    flags |= {"kv_heads": 2, "head_width": 16}
    assert_computes(tmp_path, flags)

    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    again, adapter = tmp_path / "again", tmp_path / "adapter"
    lathe(
        "pretrain", model=tmp_path, tokenizer="bytes", data=tmp_path / "text.txt", seq=16, steps=1, out=again
    )
    [sample] = rows_of(lathe("generate", model=again, prompt="Round", max_new_tokens=9, json=True).stdout)
    scored = custom_log_probs(
        load_file(again / "model.safetensors"), sample["prompt_ids"] + sample["ids"], flags
    )
    assert_close(sample["logprobs"], scored[-len(sample["ids"]) :])
    (tmp_path / "rows.jsonl").write_text('{"text": "Round and round"}\n')
    lathe("finetune", model=again, data=tmp_path / "rows.jsonl", steps=1, out=adapter)
    lathe("generate", adapter=adapter, prompt="Round", max_new_tokens=1)
    lathe("explain", model=again)

    (tmp_path / "config.json").write_text(
        CUSTOM_VERSION_1.replace('"format_version": 1', '"format_version": 2')
    )
    assert "Update Lathe" in lathe("explain", model=tmp_path, status=2).stderr


def test_a_vocabulary_and_a_merge_file_are_a_tokenizer(tmp_path):
    theirs = ByteLevelBPETokenizer()
    theirs.train_from_iterator([TEXT], vocab_size=290, special_tokens=["<|endoftext|>"], show_progress=False)
    vocabulary, merges = theirs.save_model(str(tmp_path))
    out = pretrain(
        tmp_path / "out", tokenizer_type="GPT2BPETokenizer", vocab_file=vocabulary, merge_file=merges
    )
    text = TEXT[:90] + "<|endoftext|>  round"
    assert rows_of(lathe("tokenize", tokenizer=out, text=text).stdout) == [theirs.encode(text).ids]
    saved = AutoTokenizer.from_pretrained(out)
    assert saved.encode(text) == theirs.encode(text).ids
    assert saved.eos_token_id == theirs.token_to_id("<|endoftext|>")


STEPS, BATCH, LENGTH, WARMUP, PEAK = 1000, 16, 64, 50, 3e-3


def loss_on(model, windows):
    return F.cross_entropy(
        model(input_ids=windows[:, :-1], use_cache=False).logits.flatten(0, 1), windows[:, 1:].flatten()
    )


def train_in_pytorch(config, tokens):
    """From transformers' own initial weights, on windows that PyTorch draws."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).train()
    groups = [
        {"params": [w for w in model.parameters() if w.ndim == n], "weight_decay": 0.1 * (n - 1)}
        for n in (1, 2)
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
    windows = tokens.unfold(0, LENGTH + 1, LENGTH)
    for step, picks in zip(range(STEPS), torch.randperm(len(windows)).repeat(2).split(BATCH), strict=False):
        left = (1 + math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))) / 2
        for group in optimizer.param_groups:
            group["lr"] = PEAK * ((step + 1) / WARMUP if step < WARMUP else left)
        loss_on(model, windows[picks]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


@pytest.mark.long
@pytest.mark.parametrize("arch", ["gpt", "llama"])
def test_a_thousand_steps_reach_pytorchs_validation_loss(tmp_path, arch):
    book = shared_data("tinyshakespeare.txt")
    shape = {"arch": arch, "layers": 2, "hidden": 64, "heads": 4, "seq": LENGTH}
    lathe("pretrain", data=book, val_split=0.1, out=tmp_path, steps=STEPS, batch=BATCH, lr=PEAK, **shape)
    ours = metrics_of(tmp_path, "val_loss")[-1]["val_loss"]

    tokens = torch.tensor(AutoTokenizer.from_pretrained(tmp_path).encode(book.read_text()))
    cut = len(tokens) * 9 // 10
    models = load(tmp_path), train_in_pytorch(AutoConfig.from_pretrained(tmp_path), tokens[:cut])
    batches = tokens[cut:].unfold(0, LENGTH + 1, LENGTH).split(64)
    with torch.no_grad():
        loaded, theirs = (
            sum(loss_on(m, b).item() * len(b) for b in batches) / sum(map(len, batches)) for m in models
        )
    print(f"{arch}: Lathe {ours:.4f}, the same weights in transformers {loaded:.4f}, PyTorch {theirs:.4f}")
    assert loaded == pytest.approx(ours, rel=2e-3)
    assert ours == pytest.approx(theirs, rel=0.02)
