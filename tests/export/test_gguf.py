"""GGUF files as the gguf package and transformers read them. test_llama_cpp.py runs them."""

import json
import re
import shutil

import pytest
import sentencepiece
import torch
from gguf import TokenType
from gguf_files import (
    AWKWARD,
    BYTE_LEVEL,
    TURNS,
    expected_tensors,
    export,
    save_byte_level,
    save_gemma,
    save_sentencepiece,
    settings_of,
    tensors_of,
)
from lora import ROWS, save_peft_adapter
from program import lathe, refusal
from quantized import encode
from scoring import assert_close, reference_log_probs
from tiny_models import POSITIONS, edit_json, load
from tokenizers import normalizers
from tokenizers import pre_tokenizers as pre
from transformers import AutoModelForCausalLM

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


@pytest.mark.parametrize("name", ["llama-biases", "llama-wide-heads", "mistral", "qwen2", "qwen3", "gpt2"])
def test_a_merged_model_has_llama_cpps_names_and_layout(tiny, tmp_path, name):
    merged = save_peft_adapter(tiny(name), tmp_path / "adapter").merge_and_unload()
    tensors = tensors_of(export(tiny(name), tmp_path / "model.gguf", adapter=tmp_path / "adapter"))
    ours = {name: values for name, (_, values) in tensors.items()}
    torch.testing.assert_close(ours, expected_tensors(merged))


@pytest.mark.parametrize("name", ["llama-tied", "rope-theta", "qwen2"])
def test_transformers_runs_the_file(tiny, tmp_path, name):
    export(tiny(name), tmp_path / "model.gguf")
    model = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="model.gguf", dtype=torch.float32)
    assert_close(reference_log_probs(model.eval(), ROWS), reference_log_probs(load(tiny(name)), ROWS))


@pytest.mark.parametrize(
    ("flags", "matrices", "tables", "file_type"),
    [
        ({"dtype": "fp16"}, "F16", "F16", 1),
        ({"dtype": "bf16"}, "BF16", "BF16", 32),
        ({"dtype": "fp16", "quantize": "int8"}, "Q8_0", "Q8_0", 7),
        ({"dtype": "fp16", "quantize": "int4"}, "Q4_0", "Q8_0", 2),
    ],
)
def test_types(tiny, tmp_path, flags, matrices, tables, file_type):
    file = export(tiny("llama"), tmp_path / "model.gguf", **flags)
    assert settings_of(file)["general.file_type"] == file_type
    rounded = {
        "F32": lambda values: values,
        "F16": lambda values: values.half().float(),
        "BF16": lambda values: values.bfloat16().float(),
        "Q8_0": lambda values: torch.tensor(encode(values.numpy(), "int8")[1]),
        "Q4_0": lambda values: torch.tensor(encode(values.numpy(), "int4")[1]),
    }
    ours = tensors_of(file)
    for name, values in expected_tensors(load(tiny("llama"))).items():
        kind = "F32" if values.ndim == 1 else matrices if name.startswith("blk") else tables
        if values.shape[-1] % 32 and kind.startswith("Q"):
            kind = "F16"
        assert ours[name][0] == kind
        assert torch.equal(ours[name][1], rounded[kind](values))


@pytest.mark.parametrize("name", ["rope-llama3", "rope-yarn-betas"])
def test_scaling_that_llama_cpp_lacks_becomes_a_tensor(tiny, tmp_path, name):
    file, rope = export(tiny(name), tmp_path / "model.gguf"), load(tiny(name)).model.rotary_emb
    settings = settings_of(file)
    plain = settings["llama.rope.freq_base"] ** -(torch.arange(0, 16, 2) / 16)
    torch.testing.assert_close(plain / tensors_of(file)["rope_freqs.weight"][1], rope.inv_freq)
    assert settings.get("llama.rope.scaling.attn_factor", 1) == pytest.approx(rope.attention_scaling)


def test_yarn_becomes_settings(tiny, tmp_path):
    settings = settings_of(export(tiny("rope-yarn"), tmp_path / "model.gguf"))
    scaling = {key.split(".")[-1]: value for key, value in settings.items() if ".rope.scaling." in key}
    assert scaling == {"type": "yarn", "factor": 4, "original_context_length": POSITIONS // 4}


def test_a_sliding_window_bounds_the_context(tiny, tmp_path):
    done = lathe("export", model=tiny("mistral"), format="gguf", out=tmp_path / "model.gguf")
    assert "sliding_window" in done.stderr
    assert settings_of(tmp_path / "model.gguf")["llama.context_length"] == 9


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("llama-gelu", "hidden_act"),
        ("qwen3-biases-windows", "attention_bias"),
        ("gpt2-untied-relu", "activation_function"),
        ("gpt2-layer-scaled", "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_what_llama_cpp_would_run_differently_is_refused(tiny, tmp_path, name, setting):
    assert setting in refusal("export", model=tiny(name), format="gguf", out=tmp_path / "new/model.gguf")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("rule", BYTE_LEVEL)
def test_the_rule_for_words_is_found(tmp_path, rule):
    file = export(save_byte_level(tmp_path, **BYTE_LEVEL[rule]), tmp_path / "model.gguf")
    assert settings_of(file)["tokenizer.ggml.pre"] == rule


def test_the_rule_follows_the_tokenizers_class(tmp_path):
    """Like transformers, Lathe passes over the file's Digits step when the class is GPT-2's."""
    save_byte_level(tmp_path, **BYTE_LEVEL["smollm"])
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    assert settings_of(export(tmp_path, tmp_path / "model.gguf"))["tokenizer.ggml.pre"] == "gpt-2"


def test_tokenizers_that_llama_cpp_lacks_are_refused(tmp_path):
    folders = {
        "normalizer": save_byte_level(
            tmp_path / "lower", normalizer=normalizers.Lowercase(), **BYTE_LEVEL["gpt-2"]
        ),
        "pre_tokenizer": save_byte_level(tmp_path / "unsplit", pre.ByteLevel(False, use_regex=False)),
        "model_type": save_sentencepiece(tmp_path / "unigram", model_type="unigram"),
        "byte_fallback": save_sentencepiece(tmp_path / "no-bytes", byte_fallback=False),
    }
    for setting, folder in folders.items():
        assert setting in refusal("export", model=folder, format="gguf", out=tmp_path / "model.gguf")


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    folder = save_byte_level(tmp_path_factory.mktemp("chatty"), **BYTE_LEVEL["gpt-2"])
    return export(folder, folder / 'a "b".gguf')


def test_a_byte_level_tokenizer(chatty):
    settings = {key.removeprefix("tokenizer.ggml."): value for key, value in settings_of(chatty).items()}
    model = json.loads((chatty.parent / "tokenizer.json").read_text())["model"]
    assert settings["tokens"][:701] == [*sorted(model["vocab"], key=model["vocab"].get), "<think it>"]
    assert len(set(settings["tokens"])) == 704
    assert settings["merges"] == [" ".join(pair) for pair in model["merges"]]
    kinds = [TokenType.CONTROL] * 5 + [TokenType.NORMAL] * 695 + [TokenType.USER_DEFINED]
    assert settings["token_type"] == kinds + [TokenType.UNUSED] * 3
    assert [settings[f"{role}_token_id"] for role in ("bos", "eos", "eot", "eom")] == [1, 2, 4, 0]
    assert (settings["add_bos_token"], settings["add_eos_token"]) == (True, False)
    assert settings["tokenizer.chat_template"] == TURNS


@pytest.mark.parametrize(
    ("legacy", "template", "prefix"), [(True, TURNS, True), (False, None, True), (False, TURNS, False)]
)
def test_a_sentencepiece_tokenizer(tmp_path, legacy, template, prefix):
    save_sentencepiece(tmp_path, legacy, template)
    done = lathe("export", model=tmp_path, format="gguf", out=tmp_path / "model.gguf")
    assert ("legacy" in done.stderr) != legacy
    settings = settings_of(tmp_path / "model.gguf")
    pieces, ids = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model")), range(600)
    assert settings["tokenizer.ggml.tokens"] == [pieces.id_to_piece(id) for id in ids]
    assert settings["tokenizer.ggml.scores"] == [pieces.get_score(id) for id in ids]
    kinds = settings["tokenizer.ggml.token_type"]
    assert [kind == TokenType.BYTE for kind in kinds] == [pieces.is_byte(id) for id in ids]
    assert settings["tokenizer.ggml.add_space_prefix"] == prefix


def test_gemmas_runs_of_spaces_stay_ordinary_tokens(tmp_path):
    """llama.cpp prints an added token as it is spelled, without turning its marks into spaces."""
    settings = settings_of(export(save_gemma(tmp_path), tmp_path / "model.gguf"))
    kinds = dict(zip(settings["tokenizer.ggml.tokens"], settings["tokenizer.ggml.token_type"], strict=True))
    assert kinds["▁▁"] == TokenType.NORMAL
    assert not settings["tokenizer.ggml.add_space_prefix"]


def test_text_in_a_modelfile_stays_text(chatty):
    before, template, after = chatty.with_suffix(".Modelfile").read_text().split('"""')
    assert before == 'FROM "./a "b".gguf"\nTEMPLATE '
    stops = [f'PARAMETER stop "{token}"' for token in ("</s>", "<unk>", "<|done|>")]
    assert after.splitlines() == ["", *stops, "PARAMETER temperature 0.5", "PARAMETER repeat_penalty 1"]
    assert re.fullmatch(r"(\s*\{\{[^{}]*\}\})+", template)
    texts = [text.encode().decode("unicode_escape") for text in re.findall(r'\{\{ "(.*?)" \}\}', template)]
    assert f"<|turn|>system\n{AWKWARD}<|done|>\n<|turn|>user\n" in [
        t.encode("latin1").decode() for t in texts
    ]


def test_neither_file_is_replaced_unasked(tiny, tmp_path):
    flags = {"model": tiny("llama"), "format": "gguf", "out": tmp_path / "model.gguf"}
    for name in ("model.gguf", "model.Modelfile"):
        (tmp_path / name).write_text("mine")
        assert "--overwrite" in refusal("export", **flags)
        assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]
        (tmp_path / name).unlink()
    lathe("export", **flags)
    lathe("export", **flags, overwrite=True)


def test_a_program_gives_the_same_file_as_its_folder(chatty, tmp_path):
    lathe("export", model=chatty.parent, format="program", out=tmp_path / "model.lathe")
    assert export(tmp_path / "model.lathe", tmp_path / chatty.name).read_bytes() == chatty.read_bytes()


def test_tokenizers_need_no_temporary_folder(chatty, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path / "absent"))
    program = tmp_path / "model.lathe"
    lathe("export", model=chatty.parent, format="program", out=program)
    assert export(program, tmp_path / chatty.name).read_bytes() == chatty.read_bytes()
    flags = {"prompt": "a", "prompt_style": "alpaca", "temperature": 0, "max_new_tokens": 3}
    from_folder = lathe("generate", model=chatty.parent, **flags)
    assert lathe("generate", model=program, **flags).stdout == from_folder.stdout


def test_a_model_without_a_tokenizer_takes_ids(tiny, tmp_path):
    bare = shutil.copytree(tiny("llama"), tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    assert settings_of(export(bare, tmp_path / "model.gguf"))["tokenizer.ggml.model"] == "no_vocab"
