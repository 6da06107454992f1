"""Writes a LLaMA of random blocks, with the types that llama.cpp chooses for Q4_K_M."""

from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path

import gguf
import numpy as np

Q4_K, Q6_K = gguf.GGMLQuantizationType.Q4_K, gguf.GGMLQuantizationType.Q6_K
# Where a block has its f16 factors, and values that give its weights a deviation of about 0.02.
FACTORS = {Q4_K: (0, [8e-5, 6e-4]), Q6_K: (208, [1.5e-5])}


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    kv_heads: int
    hidden: int
    vocabulary: int


SHAPES = {"llama-1b": Shape(16, 2048, 32, 8, 8192, 128256), "tiny": Shape(2, 256, 4, 2, 512, 1024)}


def has_more_bits(layer: int, layers: int) -> bool:
    """The first and the last eighth of the layers, and every third one between."""
    return layer < layers // 8 or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2


def add_tokenizer(writer: gguf.GGUFWriter, size: int) -> None:
    """Byte-level BPE. Like LLaMA 3's, it has more merges than tokens, so it takes about as long to load."""
    # A byte that does not print is spelled by a character from U+0100 on.
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = [chr(code) for code in (*printable, *range(256, 512 - len(printable)))]
    letters = tokens[32:94]
    words = ("".join(word) for length in (2, 3) for word in product(letters, repeat=length))
    merged = list(islice(words, size - len(tokens) - 2))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("llama-bpe")
    writer.add_token_list([*tokens, *merged, "<|begin_of_text|>", "<|end_of_text|>"])
    writer.add_token_types([gguf.TokenType.NORMAL] * (size - 2) + [gguf.TokenType.CONTROL] * 2)
    writer.add_token_merges([f"{word[:cut]} {word[cut:]}" for word in merged for cut in range(1, len(word))])
    writer.add_bos_token_id(size - 2)
    writer.add_eos_token_id(size - 1)


def write(file: Path, shape: Shape) -> None:
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    writer.add_block_count(shape.layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.hidden)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_rope_freq_base(5e5)
    writer.add_rope_dimension_count(shape.width // shape.heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(shape.vocabulary)
    add_tokenizer(writer, shape.vocabulary)
    random = np.random.default_rng(0)

    def add_matrix(name: str, rows: int, cols: int, kind: gguf.GGMLQuantizationType = Q4_K) -> None:
        width, size = gguf.GGML_QUANT_SIZES[kind]
        blocks = random.integers(0, 256, (rows, cols // width, size), np.uint8)
        at, factors = FACTORS[kind]
        blocks[..., at : at + 2 * len(factors)] = np.array(factors, np.float16).view(np.uint8)
        writer.add_tensor(f"{name}.weight", blocks.reshape(rows, -1), raw_dtype=kind)

    def add_norm(name: str) -> None:
        writer.add_tensor(f"{name}.weight", np.ones(shape.width, np.float32))

    kv_width = shape.width // shape.heads * shape.kv_heads
    add_matrix("token_embd", shape.vocabulary, shape.width, Q6_K)  # it is the head too
    for layer in range(shape.layers):
        block, wider = f"blk.{layer}", Q6_K if has_more_bits(layer, shape.layers) else Q4_K
        add_norm(f"{block}.attn_norm")
        add_matrix(f"{block}.attn_q", shape.width, shape.width)
        add_matrix(f"{block}.attn_k", kv_width, shape.width)
        add_matrix(f"{block}.attn_v", kv_width, shape.width, wider)
        add_matrix(f"{block}.attn_output", shape.width, shape.width)
        add_norm(f"{block}.ffn_norm")
        add_matrix(f"{block}.ffn_gate", shape.hidden, shape.width)
        add_matrix(f"{block}.ffn_up", shape.hidden, shape.width)
        add_matrix(f"{block}.ffn_down", shape.width, shape.hidden, wider)
    add_norm("output_norm")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
