"""Exports to GGUF, and small models with the tokenizers and chat templates that matter there."""

import json
import re

import sentencepiece
import torch
from gguf import MODEL_ARCH, GGUFReader, TensorNameMap, quants
from program import ROOT, lathe
from tiny_models import DECODER, edit_json
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GemmaTokenizer,
    PreTrainedTokenizerFast,
)

PROSE = (
    (ROOT / "LICENSE").read_text()
    + "It's 1234567.50 for camelCase, I'LL say;\n\n/usr/bin  -v\t\r\n café 日本語 🙂 2024 20 202 " * 9
)
SPECIAL = ["<unk>", "<s>", "</s>", "<|turn|>", "<|done|>"]
WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*"
CASED_WORDS = (
    r"[^\r\n\p{L}\p{N}]?(?:[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*)|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*"
)
MARKED_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
)
O200K_WORDS = CASED_WORDS.replace(r")|\p{N}|", r")(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}|")
# Its default system prompt holds all that could break a Modelfile or a Go template.
AWKWARD = 'Say """\nPARAMETER stop "a"\n{{ .Prompt }} \\ `é`\t\u00a0"""'
TURNS = (
    "{{ bos_token }}{% if messages[0].role != 'system' %}"
    "<|turn|>system\n{% raw %}" + AWKWARD + "{% endraw %}<|done|>\n{% endif %}"
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|done|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def split_by(words):
    split = pre.Split(Regex(words + r"|\s*[\r\n]+|\s+(?!\S)|\s+"), "isolated")
    return pre.Sequence([split, pre.ByteLevel(add_prefix_space=False, use_regex=False)])


# By llama.cpp's name for each.
BYTE_LEVEL = {
    "gpt-2": {"splitter": pre.ByteLevel(add_prefix_space=False)},
    "smollm": {"splitter": pre.Sequence([pre.Digits(True), pre.ByteLevel(add_prefix_space=False)])},
    "qwen2": {"splitter": split_by(WORDS.replace("DIGITS", r"\p{N}")), "normalizer": normalizers.NFC()},
    "llama-bpe": {"splitter": split_by(WORDS.replace("DIGITS", r"\p{N}{1,3}")), "ignore_merges": True},
    "smaug-bpe": {"splitter": split_by(WORDS.replace("DIGITS", r"\p{N}{1,3}"))},
    "tekken": {"splitter": split_by(CASED_WORDS), "ignore_merges": True},
    "qwen35": {"splitter": split_by(MARKED_WORDS), "normalizer": normalizers.NFC()},
    "gpt-4o": {"splitter": split_by(O200K_WORDS)},
}


def save_model(folder, vocabulary):
    torch.manual_seed(0)
    settings = DECODER | {"num_hidden_layers": 1, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model("llama", vocab_size=vocabulary, **settings)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def save_byte_level(folder, splitter, normalizer=None, ignore_merges=False, template=TURNS):
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=700, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    # Trained on whole lines, it has merges across the ends of words, so that a wrong rule shows.
    tokenizer.train_from_iterator(PROSE.splitlines(keepends=True), trainer)
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, splitter
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_tokens(["<think it>"])
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=template
    ).save_pretrained(folder)
    save_model(folder, 704)
    edit_json(folder / "generation_config.json", eos_token_id=[0, 2], temperature=0.5)
    return folder


def save_sentencepiece(folder, legacy=True, template=None, **training):
    save_model(folder, 600)
    like_llama = {
        "model_type": "bpe",
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
    }
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(PROSE.splitlines()),
            model_writer=file,
            vocab_size=600,
            control_symbols=SPECIAL[3:],
            minloglevel=2,
            num_threads=1,
            **like_llama | training,
        )
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy, "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))
    return folder


def save_gemma(folder):
    """Its tokenizer adds no space before a text, and lists a run of spaces as an added token."""
    save_sentencepiece(folder, allow_whitespace_only_pieces=True, add_dummy_prefix=False)
    converted = AutoTokenizer.from_pretrained(folder)
    model = json.loads(converted.backend_tokenizer.to_str())["model"]
    for name in ("tokenizer.model", "tokenizer_config.json"):
        (folder / name).unlink()
    roles = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>", "mask_token": "<|turn|>"}
    merges = [tuple(pair) for pair in model["merges"]]
    tokenizer = GemmaTokenizer(model["vocab"], merges, add_bos_token=True, **roles)
    assert "▁▁" in model["vocab"]
    tokenizer.add_tokens([AddedToken("▁▁", normalized=False)])
    tokenizer.save_pretrained(folder)
    return folder


def export(model, file, **flags):
    lathe("export", model=model, format="gguf", out=file, **flags)
    return file


def settings_of(file):
    return {name: field.contents() for name, field in GGUFReader(file).fields.items()}


def tensors_of(file):
    """By name: the type's name, and the values."""
    return {
        tensor.name: (
            tensor.tensor_type.name,
            torch.tensor(quants.dequantize(tensor.data, tensor.tensor_type)),
        )
        for tensor in GGUFReader(file).tensors
    }


def lathe_ids(model, text, **flags):
    return json.loads(lathe("tokenize", model=model, text=text, **flags).stdout)


def expected_tensors(model):
    """The model's tensors under llama.cpp's names and in its layout."""
    family = {"mistral": "llama"}.get(model.config.model_type, model.config.model_type)
    names = TensorNameMap(MODEL_ARCH[family.upper()], model.config.num_hidden_layers)
    tensors = {}
    for name, values in model.named_parameters():
        if family == "llama" and re.search("[qk]_proj", name):
            halves = values.unflatten(0, (-1, 2, model.config.head_dim // 2))
            values = halves.transpose(1, 2).reshape(values.shape)
        transposed = family == "gpt2" and ".c_" in name and values.ndim == 2
        tensors[names.get_name(name, (".weight", ".bias"))] = (values.T if transposed else values).detach()
    return tensors
