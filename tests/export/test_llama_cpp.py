"""llama.cpp and Ollama run our GGUF files as Lathe runs the models.

The programs are looked for in the folder LLAMA_CPP, and then on the PATH. conda-forge has both. Give each
a prefix of its own, or Ollama loads the other's ggml and crashes.
"""

import contextlib
import json
import math
import re
import socket
import subprocess
import time
from http.client import HTTPConnection

import gguf_families
import pytest
from gguf_files import BYTE_LEVEL, PROSE, TURNS, export, save_byte_level, save_gemma, save_sentencepiece
from llama_cpp_runs import EXACT, assert_tokenizes_alike, our_scores, program, run, their_scores
from lora import tune
from program import ROOT, lathe
from published import GPT2, GRANITE, PYTHIA, SMOLLM2, hub_model, shared_data
from scoring import assert_close, lathe_log_probs, reference_log_probs
from tiny_models import POSITIONS, VARIANTS, edit_json, load, save_tiny_model, scaled
from transformers import AutoTokenizer

pytestmark = pytest.mark.long

REFUSED = {
    "llama-gelu",
    "qwen3-biases-windows",
    "gpt2-untied-relu",
    "gpt2-layer-scaled",
    "gpt2-unscaled-gelu",
}
RUNNABLE = {name: VARIANTS[name] for name in VARIANTS if name not in REFUSED} | {
    "qwen3-yarn": scaled("yarn", original_max_position_embeddings=80)
    | {"model_type": "qwen3", "head_dim": 32}
}
WINDOWED = {"mistral", "qwen2-upper-windows", "qwen2-layer-types"}
TEXTS = [PROSE.strip(), "a<|turn|>word<|done|> two  spaces<think it>\n\n1 22 333 4444 ½ 👩\u200d💻"]


@pytest.mark.parametrize("name", RUNNABLE)
def test_tiny_models_score_alike(tmp_path, name):
    model = save_tiny_model(tmp_path / "model", **RUNNABLE[name])
    (tmp_path / "text").write_text(PROSE)
    file, window = export(model, tmp_path / "model.gguf"), 8 if name in WINDOWED else POSITIONS
    windows, theirs, _ = their_scores(file, tmp_path / "text", window, 2, tmp_path, *EXACT)
    # llama.cpp looks GELU up in a table of f16.
    assert_close(our_scores(windows, model=model), theirs, 0.01 if name == "gpt2" else 0.002)


@pytest.mark.parametrize("name", gguf_families.RUNNABLE)
def test_every_family_scores_alike(tmp_path, name):
    model = gguf_families.RUNNABLE[name].save(tmp_path / "model")
    (tmp_path / "text").write_text(PROSE)
    file, window = export(model, tmp_path / "model.gguf"), 8 if name in gguf_families.WINDOWED else POSITIONS
    windows, theirs, _ = their_scores(file, tmp_path / "text", window, 2, tmp_path, *EXACT)
    ours = our_scores(windows, model=model)
    print(f"\n{name}: ratio of perplexities {math.exp(ours.mean() - theirs.mean()):.5f}")
    assert math.exp(-theirs.mean()) == pytest.approx(math.exp(-ours.mean()), rel=0.01)
    # Random weights have much the same perplexity however they are run, so each token is compared too.
    has_gelu = name.startswith(("gemma", "gpt_neox"))
    assert_close(ours, theirs, 0.01 if has_gelu else 0.002)


@pytest.mark.parametrize("name", [GRANITE, PYTHIA])
def test_published_models_score_alike(tmp_path, name):
    text, model = shared_data("wikitext2-valid.txt"), hub_model(name)
    file = export(model, tmp_path / "model.gguf", dtype="f32")
    windows, theirs, _ = their_scores(file, text, 256, 2, tmp_path, *EXACT)
    ours, theirs = math.exp(-our_scores(windows, model=model).mean()), math.exp(-theirs.mean())
    print(f"\n{name}: perplexity {ours:.3f} in Lathe, {theirs:.3f} in llama.cpp")
    assert theirs == pytest.approx(ours, rel=0.01)
    assert_tokenizes_alike(model, file, TEXTS[0] + "<|end_of_text|><|endoftext|>" + TEXTS[1], tmp_path)


def test_untruncated_yarn_scores_nearly_alike(tmp_path):
    family = gguf_families.family("gpt_oss", **gguf_families.GPT_OSS | {"head_dim": 64})
    model, file = family.save(tmp_path / "model"), tmp_path / "model.gguf"
    assert "truncate" in lathe("export", model=model, out=file).stderr
    (tmp_path / "text").write_text(PROSE)
    windows, theirs, _ = their_scores(file, tmp_path / "text", POSITIONS, 8, tmp_path, *EXACT)
    ours = math.exp(-our_scores(windows, model=model).mean())
    assert math.exp(-theirs.mean()) == pytest.approx(ours, rel=0.01)


def test_gemmas_tokenizer_agrees(tmp_path):
    model = save_gemma(tmp_path / "model")
    file = export(model, tmp_path / "model.gguf")
    for text in TEXTS:
        assert_tokenizes_alike(model, file, text, tmp_path)


@pytest.mark.parametrize("rule", BYTE_LEVEL)
def test_byte_level_tokenizers_agree(tmp_path, rule):
    model = save_byte_level(tmp_path / "model", **BYTE_LEVEL[rule])
    for text in TEXTS:
        assert_tokenizes_alike(model, export(model, tmp_path / "model.gguf", overwrite=True), text, tmp_path)


@pytest.mark.parametrize("converted", [False, True], ids=["tokenizer.model", "tokenizer.json"])
@pytest.mark.parametrize("legacy", [True, False])
def test_sentencepiece_tokenizers_agree(tmp_path, legacy, converted):
    model = save_sentencepiece(tmp_path / "model", legacy, TURNS)
    if converted:
        AutoTokenizer.from_pretrained(model).save_pretrained(model)
        (model / "tokenizer.model").unlink()
        edit_json(model / "tokenizer_config.json", legacy=legacy)  # saving drops it
    file = export(model, tmp_path / "model.gguf")
    for text in (TEXTS[0], "a<|turn|>word<|done|>two  spaces 👩\u200d💻"):
        assert_tokenizes_alike(model, file, text if legacy else "<|turn|>" + text, tmp_path)


def test_gpt2_tokenizes_alike(tmp_path):
    file = export(hub_model(GPT2), tmp_path / "model.gguf", quantize="int8")
    assert_tokenizes_alike(hub_model(GPT2), file, TEXTS[0] + "<|endoftext|>" + TEXTS[1], tmp_path)


@pytest.mark.needs("llama.cpp")
def test_a_tuned_real_model(tmp_path):
    text, adapter = shared_data("wikitext2-valid.txt"), tmp_path / "adapter"
    data = {"data": shared_data("gsm8k-train.jsonl"), "prompt_key": "question", "completion_key": "answer"}
    lathe("finetune", model=hub_model(SMOLLM2), out=adapter, steps=6, batch=2, lr=2e-3, dtype=None, **data)
    lathe("export", adapter=adapter, out=tmp_path / "merged")
    for dtype, quantize in [("fp16", None), ("bf16", None), (None, "int8"), (None, "int4")]:
        file = tmp_path / "model.gguf"
        export(None, file, adapter=adapter, dtype=dtype, quantize=quantize, overwrite=True)
        windows, _, log = their_scores(file, text, 512, 4, tmp_path)
        theirs = float(re.search(r"Final estimate: PPL = (\S+)", log)[1])
        source = {"model": tmp_path / "merged", "quantize": quantize} if quantize else {"adapter": adapter}
        ours = math.exp(-our_scores(windows, **source).mean())
        print(f"\n{quantize or dtype}: perplexity {ours:.3f} in Lathe, {theirs:.3f} in llama.cpp")
        assert theirs == pytest.approx(ours, rel=0.01)
    rows = [windows[0][:128]]
    unmerged = lathe_log_probs(rows, adapter=adapter)
    assert (unmerged - lathe_log_probs(rows, model=hub_model(SMOLLM2))).abs().max() > 0.1
    assert_close(lathe_log_probs(rows, model=tmp_path / "merged"), unmerged)
    assert_close(reference_log_probs(load(tmp_path / "merged"), rows), unmerged)
    chat = "<|im_start|>user\nWhat is 1234 + 56?<|im_end|>\n"
    assert_tokenizes_alike(tmp_path / "merged", file, text.read_text() + chat + TEXTS[1], tmp_path)


@pytest.fixture
def ollama(tmp_path):
    """The environment that leads to a server of our own."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        host = f"127.0.0.1:{free.getsockname()[1]}"
    environment = {"HOME": str(tmp_path), "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1"}
    line = program("ollama")
    with (tmp_path / "log").open("w") as log:
        server = subprocess.Popen([line, "serve"], env=environment, stdout=log, stderr=log)
    try:
        while subprocess.run([line, "list"], env=environment, capture_output=True).returncode != 0:
            assert server.poll() is None, (tmp_path / "log").read_text()
            time.sleep(0.1)
        yield environment
    finally:
        server.terminate()
        server.wait()


def test_ollama_takes_the_modelfile(tmp_path, ollama):
    model = save_byte_level(tmp_path / "model", **BYTE_LEVEL["gpt-2"])
    modelfile, line = export(model, tmp_path / 'a "b".gguf').with_suffix(".Modelfile"), program("ollama")
    run(line, "create", "tiny", "-f", modelfile, env=ollama)
    assert run(line, "show", "tiny", "--template", env=ollama).stdout == modelfile.read_text().split('"""')[1]
    parameters = run(line, "show", "tiny", "--parameters", env=ollama).stdout
    assert re.findall('stop +"(.*)"', parameters) == ["</s>", "<unk>", "<|done|>"]


def ask(ollama, messages, **more):
    with contextlib.closing(HTTPConnection(ollama["OLLAMA_HOST"], timeout=120)) as server:
        request = {"model": "tiny", "messages": messages, "stream": False} | more
        server.request("POST", "/api/chat", json.dumps(request))
        answer = json.load(server.getresponse())
    assert "error" not in answer, answer
    return answer


@pytest.mark.parametrize("style", ["turns", "alpaca", "headers", "lines"])
def test_ollama_lays_out_chats_as_the_model_does(tmp_path, ollama, style):
    file = ROOT / f"tests/chat/templates/{style}.jinja"
    template = file.read_text() if file.exists() else TURNS
    model = save_byte_level(tmp_path / "model", template=template, **BYTE_LEVEL["gpt-2"])
    if style == "alpaca":
        lathe("export", adapter=tune(model, tmp_path, prompt_style=style), out=(model := tmp_path / "merged"))
    modelfile = export(model, tmp_path / "model.gguf").with_suffix(".Modelfile")
    run(program("ollama"), "create", "tiny", "-f", modelfile, env=ollama)
    tokenizer, roles = AutoTokenizer.from_pretrained(model), ["system", "user", "assistant", "user"]
    chat = [{"role": role, "content": f'"""{{{{ .System }}}}\n{index}'} for index, role in enumerate(roles)]
    for messages in (chat, chat[:2], chat[1:], chat[1:2]):
        ours = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        theirs = ask(ollama, messages, _debug_render_only=True)["_debug_info"]["rendered_template"]
        assert theirs == ours.removeprefix("<s>")


def test_ollama_answers_as_lathe_does(tmp_path, ollama):
    model, question = hub_model(SMOLLM2), "What is the capital of France?"
    modelfile = export(model, tmp_path / "model.gguf", dtype="fp16").with_suffix(".Modelfile")
    run(program("ollama"), "create", "tiny", "-f", modelfile, env=ollama)
    theirs = ask(
        ollama, [{"role": "user", "content": question}], options={"temperature": 0, "num_predict": 60}
    )
    ours = json.loads(lathe("generate", model=model, prompt=question, temperature=0, json=True).stdout)
    assert (theirs["message"]["content"], theirs["done_reason"]) == (ours["text"], "stop")
    assert theirs["prompt_eval_count"] == len(ours["prompt_ids"])
