"""Tiny LLaMAs for tests of sampling, written without PyTorch: one is random, and one follows a script."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

# Ids 0 to 255 are the bytes. Only "ab" has a merge, so no text encodes to the others.
PIECES = [bytes([byte]) for byte in range(256)] + [b"ab", b"\xf0\x9f", b"\x98\x80", b"?\n", b"EN"]
SPECIALS = ["<s>", "<end>", "<config>", "<first>", "<second>"]
BOS, END, CONFIG_END, FIRST_END, SECOND_END = range(len(PIECES), len(PIECES) + len(SPECIALS))
VOCABULARY = 272
TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for message in messages %}[{{ message.role }}]{{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
# Each token decides the next, so a prompt's last letter picks a line. "N" gives logits that are not numbers.
SCRIPT = [
    [b"E", b"\xf0\x9f", b"\x98\x80", b"!", END],
    [b"Q", b"w", b"?\n", b"x", END],
    [b"S", b"o", b"EN", b"D", b"y", END],
    [b"H", b"<", END],
    [b"M", b"a", b"b", END],
    [b"1", CONFIG_END],
    [b"2", FIRST_END],
    [b"3", SECOND_END],
    [b"4", END],
]


def save_tokenizer(folder, template):
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in shown]
    letters = {byte: chr(byte) for byte in shown} | {byte: chr(256 + i) for i, byte in enumerate(hidden)}
    vocabulary = {"".join(letters[byte] for byte in piece): i for i, piece in enumerate(PIECES)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("a", "b")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "<end>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def save_llama(folder, width, template, weight_of, vocabulary=VOCABULARY):
    """weight_of(name, shape) gives each matrix."""
    layer = "model.layers.0."
    shapes = {"model.embed_tokens": (vocabulary, width), "lm_head": (vocabulary, width)}
    shapes |= {f"{layer}self_attn.{name}_proj": (64, width) for name in "qkv"}
    shapes |= {f"{layer}mlp.{name}_proj": (64, width) for name in ["gate", "up"]}
    shapes |= {layer + name: (width, 64) for name in ["self_attn.o_proj", "mlp.down_proj"]}
    weights = {name: weight_of(name, shape) for name, shape in shapes.items()}
    for name in ["model.norm", layer + "input_layernorm", layer + "post_attention_layernorm"]:
        weights[name] = np.ones(width)
    save_file(
        {f"{name}.weight": w.astype(np.float32) for name, w in weights.items()}, folder / "model.safetensors"
    )
    config = {
        "model_type": "llama",
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 8192,
        "eos_token_id": CONFIG_END,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [FIRST_END, SECOND_END]}))
    save_tokenizer(folder, template)
    return folder


def save_random(folder):
    random = np.random.default_rng(0)
    return save_llama(folder, 64, TEMPLATE, lambda _, shape: random.normal(0, 0.2, shape))


def save_scripted(folder):
    head = np.zeros((VOCABULARY, VOCABULARY))
    for line in SCRIPT:
        ids = [PIECES.index(token) if isinstance(token, bytes) else token for token in line]
        head[ids[1:], ids[:-1]] = 2
    given = {"model.embed_tokens": np.eye(VOCABULARY), "lm_head": head}
    given["model.embed_tokens"][ord("N")] = np.nan
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    return save_llama(folder, VOCABULARY, template, lambda name, shape: given.get(name, np.zeros(shape)))


def save_speaker(folder, template, lines, specials=()):
    """It answers a prompt that ends in a key of `lines` with those pieces, each a token that comes once."""
    pieces = [piece for line in lines.values() for piece in line]
    first = len(PIECES) + len(SPECIALS)
    size = -(-(first + len(pieces)) // 16) * 16
    assert len(set(pieces)) == len(pieces)
    head = np.zeros((size, size))
    for letter, line in lines.items():
        ids = [ord(letter), *(first + pieces.index(piece) for piece in line), END]
        head[ids[1:], ids[:-1]] = 2
    given = {"model.embed_tokens": np.eye(size), "lm_head": head}
    save_llama(folder, size, template, lambda name, shape: given.get(name, np.zeros(shape)), size)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for piece in pieces:
        (tokenizer.add_special_tokens if piece in specials else tokenizer.add_tokens)([piece])
    assert tokenizer.get_vocab_size() == first + len(pieces)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
