"""LFM2, whose layers are short convolutions or attention."""

from tiny_families import TEXT, Family
from transformers import AutoConfig

UNUSUAL = {
    "num_hidden_layers": 3,
    "layer_types": ["conv", "full_attention", "conv"],
    "conv_bias": True,
    "conv_L_cache": 4,
    "norm_eps": 1e-3,
    "block_ffn_dim_multiplier": 1.3,
    "block_multiple_of": 32,
}

FAMILIES = {"lfm2": Family(config=lambda: AutoConfig.for_model("lfm2", **TEXT | UNUSUAL))}
