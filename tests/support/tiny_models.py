"""Small random models, saved by transformers, with a tokenizer of one token a byte."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
# Tiny models gain nothing from threads, and idle ones would spin on the cores that Lathe is using.
torch.set_num_threads(1)

END = 256
# No size is a multiple of a vector or a tile, apart from the multiples of 8 that GPU matmuls need.
VOCABULARY = 301
POSITIONS = 320
DECODER = {
    "hidden_size": 96,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": POSITIONS,
}
GPT2 = {"n_embd": 96, "n_layer": 2, "n_head": 3, "n_positions": POSITIONS}
NO_DROPOUT = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
# What a clone without Git LFS holds in place of the weights.
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 123456\n"


def llama(**settings):
    return {"model_type": "llama"} | DECODER | settings


def scaled(kind, **settings):
    return llama(rope_parameters={"rope_type": kind, "rope_theta": 500.0, "factor": 4.0} | settings)


def windowed(kind, **settings):
    return llama(model_type=kind, num_hidden_layers=3, use_sliding_window=True, sliding_window=9) | settings


def gpt2(**settings):
    return {"model_type": "gpt2"} | GPT2 | NO_DROPOUT | settings


SHORT = {"original_max_position_embeddings": POSITIONS // 4}
MIXED = ["sliding_attention", "full_attention", "sliding_attention"]
VARIANTS = {
    "llama": llama(),
    "llama-tied": llama(tie_word_embeddings=True),
    "llama-biases": llama(attention_bias=True, mlp_bias=True),
    "llama-wide-heads": llama(num_attention_heads=4, head_dim=40),
    "llama-ungrouped": llama(num_key_value_heads=6),
    "llama-gelu": llama(hidden_act="gelu", rms_norm_eps=0.1),
    "rope-theta": llama(rope_parameters={"rope_type": "default", "rope_theta": 500.0}),
    "rope-linear": scaled("linear"),
    "rope-llama3": scaled("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SHORT),
    "rope-yarn": scaled("yarn", **SHORT),
    "rope-yarn-betas": scaled(
        "yarn", beta_fast=8.0, beta_slow=2.0, truncate=False, attention_factor=1.3, **SHORT
    ),
    "rope-yarn-mscale": scaled("yarn", mscale=2.0, mscale_all_dim=0.5, **SHORT),
    "mistral": llama(model_type="mistral", sliding_window=9),
    "mistral-no-window": llama(model_type="mistral", sliding_window=None),
    "qwen2": llama(model_type="qwen2", sliding_window=9),  # without use_sliding_window, there is none
    "qwen2-upper-windows": windowed("qwen2", max_window_layers=1),
    "qwen2-layer-types": windowed("qwen2", layer_types=MIXED),
    "qwen3": llama(model_type="qwen3", head_dim=32, tie_word_embeddings=True),
    "qwen3-biases-windows": windowed("qwen3", head_dim=24, attention_bias=True, layer_types=MIXED),
    "gpt2": gpt2(),
    "gpt2-untied-relu": gpt2(tie_word_embeddings=False, activation_function="relu", n_inner=136),
    "gpt2-layer-scaled": gpt2(scale_attn_by_inverse_layer_idx=True, reorder_and_upcast_attn=True),
    "gpt2-unscaled-gelu": gpt2(scale_attn_weights=False, activation_function="gelu", layer_norm_epsilon=0.1),
}
FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "gpt2"]


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>")


def save_tiny_model(folder, seed=0, storage=torch.float32, shard_size="1GB", **settings):
    """Weights are far larger than a new model's, whose even attention and logits would hide mistakes."""
    config = AutoConfig.for_model(vocab_size=VOCABULARY, bos_token_id=None, eos_token_id=END, **settings)
    model = AutoModelForCausalLM.from_config(config)
    torch.manual_seed(seed)
    for name, weight in model.named_parameters():
        is_norm_weight = weight.ndim == 1 and name.endswith("weight")
        torch.nn.init.normal_(weight, float(is_norm_weight), 0.15)
    model.to(storage).save_pretrained(folder, max_shard_size=shard_size)
    byte_tokenizer().save_pretrained(folder)
    return folder


def load(folder):
    """The model in f32 with plain attention. A tensor that transformers did not place is an error."""
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model.eval()


def edit_json(path, remove=(), **changes):
    settings = json.loads(path.read_text())
    path.write_text(json.dumps({key: settings[key] for key in settings if key not in remove} | changes))
