"""LLaMA-Adapter in plain PyTorch, on top of a transformers model, and adapter folders in Lathe's format."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask
from transformers.models.llama.modeling_llama import eager_attention_forward, repeat_kv
from transformers.pytorch_utils import Conv1D

WEIGHTS = "adapter_model.safetensors"
LENGTH = 10


def prompted_attention(module, query, key, value, mask, scaling, **_):
    """query: [batch, heads, tokens, width], after its norm and rotation."""
    group = module.num_key_value_groups = query.shape[1] // key.shape[1]
    output = eager_attention_forward(module, query, key, value, mask, scaling)[0]
    if not hasattr(module, "adapter_prompt"):
        return output, None
    prompt, width = module.adapter_prompt, query.shape[-1]
    fused = hasattr(module, "c_attn")
    pair = module.c_attn(prompt).chunk(3, -1)[1:] if fused else (module.k_proj(prompt), module.v_proj(prompt))
    keys, values = (repeat_kv(x.reshape(1, len(prompt), -1, width).transpose(1, 2), group) for x in pair)
    weights = (query @ keys.mT / width**0.5).softmax(-1)
    return output + module.adapter_gate[:, None] * (weights @ values).transpose(1, 2), None


AttentionInterface.register("prompted", prompted_attention)
AttentionMaskInterface.register("prompted", eager_mask)


def adapted(model, method, folder=None):
    """The model with an adapter, which alone is trained. Without a folder, its values are random."""
    model.requires_grad_(False)
    model.set_attn_implementation("prompted")
    torch.manual_seed(0)

    def random(*shape, mean=0.0, std=0.3):
        return torch.nn.Parameter(mean + std * torch.randn(shape))

    attentions = [module for name, module in model.named_modules() if name.endswith((".self_attn", ".attn"))]
    for module in attentions[min(2, len(attentions) - 1) :]:
        module.adapter_prompt = random(LENGTH, model.config.hidden_size, std=1)
        module.adapter_gate = random(model.config.num_attention_heads)
    for module in model.modules() if method == "adapter-v2" else ():
        if isinstance(module, torch.nn.Linear | Conv1D):
            width = module.nf if isinstance(module, Conv1D) else module.out_features
            module.adapter_scale, module.adapter_bias = random(width, mean=1, std=0.1), random(width)
            module.register_forward_hook(lambda m, _, y: m.adapter_scale * (y + m.adapter_bias))
        elif type(module).__name__.endswith("Norm"):
            for weight in module.parameters():
                weight.add_(0.1 * torch.randn_like(weight)).requires_grad_()
    if folder:
        saved = load_file(folder / WEIGHTS)
        assert saved.keys() == {name for name, weight in model.named_parameters() if weight.requires_grad}
        model.load_state_dict(saved, strict=False)
    return model


def save(model, method, folder):
    folder.mkdir(exist_ok=True)
    save_file({name: w for name, w in model.named_parameters() if w.requires_grad}, folder / WEIGHTS)
    config = {
        "peft_type": {"adapter": "LATHE_ADAPTER", "adapter-v2": "LATHE_ADAPTER_V2"}[method],
        "format_version": 1,
        "prompt_length": LENGTH,
        "first_layer": min(2, model.config.num_hidden_layers - 1),
    }
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
