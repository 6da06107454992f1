"""From a quantized GGUF file to a tuned one, which llama.cpp runs."""

import contextlib
import json
import math
import socket
import subprocess
import time
import urllib.request

import pytest
from gguf_files import PROSE, export
from llama_cpp_runs import EXACT, our_scores, program, run, their_scores
from lora import save_peft_adapter
from program import ROOT, lathe, rows_of, write_rows
from published import SMOLLM2, hub_model
from scoring import assert_close
from tiny_models import POSITIONS, llama, save_tiny_model

pytestmark = pytest.mark.long


@pytest.mark.parametrize("mix", ["q8_0", "q4_0", "iq4_nl", "q4_k_m", "q5_k_m", "q6_k"])
def test_llama_cpp_reads_each_mix(tmp_path, mix):
    model = save_tiny_model(
        tmp_path / "model", **llama(hidden_size=256, num_attention_heads=8, intermediate_size=288)
    )
    (tmp_path / "text").write_text(PROSE)
    file = export(model, tmp_path / "model.gguf", quantize=mix, calibration=tmp_path / "text")
    windows, theirs, _ = their_scores(file, tmp_path / "text", POSITIONS, 4, tmp_path, *EXACT)
    assert math.exp(-theirs.mean()) == pytest.approx(
        math.exp(-our_scores(windows, model=file).mean()), rel=0.005
    )


def test_llama_cpp_applies_a_gguf_adapter(tmp_path):
    model, adapter = save_tiny_model(tmp_path / "model", **llama()), tmp_path / "adapter"
    save_peft_adapter(model, adapter, rank_pattern={"k_proj": 2}, alpha_pattern={"up_proj": 3})
    (tmp_path / "text").write_text(PROSE)
    file, lora = export(model, tmp_path / "model.gguf"), tmp_path / "lora.gguf"
    lathe("export", adapter=adapter, format="gguf-lora", out=lora)
    windows, theirs, _ = their_scores(file, tmp_path / "text", POSITIONS, 2, tmp_path, *EXACT, "--lora", lora)
    assert_close(our_scores(windows, adapter=adapter), theirs, 0.002)


@contextlib.contextmanager
def llama_server(*flags):
    """Gives a function that posts to it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]

    def post(route, body):
        request = urllib.request.Request(f"http://127.0.0.1:{port}{route}", json.dumps(body).encode())
        with urllib.request.urlopen(request, timeout=120) as reply:
            return json.load(reply)

    line = [str(word) for word in (program("llama-server"), "--port", port, "-c", 512, "-np", 1, *flags)]
    with subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(600):
                with contextlib.suppress(OSError):
                    post("/tokenize", {"content": "a"})
                    break
                time.sleep(0.1)
            yield post
        finally:
            server.kill()


def test_a_tuned_q4_k_m_file_answers_in_llama_cpp_as_in_lathe(tmp_path):
    exact = export(hub_model(SMOLLM2), tmp_path / "f16.gguf", dtype="fp16", no_check=True)
    base, adapter = tmp_path / "Q4_K_M.gguf", tmp_path / "adapter"
    run(program("llama-quantize"), exact, base, "Q4_K_M")
    system = {"role": "system", "content": "Answer."}
    rows = rows_of((ROOT / "examples/questions.jsonl").read_text())[:100]
    chats = [[system, {"role": "user", "content": row["prompt"]}] for row in rows]
    answered = [
        {"messages": [*chat, {"role": "assistant", "content": row["completion"].strip()}]}
        for chat, row in zip(chats, rows, strict=True)
    ]
    data = write_rows(tmp_path / "train.jsonl", answered)
    lathe("finetune", model=base, data=data, out=adapter, steps=40, batch=5, lr=2e-3, dtype=None)
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"messages": chat} for chat in chats])
    greedy = {"input": prompts, "temperature": 0, "max_new_tokens": 12, "json": True}
    ours = [row["text"] for row in rows_of(lathe("generate", adapter=adapter, **greedy).stdout)]
    right = sum(text == row["completion"].strip() for text, row in zip(ours, rows, strict=True))
    merged, lora = tmp_path / "tuned.gguf", tmp_path / "lora.gguf"
    print(f"\nLathe answers {right} right.", lathe("export", adapter=adapter, out=merged, dtype=None).stdout)
    assert right > 50
    lathe("export", adapter=adapter, format="gguf-lora", out=lora)

    agreed = {}
    for name, flags in {"merged": ["-m", merged], "adapter": ["-m", base, "--lora", lora]}.items():
        with llama_server(*flags) as post:
            replies = [
                post("/v1/chat/completions", {"messages": chat, "temperature": 0, "max_tokens": 12})
                for chat in chats
            ]
        theirs = [reply["choices"][0]["message"]["content"] for reply in replies]
        agreed[name] = sum(a == b for a, b in zip(ours, theirs, strict=True))
    print(f"Of 100 rows, llama.cpp gives Lathe's answer on: {agreed}")
    assert min(agreed.values()) >= 95
