"""Files that llama.cpp converts and quantizes give, in Lathe, its tokens and its perplexity.

The converter and the sample vocabularies come with the source, so LLAMA_CPP must be a build of llama.cpp.
"""

import json
import math
import os
import re
import subprocess
import sys

import pytest
import torch
from gguf_families import GEMMA3, K_IS_V, RUNNABLE, SHARED_KV, family
from gguf_files import BYTE_LEVEL, PROSE, export, save_byte_level, settings_of, tensors_of
from llama_cpp_runs import EXACT, assert_tokenizes_alike, our_scores, program, run, source, their_scores
from program import lathe
from published import GRANITE, SMOLLM2, hub_model, shared_data
from scoring import assert_close, lathe_log_probs, random_rows
from tiny_models import END
from transformers import AutoModelForCausalLM

pytestmark = pytest.mark.long

# The converter knows tokenizers by a hash, and wants SentencePiece files for some families.
WITHOUT_TOKENIZER = """
import sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
import gguf
from conversion import get_model_architecture, get_model_class, ModelBase, ModelType
from pathlib import Path
for folder in map(Path, sys.argv[2:]):
    try:
        kind = get_model_class(get_model_architecture(ModelBase.load_hparams(folder, False), ModelType.TEXT))
        kind.no_mtp = True
        fuses = {"fuse_qkv": True, "fuse_gate_up_exps": True} if "fused" in folder.name else {}
        model = kind(folder, gguf.LlamaFileType.ALL_F32, folder / "converted.gguf", eager=True, **fuses)
        model.hparams.setdefault("rotary_pct", model.rope_parameters.get("partial_rotary_factor"))
        for one in (model, getattr(model, "impl", model)):
            one.set_vocab = one._set_vocab_none
        model.write()
    except Exception as error:
        (folder / "error").write_text(repr(error))
"""
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "original_max_position_embeddings": 8192}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
NAMES = ["phi3", "phi3-long-factors", "granite", "ministral3", "mistral3", "smollm3"]
NAMES += ["olmo3-tied", "gpt_neox", "lfm2", "qwen3_5", "qwen3_moe", "qwen3_5_moe", "gpt_oss"]
# The converter cuts Gemma's embedding to its tokenizer, and knows only Gemma 3's usual pattern and scale.
GEMMA = {"vocab_size": END + 1, "pad_token_id": None}
USUAL_GEMMA3 = GEMMA3 | {"num_hidden_layers": 6, "layer_types": None, "query_pre_attn_scalar": 24}
CONVERTED = {name: RUNNABLE[name] for name in NAMES} | {
    "llama": family("llama", attention_bias=True),
    "llama3": family("llama", rope_parameters=LLAMA3, max_position_embeddings=131072),
    "llama-fused": family("llama", attention_bias=True),
    "qwen3_5_moe-fused": RUNNABLE["qwen3_5_moe"],
    "qwen2": family("qwen2"),
    "qwen3": family("qwen3", head_dim=24),
    "gemma3": family("gemma3_text", **USUAL_GEMMA3 | GEMMA),
    "gemma4": family("gemma4_text", **K_IS_V | GEMMA, hidden_size_per_layer_input=0),
    "gemma4-e": family("gemma4_text", **SHARED_KV | GEMMA | {"vocab_size_per_layer_input": END + 1}),
}


def convert(model, file):
    line = [sys.executable, source() / "convert_hf_to_gguf.py", model, "--outfile", file, "--outtype", "f16"]
    run(*line, env=os.environ | {"PYTHONPATH": str(source() / "gguf-py")})
    return file


def quantize(file, kind, *flags):
    run(program("llama-quantize"), *flags, file, file.with_name(f"{kind}.gguf"), kind)
    return file.with_name(f"{kind}.gguf")


def assert_same_perplexity(file, text, window, count, folder):
    windows, _, log = their_scores(file, text, window, count, folder, *EXACT)
    settings = settings_of(file)
    # It then starts each window, in place of its first token.
    if settings.get("tokenizer.ggml.add_bos_token"):
        windows = [[settings["tokenizer.ggml.bos_token_id"], *ids[1:]] for ids in windows]
    ours = math.exp(-our_scores(windows, model=file).mean())
    # Not from its saved log-probabilities, which are cut off at 16 below the largest.
    theirs = float(re.search(r"Final estimate: PPL = ([\d.]+)", log)[1])
    print(f"\n{file.name}: perplexity {ours:.4f}, and {theirs:.4f} in llama.cpp")
    assert ours == pytest.approx(theirs, rel=0.005)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root, script = tmp_path_factory.mktemp("converted"), [sys.executable, "-c", WITHOUT_TOKENIZER, source()]
    folders = [one.save(root / name) for name, one in CONVERTED.items()]
    subprocess.run([*script, *folders], check=True)
    return root


@pytest.mark.parametrize("name", CONVERTED)
def test_the_converters_file_of_each_family_scores_like_its_source(converted, name):
    folder = converted / name
    assert not (folder / "error").exists(), (folder / "error").read_text()
    file = folder / "converted.gguf"
    vocabulary = len(tensors_of(file)["token_embd.weight"][1])
    rows = random_rows((2, 70), vocabulary)
    assert_close(lathe_log_probs(rows, model=file), lathe_log_probs(rows, model=folder), 2e-4)


def test_llama_3s_divisors_become_its_scaling_again(converted, tmp_path):
    lathe("export", model=converted / "llama3/converted.gguf", format="hf", out=tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["rope_parameters"] == LLAMA3


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its rows are whole blocks of every type."""
    folder = save_byte_level(tmp_path_factory.mktemp("wide"), **BYTE_LEVEL["llama-bpe"])
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "vocab_size": 704}
    model = family("llama", **sizes).config()
    torch.manual_seed(0)
    model.initializer_range, model.eos_token_id = 0.06, 2
    AutoModelForCausalLM.from_config(model).save_pretrained(folder)
    (folder / "text").write_text(PROSE)
    return export(folder, folder / "model.gguf")


@pytest.mark.parametrize(
    "kind", ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4"]
)
def test_every_type_gives_llama_cpps_perplexity(wide, tmp_path, kind):
    file = quantize(wide, "Q8_0", "--tensor-type", f"blk={kind}", "--token-embedding-type", kind)
    assert {kind} == {t[0] for name, t in tensors_of(file).items() if "blk" in name and "norm" not in name}
    assert_same_perplexity(file, wide.parent / "text", 256, 4, tmp_path)


def test_a_file_that_llama_cpp_splits(wide, tmp_path):
    run(
        program("llama-gguf-split"), "--split-max-tensors", 8, "--no-tensor-first-split", wide, tmp_path / "m"
    )
    first, rows = min(tmp_path.glob("m-*.gguf")), random_rows()
    assert torch.equal(lathe_log_probs(rows, model=first), lathe_log_probs(rows, model=wide))


# Rounding activations to int8 moves Granite's log-probabilities by about 0.2 in each program, so it takes
# thousands of tokens to tell perplexities apart to 0.5%.
@pytest.mark.parametrize(
    ("name", "kinds", "windows"), [(SMOLLM2, ["Q4_K_M", "IQ4_NL"], 4), (GRANITE, ["Q4_K_M"], 32)]
)
def test_published_models_give_llama_cpps_tokens_and_perplexity(tmp_path, name, kinds, windows):
    text, model = shared_data("wikitext2-valid.txt"), hub_model(name)
    files = [quantize(convert(model, tmp_path / "f16.gguf"), kinds[0])]
    files += [quantize(tmp_path / "f16.gguf", kind) for kind in kinds[1:]]
    assert_tokenizes_alike(files[0], files[0], text.read_text()[:20000] + PROSE, tmp_path)
    for file in files:
        assert_same_perplexity(file, text, 512, windows, tmp_path)
    asked = {"prompt": "What is the capital of France?", "temperature": 0, "max_new_tokens": 40, "json": True}
    ours, original = (json.loads(lathe("generate", model=one, **asked).stdout) for one in (files[0], model))
    assert ours["prompt_ids"] == original["prompt_ids"]
    assert "Paris" in ours["text"]


@pytest.mark.parametrize(
    "name",
    [
        "llama-bpe",
        "llama-spm",
        "phi-3",
        "qwen2",
        "qwen35",
        "gemma-4",
        "gpt-2",
        "mpt",
        "starcoder",
        "command-r",
    ],
)
def test_published_vocabularies_give_llama_cpps_tokens(tmp_path, name):
    file = source() / f"models/ggml-vocab-{name}.gguf"
    text = " " + PROSE + "    a\n\n\n\t b" + " " * 37
    text += "<s> c</s><|end|>\nd<|endoftext|><|im_end|><|eot_id|> e "
    if name.startswith("qwen"):  # llama.cpp takes its ordinary token </s> for a special one
        text = text.replace("</s>", "")
    (tmp_path / "text").write_bytes(text.encode())
    theirs = run(
        program("llama-tokenize"), "-m", file, "-f", tmp_path / "text", "--ids", "--no-escape"
    ).stdout
    assert json.loads(lathe("tokenize", tokenizer=file, input=tmp_path / "text").stdout) == json.loads(theirs)
