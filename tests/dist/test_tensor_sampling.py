"""generate, serve, chat, eval and grpo with --tensor-parallel, against one process."""

import contextlib
import json
import os
import re
import signal
import subprocess
import time
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from launching import rank_process, run, started
from program import command_line, lathe, metrics_of, rows_of, write_rows
from rewards import DENSE, samples_of
from safetensors.numpy import load_file, save_file
from tensor_ranks import GREEDY, assert_same_samples, split

pytestmark = pytest.mark.needs("mpirun", "cpu")

long = pytest.mark.long


def random_model(folder, **shape):
    """Its weights are large, so that no two logits are as close as rounding."""
    (folder / "text.txt").write_text("Turn the handle.\n" * 20)
    flags = {"layers": 2, "hidden": 64, "heads": 4, "seq": 255, "batch": 1, "init_std": 0.2} | shape
    lathe("pretrain", data=folder / "text.txt", out=folder / "model", steps=1, **flags)
    return folder / "model"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("llama"), kv_heads=2, ffn=128)


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    """They share more than a page."""
    rows = [
        {"prompt": "Turn the handle. " * 4 + f"Question {i}? " * (1 + i), "completion": "a"} for i in range(5)
    ]
    return write_rows(tmp_path_factory.mktemp("prompts") / "rows.jsonl", rows)


def cache_sizes(done):
    return [float(size) for size in re.findall(r"KV cache of \d+ pages \(([\d.]+) KiB", done.stderr)]


def test_forked_samples_are_one_ranks_from_half_its_cache(model, prompts):
    flags = GREEDY | {"temperature": 1, "n": 2, "batch": 4}
    one, two = assert_same_samples(2, model=model, input=prompts, **flags)
    [whole] = cache_sizes(one)
    assert cache_sizes(two) == [whole / 2] * 2


@long
@pytest.mark.parametrize(
    ("tensor", "replicas", "flags"),
    [(4, 1, {}), (2, 2, {}), (2, 1, {"draft": "ngram"}), (2, 1, {"regex": "[a-f]{3}-[0-9]+"})],
    ids=str,
)
def test_greedy_tokens_are_one_ranks(model, prompts, tensor, replicas, flags):
    assert_same_samples(tensor, replicas, model=model, input=prompts, **GREEDY | flags)


@long
def test_an_int8_cache_is_split_by_heads_too(model, prompts):
    """A head has its own scales, but a last bit of a key may change one of its codes."""
    flags = GREEDY | {"kv_cache_dtype": "int8"}
    one, two = assert_same_samples(2, tolerance=2**-7, model=model, input=prompts, **flags)
    assert cache_sizes(two) == pytest.approx([cache_sizes(one)[0] / 2] * 2, abs=0.1)


@long
def test_a_draft_model_and_a_replica_without_prompts(model):
    assert_same_samples(2, 2, model=model, draft=model, draft_tokens=3, prompt="Turn", **GREEDY)


@long
@pytest.mark.parametrize("kind", ["int8", "q4_0", "file"])
def test_quantized_weights_are_split_on_their_blocks(model, prompts, kind, tmp_path):
    flags = {"model": model, "quantize": kind}
    if kind == "file":
        lathe("export", model=model, format="gguf", quantize="q8_0", out=tmp_path / "model.gguf")
        flags = {"model": tmp_path / "model.gguf"}
    # Activations are rounded to 8 bits, which magnifies a change in the order of a sum.
    assert_same_samples(2, tolerance=0.05, input=prompts, **GREEDY | flags | {"max_new_tokens": 3})


@long
@pytest.mark.parametrize("name", ["gpt2", "qwen3_moe", "gpt_oss"])
def test_models_that_transformers_saved(name, tiny, prompts, tmp_path):
    from tiny_families import all_families  # late, as it imports PyTorch

    folder = tiny(name) if name == "gpt2" else all_families()[name].save(tmp_path)
    assert_same_samples(3 if name == "gpt2" else 2, model=folder, input=prompts, **GREEDY)


@long
def test_an_adapter_that_would_be_split_unlike_its_base_is_refused(tmp_path):
    """The base's three blocks of columns are shared out as 64 and 32, and the adapter's floats as 48 each."""
    from lora import save_peft_adapter  # late, as it imports PyTorch

    base = random_model(tmp_path, ffn=96)
    save_peft_adapter(base, tmp_path / "adapter", target_modules=["q_proj"], modules_to_save=["down_proj"])
    lathe("export", model=base, format="gguf", quantize="q8_0", out=tmp_path / "base.gguf")
    flags = {"model": tmp_path / "base.gguf", "adapter": tmp_path / "adapter", "port": 0}
    assert "differently over 2 tensor ranks" in run(split("serve", 2, **flags), 2).stderr


@long
def test_chat(model):
    flags = {"model": model, "temperature": 0, "max_new_tokens": 8}
    done = subprocess.run(split("chat", 2, **flags), input=b"Hi\nAgain\n", capture_output=True, timeout=60)
    alone = subprocess.run(command_line("chat", **flags), input=b"Hi\nAgain\n", capture_output=True)
    assert (done.returncode, done.stdout) == (0, alone.stdout)


@long
@pytest.mark.parametrize("metric", ["loss", "exact", "choice"])
def test_eval(model, metric, tmp_path):
    rows = [{"prompt": f"Question {i}?", "completion": ["left", "right"][i % 2]} for i in range(7)]
    flags = {"model": model, "data": write_rows(tmp_path / "rows.jsonl", rows), "metric": metric}
    lathe("eval", out=tmp_path / "one.jsonl", **flags)
    run(split("eval", 2, 2, out=tmp_path / "four.jsonl", **flags))

    def rounded(name):
        lines = (tmp_path / name).read_text().split("\n")[:-1]
        return [json.loads(line, parse_float=lambda x: pytest.approx(float(x), abs=1e-3)) for line in lines]

    assert rows_of((tmp_path / "four.jsonl").read_text()) == rounded("one.jsonl")


@pytest.mark.parametrize(
    ("replicas", "flags"),
    [(1, {}), pytest.param(2, {"zero": 3, "method": "full", "beta": 0.1}, marks=long)],
    ids=str,
)
def test_grpo_samples_and_learns_as_one_rank_does(model, prompts, replicas, flags, tmp_path):
    flags = flags | {"model": model, "data": prompts, "steps": 2, "batch": 3, "n": 3, "max_new_tokens": 4}
    flags |= {"reward_command": DENSE, "lr": 1e-3}
    lathe("grpo", out=tmp_path / "one", **flags | {"zero": None})
    run(split("grpo", 2, replicas, out=tmp_path / "many", **flags))
    one, many = (samples_of(tmp_path / name) for name in ("one", "many"))
    assert [sample["ids"] for sample in many] == [sample["ids"] for sample in one]
    for key in ("loss", "grad_norm"):
        one, many = ([row[key] for row in metrics_of(tmp_path / name)] for name in ("one", "many"))
        assert many == pytest.approx(one, rel=1e-4, abs=1e-4)


@long
def test_a_validation_metric_under_zero_3(model, tmp_path):
    rows = [{"prompt": f"Question {i}?", "completion": "ab"[i % 3 == 0]} for i in range(7)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    flags = {"model": model, "data": data, "val_data": data, "val_metric": "exact", "steps": 10, "lr": 0.02}
    lathe("finetune", out=tmp_path / "one", **flags)
    run(split("finetune", 2, 2, out=tmp_path / "four", zero=3, **flags))
    one, four = (
        [row["val_exact"] for row in metrics_of(tmp_path / name, "val_exact")] for name in ("one", "four")
    )
    assert four == one and one[0] < one[-1]


@contextlib.contextmanager
def server_on(tensor, *words, **flags):
    """The launcher, and a function that gives a prompt's greedy tokens."""
    with started(split("serve", tensor, port=0, **flags) + [str(word) for word in words]) as launcher:
        ready = re.fullmatch(r"listening on (http://127\.0\.0\.1:\d+)\n", launcher.stdout.readline())
        assert ready, launcher.communicate()[1]
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def complete(prompt, name=flags["model"]):
            body = {"model": str(name), "prompt": prompt, "temperature": 0, "max_tokens": 12}
            data = json.dumps(body | {"return_token_ids": True}).encode()
            request = urllib.request.Request(
                ready[1] + "/v1/completions", data, {"Content-Type": "application/json"}
            )
            with direct.open(request, timeout=60) as answer:
                return json.load(answer)["choices"][0]["token_ids"]

        yield launcher, complete


def greedy_ids(prompt, **flags):
    return rows_of(lathe("generate", prompt=prompt, **GREEDY | flags).stdout)[0]["ids"]


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def test_a_server_answers_as_one_rank_does_and_stops_on_any_ranks_signal(model, prompts, tmp_path):
    lathe("finetune", model=model, data=prompts, out=tmp_path, steps=3, lr=0.05)
    with server_on(2, "--adapter", f"tuned={tmp_path}", model=model, context=256) as (launcher, complete):
        assert complete("Turn") == greedy_ids("Turn", model=model)
        assert complete("Turn", "tuned") == greedy_ids("Turn", adapter=tmp_path) != complete("Turn")
        os.kill(rank_process(launcher, 1), signal.SIGTERM)
        assert launcher.wait(20) == 0


@long
def test_an_idle_servers_ranks_neither_spin_nor_time_out(model):
    with server_on(2, model=model, context=256, rank_timeout=2) as (launcher, complete):
        ranks = [rank_process(launcher, rank) for rank in range(2)]
        before = [cpu_seconds(pid) for pid in ranks]
        time.sleep(5)
        used = [cpu_seconds(pid) - start for pid, start in zip(ranks, before, strict=True)]
        print(f"seconds of CPU in 5 idle seconds: {used}")
        assert max(used) < 0.5
        assert complete("Turn") == greedy_ids("Turn", model=model)
        os.kill(ranks[0], signal.SIGINT)
        assert launcher.wait(20) == 0


@long
@pytest.mark.parametrize(("rank", "fate"), [(1, signal.SIGSTOP), (0, signal.SIGSTOP), (1, signal.SIGKILL)])
def test_a_server_names_a_lost_rank(model, rank, fate):
    with server_on(2, model=model, context=256, rank_timeout=1) as (launcher, _):
        os.kill(rank_process(launcher, rank), fate)
        output, errors = launcher.communicate(timeout=30)
    assert launcher.returncode != 0
    assert re.search(rf"rank {rank} (gave no answer|with PID)", output + errors)


@long
def test_a_server_refuses_a_second_replica(model):
    errors = run(split("serve", 2, 2, model=model, port=0), 2).stderr
    assert errors.count("The nearest layout that can is --tensor-parallel 4 on 4 ranks.") == 1


@long
def test_a_rank_of_four_serves_in_30_percent_of_the_memory(tmp_path):
    # A small model's files, grown to 8 layers of width 1,024.
    folder = random_model(tmp_path, layers=8, hidden=16, heads=8, ffn=44)
    sizes = {16: 1024, 44: 2816}
    values = np.random.default_rng(0).normal(0, 0.02, 10007).astype(np.float32)
    small = load_file(folder / "model.safetensors")
    grown = {name: np.resize(values, [sizes.get(n, n) for n in small[name].shape]) for name in small}
    save_file(grown, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"hidden_size": 1024, "intermediate_size": 2816, "head_dim": 128})
    )

    def peak(tensor):
        with server_on(tensor, model=folder, context=1024, cache_tokens=8192) as (launcher, complete):
            complete("Turn the handle. " * 4)
            pids = [rank_process(launcher, rank) for rank in range(tensor)] if tensor > 1 else [launcher.pid]
            return max(
                int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) for pid in pids
            )

    whole, part = peak(1), peak(4)
    print(f"a rank takes {part / 1024:.0f} MiB of {whole / 1024:.0f} MiB: {part / whole:.1%}")
    assert part <= 0.30 * whole
