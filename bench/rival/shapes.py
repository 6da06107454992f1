"""Lathe's preset shapes, as the fields of a transformers config."""

import json
from pathlib import Path
from typing import Any

Config = dict[str, Any]


def llama(
    layers: int,
    hidden: int,
    heads: int,
    kv_heads: int,
    ffn: int,
    vocabulary: int,
    context: int,
    theta: float = 1e4,
    tied: bool = True,
    epsilon: float = 1e-5,
) -> Config:
    return {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": ffn,
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
        "rope_parameters": {"rope_type": "default", "rope_theta": theta},
        "tie_word_embeddings": tied,
        "rms_norm_eps": epsilon,
    }


def gpt(layers: int, hidden: int, heads: int, context: int) -> Config:
    sizes = {"n_layer": layers, "n_embd": hidden, "n_head": heads, "n_positions": context}
    no_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    # transformers computes GPT-2's own "gelu_new" in several passes. This is the fused kernel for it.
    activation = {"activation_function": "gelu_pytorch_tanh"}
    return {"model_type": "gpt2", "vocab_size": 50304} | sizes | no_dropout | activation


def family(model_type: str, layers: int, heads: int, kv_heads: int, ffn: int, **more: Any) -> Config:
    """About 300M active parameters. What is not given has the family's default."""
    shared = llama(layers, 1024, heads, kv_heads, ffn, 49152, 8192)
    del shared["rope_parameters"], shared["rms_norm_eps"]
    return shared | {"model_type": model_type} | more


# A test compares each one's parameter count with that of `lathe explain`.
PRESETS = {
    "llama-tiny": llama(2, 128, 4, 2, 384, 1024, 2048),
    "llama-135m": llama(30, 576, 9, 3, 1536, 49152, 8192, theta=1e5),
    "llama-1b": llama(16, 2048, 32, 8, 8192, 128256, 8192, theta=5e5),
    "llama-7b": llama(32, 4096, 32, 32, 11008, 32000, 4096, tied=False),
    "llama-13b": llama(40, 5120, 40, 40, 13824, 32000, 4096, tied=False),
    "llama-30b": llama(60, 6656, 52, 52, 17920, 32000, 2048, tied=False, epsilon=1e-6),
    "llama-65b": llama(80, 8192, 64, 64, 22016, 32000, 2048, tied=False),
    "gpt-124m": gpt(12, 768, 12, 1024),
    "gpt-1.5b": gpt(48, 1536, 24, 2048),
    "qwen3_5-300m": family("qwen3_5_text", 12, 8, 2, 3584, linear_num_value_heads=16),
    "qwen3_moe-300m": family(
        "qwen3_moe",
        16,
        16,
        4,
        3072,
        head_dim=128,
        moe_intermediate_size=384,
        num_experts=64,
        num_experts_per_tok=8,
        norm_topk_prob=True,
    ),
    "gemma4-300m": family(
        "gemma4_text",
        18,
        8,
        1,
        2048,
        num_kv_shared_layers=6,
        use_double_wide_mlp=True,
        hidden_size_per_layer_input=128,
        vocab_size_per_layer_input=49152,
        final_logit_softcapping=30.0,
    ),
}


def config_of(shape: str) -> Config:
    """Takes what `lathe bench --shape` takes: a preset, a config.json, or a folder that holds one."""
    if shape in PRESETS:
        return PRESETS[shape]
    file = Path(shape, "config.json") if Path(shape).is_dir() else Path(shape)
    if not file.is_file():
        raise ValueError(
            f"--shape {shape}: no such preset or file. Use {', '.join(PRESETS)} or a config.json."
        )
    config = json.loads(file.read_text(encoding="utf-8"))
    if not isinstance(config, dict) or "model_type" not in config:
        raise ValueError(f"{file}: expected a JSON object with a model_type")
    return config
