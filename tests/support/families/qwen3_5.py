"""Qwen3.5, whose layers are gated delta nets and gated attention."""

import torch
from tiny_families import TEXT, Family
from transformers import AutoConfig

QWEN3_5 = TEXT | {
    "num_hidden_layers": 3,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 24,
}
ROPE = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 96}


def spread_decays(model):
    """New heads forget within a token or two, which would hide mistakes in the state."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.copy_(torch.linspace(-5, 1, len(weight)))


def text():
    return AutoConfig.for_model(
        "qwen3_5_text", **QWEN3_5, full_attention_interval=2, rope_parameters=dict(ROPE)
    )


def multimodal():
    settings = QWEN3_5 | {
        "layer_types": ["full_attention", "linear_attention", "linear_attention"],
        "rope_parameters": ROPE | {"partial_rotary_factor": 0.5},
        "linear_num_key_heads": 4,
        "linear_conv_kernel_dim": 3,
        "attention_bias": True,
        "tie_word_embeddings": True,
        "rms_norm_eps": 1e-3,
    }
    return AutoConfig.for_model(
        "qwen3_5", text_config=settings, vision_config=VISION, tie_word_embeddings=True
    )


def mixture():
    experts = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    settings = QWEN3_5 | experts | {"shared_expert_intermediate_size": 40, "full_attention_interval": 2}
    del settings["intermediate_size"]
    return AutoConfig.for_model("qwen3_5_moe", text_config=settings, vision_config=VISION)


FAMILIES = {
    "qwen3_5": Family(text, adjust=spread_decays),
    "qwen3_5-multimodal": Family(multimodal, adjust=spread_decays, saved_by="AutoModelForImageTextToText"),
    "qwen3_5_moe": Family(
        mixture,
        lora={"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]},
        adjust=spread_decays,
        saved_by="AutoModelForImageTextToText",
    ),
}
