"""Tokenizers into GGUF files and out of them again."""

import json

import pytest
from gguf import TokenType
from gguf_files import (
    BYTE_LEVEL,
    PROSE,
    TURNS,
    export,
    save_byte_level,
    save_gemma,
    save_sentencepiece,
    settings_of,
)
from program import lathe
from tiny_models import edit_json
from transformers import AutoTokenizer

TEXT = PROSE[-3000:] + "a<|turn|>word<|done|>two  spaces<think it>\n\n1 22 333 4444 ½ cafe\u0301 👩\u200d💻"
QUICK = {"qwen2", "sentencepiece"}
KINDS = {
    **{name: lambda folder, rule=rule: save_byte_level(folder, **rule) for name, rule in BYTE_LEVEL.items()},
    "sentencepiece": save_sentencepiece,
    "sentencepiece-not-legacy": lambda folder: save_sentencepiece(folder, False, TURNS),
    "gemma": save_gemma,
}


def ids_of(tokenizer, text, folder):
    (folder / "text").write_bytes(text.encode())
    return json.loads(lathe("tokenize", tokenizer=tokenizer, input=folder / "text").stdout)


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[] if kind in QUICK else [pytest.mark.long]) for kind in KINDS]
)
def test_a_tokenizer_reads_back_and_goes_on_to_transformers(tmp_path, kind):
    folder, text = KINDS[kind](tmp_path / "model"), TEXT.strip()
    file, expected = export(folder, tmp_path / "model.gguf"), ids_of(folder, text, tmp_path)
    assert ids_of(file, text, tmp_path) == expected
    lathe("export", model=file, format="hf", out=tmp_path / "hf")
    assert ids_of(tmp_path / "hf", text, tmp_path) == expected
    ours, original = (AutoTokenizer.from_pretrained(path) for path in (tmp_path / "hf", folder))
    assert ours.encode(text) == original.encode(text)
    assert ours.decode(expected) == original.decode(expected)
    assert ours.chat_template == original.chat_template


def settings_like(tmp_path, tokens, turn, **settings):
    """A file from a tokenizer with `tokens` added as ordinary ones, whose template ends turns with `turn`."""
    folder = save_byte_level(tmp_path, **BYTE_LEVEL["qwen2"], template=TURNS.replace("<|done|>", turn))
    tokenizer = AutoTokenizer.from_pretrained(folder, **settings)
    tokenizer.add_tokens(tokens[:2], special_tokens=True)
    tokenizer.add_tokens(tokens[2:])
    tokenizer.eos_token = turn
    tokenizer.save_pretrained(folder)
    edit_json(folder / "tokenizer.json", post_processor=None)
    edit_json(folder / "config.json", bos_token_id=701, eos_token_id=702)
    sampling = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.25}
    edit_json(folder / "generation_config.json", eos_token_id=[702, 701], do_sample=True, **sampling)
    return settings_of(export(folder, folder / "model.gguf"))


def test_qwens_ids_control_tokens_and_defaults_are_those_of_llama_cpps_converter(tmp_path):
    settings = settings_like(
        tmp_path, ["<|endoftext|>", "<|im_end|>", "<|fim_prefix|>"], "<|im_end|>", bos_token=None
    )
    ids = {role: settings.get(f"tokenizer.ggml.{role}_token_id") for role in ("bos", "eos", "eot", "eom")}
    assert ids == {"bos": 701, "eos": 702, "eot": 702, "eom": None}
    assert settings["tokenizer.ggml.token_type"][700:] == [TokenType.USER_DEFINED] + [TokenType.CONTROL] * 3
    sampling = {key.split(".")[-1]: value for key, value in settings.items() if ".sampling." in key}
    assert sampling == pytest.approx({"temp": 0.6, "top_k": 20, "top_p": 0.95, "penalty_repeat": 1.25})


def test_llama_3s_end_of_turn_is_not_its_end_of_text(tmp_path):
    settings = settings_like(tmp_path, ["<|end_of_text|>", "<|eot_id|>"], "<|eot_id|>")
    assert settings["tokenizer.ggml.tokens"][settings["tokenizer.ggml.eot_token_id"]] == "<|eot_id|>"
