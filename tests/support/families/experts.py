"""The mixtures of experts. Experts whose sizes are multiples of 64 are packed, and the others are not."""

from tiny_families import TEXT, Family
from transformers import AutoConfig

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
QWEN = {"num_experts": 6, "num_experts_per_tok": 2, "head_dim": 24}


def mixture(model_type, **settings):
    return lambda: AutoConfig.for_model(model_type, **TEXT | settings)


FAMILIES = {
    # "all-linear" takes in the router, and doubles the rank of gate_up_proj.
    "qwen3_moe": Family(mixture("qwen3_moe", **QWEN, hidden_size=128, moe_intermediate_size=32), stddev=0.12),
    "qwen3_moe-some-layers": Family(
        mixture(
            "qwen3_moe",
            **QWEN,
            moe_intermediate_size=40,
            num_hidden_layers=4,
            decoder_sparse_step=2,
            mlp_only_layers=[1],
            norm_topk_prob=True,
            attention_bias=True,
            use_sliding_window=True,
            sliding_window=9,
        ),
        targets=ATTENTION,
        lora={"target_parameters": STACKS[:1]},
    ),
    "gpt_oss": Family(
        mixture(
            "gpt_oss",
            num_local_experts=5,
            num_experts_per_tok=3,
            intermediate_size=32,
            head_dim=24,
            sliding_window=9,
            swiglu_alpha=1.3,
            swiglu_limit=2.0,
            max_position_embeddings=131072,
        ),
        targets=ATTENTION,
        lora={"target_parameters": [*STACKS, "mlp.router.weight"]},
    ),
}
