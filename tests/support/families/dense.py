"""The families whose layers are all attention and a plain MLP."""

from program import DEVICE
from tiny_families import TEXT, Family
from tiny_models import MIXED, POSITIONS, VOCABULARY
from transformers import AutoConfig

WINDOWS = {"num_hidden_layers": 3, "layer_types": MIXED, "sliding_window": 9}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 40}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
    "attention_bias": True,
}


def by_kind(full):
    return {"full_attention": dict(full), "sliding_attention": {"rope_type": "default", "rope_theta": 70.0}}


def text(model_type, **settings):
    return lambda: AutoConfig.for_model(model_type, **TEXT | settings)


def wrapped(model_type, inner, **settings):
    return lambda: AutoConfig.for_model(model_type, text_config=inner().to_dict(), **settings)


def scale_layers(model):
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5)
    # Gemma 4 does not scale its scores, so these decide how sharp its attention is.
    for name, weight in model.named_parameters():
        if name.endswith("q_norm.weight"):
            weight.mul_(0.4)


GEMMA3 = WINDOWS | {
    "head_dim": 24,
    "query_pre_attn_scalar": 11,
    "rope_parameters": by_kind({"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}),
}
GEMMA4 = {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention", *MIXED[:2]],
    "sliding_window": 9,
    "head_dim": 16,
    "global_head_dim": 32,
    "pad_token_id": VOCABULARY - 1,
    "final_logit_softcapping": 3.0,
}
E_SERIES = {
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": VOCABULARY,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
SHARED_PROJECTION = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "attention_bias": True}
WIDEST_HEADS = {"global_head_dim": 512 if DEVICE == "cpu" else 256}  # the most that CUDA takes
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.5, 2.0],
    "long_factor": [1.5, 2.0, 3.0, 5.0, 8.0, 13.0],
}
MINISTRAL3 = text(
    "ministral3",
    head_dim=24,
    max_position_embeddings=160,
    rope_parameters=YARN | {"mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.3},
)
TEXT_PROJECTIONS = r".*language_model.*_proj"

FAMILIES = {
    "gemma3_text": Family(text("gemma3_text", **GEMMA3, final_logit_softcapping=3.0, attention_bias=True)),
    "gemma3": Family(
        wrapped(
            "gemma3",
            text("gemma3_text", **GEMMA3),
            vision_config=VISION | {"image_size": 8, "patch_size": 4},
            mm_tokens_per_image=4,
        ),
        targets=TEXT_PROJECTIONS,
    ),
    "gemma4-e": Family(text("gemma4_text", **GEMMA4, **E_SERIES), adjust=scale_layers),
    "gemma4": Family(
        wrapped(
            "gemma4",
            text("gemma4_text", **GEMMA4 | WIDEST_HEADS, **SHARED_PROJECTION, hidden_size_per_layer_input=0),
            vision_config=VISION
            | {
                "num_key_value_heads": 2,
                "head_dim": 8,
                "position_embedding_size": 4,
                "use_clipped_linears": True,
            },
        ),
        targets=TEXT_PROJECTIONS,
        adjust=scale_layers,
    ),
    "gemma4_unified": Family(
        text("gemma4_unified_text", **GEMMA4, **SHARED_PROJECTION, num_kv_shared_layers=3),
        adjust=scale_layers,
    ),
    "phi3": Family(text("phi3", sliding_window=9)),
    "phi3-longrope": Family(
        text("phi3", rope_parameters=LONGROPE, original_max_position_embeddings=POSITIONS // 2),
        short_length=POSITIONS // 2,
    ),
    "granite": Family(text("granite", **MULTIPLIERS, mlp_bias=True)),
    "granitemoehybrid": Family(
        text(
            "granitemoehybrid",
            **MULTIPLIERS,
            layer_types=["full_attention"] * 2,
            num_local_experts=0,
            shared_intermediate_size=64,
            position_embedding_type="rope",
            mamba_n_heads=4,
            tie_word_embeddings=True,
        )
    ),
    "smollm3": Family(
        text(
            "smollm3",
            num_hidden_layers=3,
            no_rope_layer_interval=2,
            use_sliding_window=True,
            sliding_window=9,
        )
    ),
    "olmo3": Family(text("olmo3", **WINDOWS, rope_parameters=by_kind(YARN), max_position_embeddings=160)),
    "ministral": Family(text("ministral", **WINDOWS, head_dim=24)),
    "ministral3": Family(MINISTRAL3),
    "mistral3": Family(
        wrapped(
            "mistral3",
            MINISTRAL3,
            vision_config=VISION | {"model_type": "pixtral", "head_dim": 8},
            image_token_index=VOCABULARY,
            tie_word_embeddings=False,
        ),
        auto="AutoModelForImageTextToText",
        targets=TEXT_PROJECTIONS,
    ),
    "gpt_neox": Family(text("gpt_neox", num_key_value_heads=None)),
    "gpt_neox-serial": Family(
        text(
            "gpt_neox",
            num_key_value_heads=None,
            use_parallel_residual=False,
            attention_bias=False,
            rotary_pct=0.5,
        )
    ),
}
