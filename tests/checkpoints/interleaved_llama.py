"""A LLaMA that rotates neighbouring channels, as Meta's and lit-llama's do, and its files in three layouts.

The model is a function of a dictionary with lit-llama's names, and applies any adapter's tensors in it.
"""

import json
import math
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from transformers import LlamaConfig, LlamaForCausalLM

LORA_ALPHA = 16


@dataclass(frozen=True)
class Shape:
    width: int = 96
    heads: int = 4
    kv_heads: int = 4
    layers: int = 3
    mlp: int = 256
    vocabulary: int = 320
    eps: float = 1e-5
    theta: float = 1e4
    scaled: bool = False

    @property
    def qkv(self):
        return [self.width] + 2 * [self.width // self.heads * self.kv_heads]


def random_weights(shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    width = shape.width
    sizes = {
        "transformer.wte.weight": (shape.vocabulary, width),
        "transformer.ln_f.scale": (width,),
        "lm_head.weight": (shape.vocabulary, width),
    }
    block = {
        "rms_1.scale": (width,),
        "rms_2.scale": (width,),
        "attn.c_attn.weight": (sum(shape.qkv), width),
        "attn.c_proj.weight": (width, width),
        "mlp.c_fc1.weight": (shape.mlp, width),
        "mlp.c_fc2.weight": (shape.mlp, width),
        "mlp.c_proj.weight": (width, shape.mlp),
    }
    for layer in range(shape.layers):
        sizes |= {f"transformer.h.{layer}.{name}": size for name, size in block.items()}
    return {
        name: torch.normal(float(len(size) == 1), 0.15, size, generator=generator).to(dtype)
        for name, size in sizes.items()
    }


def slowed(frequency):
    """Llama 3.1's rule."""
    turns = 8192 * frequency / (2 * math.pi)
    share = min(max((turns - 1) / (4 - 1), 0), 1)
    return share * frequency + (1 - share) * frequency / 8


class InterleavedLlama:
    def __init__(self, shape, weights):
        self.shape = shape
        self.w = {name: tensor.float() for name, tensor in weights.items()}

    def __call__(self, input_ids, use_cache=False):
        x = self.w["transformer.wte.weight"][input_ids[0]]
        for layer in range(self.shape.layers):
            at = f"transformer.h.{layer}"
            x = x + self.attend(f"{at}.attn", self.norm(f"{at}.rms_1", x))
            y = self.norm(f"{at}.rms_2", x)
            y = F.silu(self.linear(f"{at}.mlp.c_fc1", y)) * self.linear(f"{at}.mlp.c_fc2", y)
            x = x + self.linear(f"{at}.mlp.c_proj", y)
        return SimpleNamespace(logits=self.linear("lm_head", self.norm("transformer.ln_f", x))[None])

    def norm(self, name, x):
        return self.w[f"{name}.scale"] * x * (x.square().mean(-1, keepdim=True) + self.shape.eps).rsqrt()

    def linear(self, name, x):
        y = x @ self.w[f"{name}.weight"].T
        if f"{name}.lora_A" in self.w:
            a, b = self.w[f"{name}.lora_A"].chunk(2), self.w[f"{name}.lora_B"].chunk(2)
            q, v = (x @ a[i].T @ b[i].T * LORA_ALPHA / len(a[i]) for i in range(2))
            y = y + torch.cat([q, torch.zeros_like(q), v], -1)
        return self.w.get(f"{name}.adapter_scale", 1) * (y + self.w.get(f"{name}.adapter_bias", 0))

    def project(self, name, x):
        """Q, K and V, each [heads, tokens, head width]."""
        parts = self.linear(f"{name}.c_attn", x).split(self.shape.qkv, -1)
        parts = [
            part.view(len(x), -1, self.shape.width // self.shape.heads).transpose(0, 1) for part in parts
        ]
        return [part.repeat_interleave(self.shape.heads // len(part), 0) for part in parts]

    def rotate(self, x):
        frequencies = [self.shape.theta ** (-i / x.shape[2]) for i in range(0, x.shape[2], 2)]
        frequencies = [slowed(f) for f in frequencies] if self.shape.scaled else frequencies
        angles = torch.outer(torch.arange(x.shape[1]).double(), torch.tensor(frequencies, dtype=torch.double))
        pairs = torch.view_as_complex(x.double().unflatten(-1, (-1, 2)).contiguous())
        return torch.view_as_real(pairs * (1j * angles).exp()).flatten(-2).float()

    def attend(self, name, x):
        q, k, v = self.project(name, x)
        q = self.rotate(q)
        y = F.scaled_dot_product_attention(q, self.rotate(k), v, is_causal=True)
        if f"{name}.gating_factor" in self.w:
            _, k, v = self.project(name, self.w[f"{name}.adapter_wte.weight"])
            y = y + self.w[f"{name}.gating_factor"].view(-1, 1, 1) * F.scaled_dot_product_attention(q, k, v)
        return self.linear(f"{name}.c_proj", y.transpose(0, 1).flatten(1))


def parts_of(shape, weights, embedding_axis=1):
    """Each tensor with its names in Meta's layout and transformers', and the axis that shards cut."""
    yield weights["transformer.wte.weight"], "tok_embeddings", "model.embed_tokens", embedding_axis
    yield weights["transformer.ln_f.scale"], "norm", "model.norm", None
    yield weights["lm_head.weight"], "output", "lm_head", 0
    for layer in range(shape.layers):
        at = f"transformer.h.{layer}."
        q, k, v = weights[at + "attn.c_attn.weight"].split(shape.qkv)
        for tensor, meta, name, axis in [
            (q, "attention.wq", "self_attn.q_proj", 0),
            (k, "attention.wk", "self_attn.k_proj", 0),
            (v, "attention.wv", "self_attn.v_proj", 0),
            (weights[at + "attn.c_proj.weight"], "attention.wo", "self_attn.o_proj", 1),
            (weights[at + "mlp.c_fc1.weight"], "feed_forward.w1", "mlp.gate_proj", 0),
            (weights[at + "mlp.c_proj.weight"], "feed_forward.w2", "mlp.down_proj", 1),
            (weights[at + "mlp.c_fc2.weight"], "feed_forward.w3", "mlp.up_proj", 0),
            (weights[at + "rms_1.scale"], "attention_norm", "input_layernorm", None),
            (weights[at + "rms_2.scale"], "ffn_norm", "post_attention_layernorm", None),
        ]:
            yield tensor, f"layers.{layer}.{meta}", f"model.layers.{layer}.{name}", axis


def save_meta(folder, shape, weights, shards=1, embedding_axis=1):
    folder.mkdir(parents=True)
    for index in range(shards):
        shard = {
            f"{name}.weight": tensor if axis is None else tensor.chunk(shards, axis)[index].contiguous()
            for tensor, name, _, axis in parts_of(shape, weights, embedding_axis)
        }
        torch.save(shard | {"rope.freqs": torch.ones(4)}, folder / f"consolidated.{index:02}.pth")
    params = {"dim": shape.width, "n_heads": shape.heads, "n_layers": shape.layers, "norm_eps": shape.eps}
    if shape.scaled:
        params |= {"n_kv_heads": shape.kv_heads, "rope_theta": shape.theta, "use_scaled_rope": True}
    (folder / "params.json").write_text(json.dumps(params | {"vocab_size": -1, "multiple_of": 256}))
    return folder


def save_lit_llama(folder, shape, weights):
    folder.mkdir(parents=True)
    torch.save(weights, folder / "lit-llama.pth")
    (folder / "params.json").write_text(json.dumps({"n_heads": shape.heads}))
    return folder / "lit-llama.pth"


def save_transformers(folder, shape, weights):
    tensors = {}
    for tensor, _, name, _ in parts_of(shape, weights):
        if name.endswith(("q_proj", "k_proj")):
            pairs = tensor.unflatten(0, (-1, shape.width // shape.heads // 2, 2))
            tensor = pairs.transpose(1, 2).flatten(0, 2)
        tensors[f"{name}.weight"] = tensor
    config = LlamaConfig(
        vocab_size=shape.vocabulary,
        hidden_size=shape.width,
        intermediate_size=shape.mlp,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        rms_norm_eps=shape.eps,
        tie_word_embeddings=torch.equal(weights["lm_head.weight"], weights["transformer.wte.weight"]),
    )
    model = LlamaForCausalLM(config)
    model.load_state_dict(tensors)
    model.save_pretrained(folder)
    return folder
