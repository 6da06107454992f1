"""Tiny models of the families that llama.cpp knows, with every setting on that it can follow."""

from families.dense import (
    E_SERIES,
    GEMMA3,
    GEMMA4,
    LONGROPE,
    MULTIPLIERS,
    WINDOWS,
    YARN,
    by_kind,
    scale_layers,
    text,
    wrapped,
)
from families.lfm2 import UNUSUAL as LFM2
from families.qwen3_5 import QWEN3_5, spread_decays
from tiny_families import Family, all_families
from tiny_models import POSITIONS, VOCABULARY

SLIDING, FULL = "sliding_attention", "full_attention"
ALL = all_families()


def family(model_type, **settings):
    adjust = scale_layers if model_type.startswith("gemma4") else spread_decays
    return Family(text(model_type, **settings), adjust=adjust)


def longrope(original):
    lengths = {"original_max_position_embeddings": original, "max_position_embeddings": 2048}
    return family("phi3", rope_parameters=dict(LONGROPE), **lengths)


SHARED_KV = GEMMA4 | E_SERIES | {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2}
K_IS_V = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "final_logit_softcapping": None}
OLMO3 = WINDOWS | {"rope_parameters": by_kind(YARN | {"rope_theta": 70.0, "attention_factor": 1.3})}
ATTENTION_ONLY = MULTIPLIERS | {"layer_types": [FULL] * 2, "num_local_experts": 0, "mamba_n_heads": 4}
DELTA = QWEN3_5 | {"linear_num_value_heads": 6, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
DELTA |= {"full_attention_interval": 2}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GPT_OSS = {"num_local_experts": 5, "num_experts_per_tok": 3, "intermediate_size": 32, "head_dim": 24}
GPT_OSS |= {"sliding_window": 9, "num_hidden_layers": 3}

RUNNABLE = {
    name: ALL[name]
    for name in (
        *("gemma3", "phi3", "granite", "granitemoehybrid", "ministral", "ministral3", "mistral3"),
        *("gpt_neox", "gpt_neox-serial"),
    )
} | {
    "gemma3-capped": family("gemma3_text", **GEMMA3, final_logit_softcapping=3.0),
    "gemma3-62-layers": family("gemma3_text", **GEMMA3 | {"num_hidden_layers": 62, "layer_types": None}),
    "gemma4-e": family("gemma4_text", **SHARED_KV | {"vocab_size_per_layer_input": VOCABULARY + 3}),
    "gemma4": Family(
        wrapped("gemma4", text("gemma4_text", **K_IS_V, hidden_size_per_layer_input=0)), adjust=scale_layers
    ),
    "gemma4_unified": family("gemma4_unified_text", **K_IS_V),
    # llama.cpp chooses the factors by the size of its context, which it rounds up to 512 here.
    "phi3-long-factors": longrope(POSITIONS // 2),
    "phi3-short-factors": longrope(512),
    "granite-without-rope": family("granitemoehybrid", **ATTENTION_ONLY, shared_intermediate_size=64),
    "smollm3": family("smollm3", num_hidden_layers=5),
    "olmo3-tied": family("olmo3", **OLMO3, tie_word_embeddings=True),
    "gpt_neox-tied": family("gpt_neox", num_key_value_heads=None, tie_word_embeddings=True),
    "lfm2": family("lfm2", **LFM2 | {"conv_bias": False}),
    "qwen3_5": family("qwen3_5_text", **DELTA),
    "qwen3_moe": family("qwen3_moe", **EXPERTS, head_dim=24, norm_topk_prob=True),
    "qwen3_5_moe": family("qwen3_5_moe_text", **DELTA, **EXPERTS, shared_expert_intermediate_size=64),
    "gpt_oss": family("gpt_oss", **GPT_OSS, rope_parameters=dict(YARN), max_position_embeddings=160),
    "gpt_oss-tied": family(
        "gpt_oss", **GPT_OSS, rope_parameters=dict(YARN), attention_bias=False, tie_word_embeddings=True
    ),
}
# llama.cpp ignores their windows, so they are exact only within one.
WINDOWED = {"phi3", "ministral"}

# By the setting that the refusal names.
REFUSED = [
    ("attention_bias", family("gemma3_text", **GEMMA3, attention_bias=True)),
    ("hidden_activation", family("gemma3_text", **GEMMA3, hidden_activation="silu")),
    ("layer_types", family("gemma3_text", **GEMMA3 | {"layer_types": [FULL, SLIDING, FULL]})),
    ("num_kv_shared_layers", family("gemma4_text", **GEMMA4, **E_SERIES)),
    ("head_dim", family("phi3", head_dim=24)),
    ("residual_multiplier", family("granite", residual_multiplier=0.0)),
    ("no_rope_layers", family("smollm3", no_rope_layer_interval=2)),
    ("mlp_bias", family("smollm3", mlp_bias=True)),
    ("rope_parameters", family("olmo3", **WINDOWS, rope_parameters=by_kind(YARN))),
    ("hidden_act", family("gpt_neox", num_key_value_heads=None, hidden_act="relu")),
    ("conv_bias", family("lfm2", **LFM2)),
    ("linear_value_head_dim", family("qwen3_5_text", **DELTA | {"linear_value_head_dim": 24})),
    ("layer_types", family("qwen3_5_text", **DELTA, layer_types=[FULL, "linear_attention", FULL])),
    ("norm_topk_prob", family("qwen3_moe", **EXPERTS)),
    ("mlp_only_layers", family("qwen3_moe", **EXPERTS, norm_topk_prob=True, mlp_only_layers=[0])),
    ("swiglu_limit", family("gpt_oss", **GPT_OSS, swiglu_limit=2.0)),
]
