"""Exported folders and program files give the results of the model that they came from."""

import json
import random
import resource
import signal
import struct
import subprocess
from pathlib import Path

import pytest
import torch
from gguf_files import lathe_ids, save_sentencepiece, settings_of
from lora import GROUPED, ROWS, save_peft_adapter, tune
from program import command_line, lathe, metrics_of, refusal, write_rows
from safetensors import safe_open
from scoring import (
    assert_close,
    assert_scores_like,
    lathe_log_probs,
    random_rows,
    reference_log_probs,
    run_on_ids,
)
from tiny_models import FAMILIES, VARIANTS, edit_json, load, save_tiny_model
from transformers import AutoTokenizer, GenerationConfig

FIXTURES = Path(__file__).parent / "program_v1"

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


def export(model, file, **flags):
    lathe("export", model=model, format="program", out=file, **flags)
    return file


@pytest.mark.parametrize("name", [*FAMILIES, "rope-yarn", "qwen3-biases-windows", "gpt2-layer-scaled"])
def test_a_program_scores_like_transformers_at_any_length(tiny, tmp_path, name):
    program = export(tiny(name), tmp_path / "model.lathe")
    assert_scores_like(load(tiny(name)), model=program)
    sample = {"temperature": 0, "max_new_tokens": 5, "json": True}
    assert run_on_ids("generate", ROWS, model=program, **sample) == run_on_ids(
        "generate", ROWS, model=tiny(name), **sample
    )


@pytest.mark.parametrize(
    "parts", [["--arch", "lstm"], ["--arch", "gpt", "--swiglu", "--heads", "2"]], ids=["lstm", "mixed"]
)
def test_our_own_families_export_with_their_tokenizer_and_train_on(tmp_path, parts):
    text = tmp_path / "text.txt"
    text.write_text("Round and round the handle goes.\n" * 30)
    lathe("pretrain", *parts, data=text, out=tmp_path / "model", layers=2, hidden=32, seq=31, steps=5)
    outcomes = []
    for model in (tmp_path / "model", export(tmp_path / "model", tmp_path / "model.lathe")):
        out = tmp_path / f"from-{model.name}"
        lathe("pretrain", model=model, data=text, out=out, seq=31, steps=2)
        sample = lathe(
            "generate", model=model, prompt="Round", temperature=0, max_new_tokens=9, json=True
        ).stdout
        outcomes.append(
            (sample, [row["loss"] for row in metrics_of(out)], lathe("score", model=out, input=text).stdout)
        )
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("name", [GROUPED, "gpt2"])
def test_a_merged_adapter_agrees_with_peft(tiny, tmp_path, name):
    targets = {"target_modules": ["q_proj", "v_proj"]} if name == GROUPED else {}
    expected = reference_log_probs(save_peft_adapter(tiny(name), tmp_path / "adapter", **targets), ROWS)
    lathe("export", model=tiny(name), adapter=tmp_path / "adapter", out=tmp_path / "merged")
    assert_close(reference_log_probs(load(tmp_path / "merged"), ROWS), expected)
    assert_close(lathe_log_probs(ROWS, model=tmp_path / "merged"), expected)
    program = export(tiny(name), tmp_path / "merged.lathe", adapter=tmp_path / "adapter")
    assert_close(lathe_log_probs(ROWS, model=program), expected)
    base = export(tiny(name), tmp_path / "base.lathe")
    assert_close(lathe_log_probs(ROWS, model=base, adapter=tmp_path / "adapter"), expected)


@pytest.mark.parametrize("method", ["adapter", "adapter-v2"])
def test_a_llama_adapter_is_refused(tiny, tmp_path, method):
    adapter = tune(tiny("llama"), tmp_path, method=method)
    for kind in ("hf", "gguf", "program"):
        assert "cannot be merged" in refusal("export", adapter=adapter, format=kind, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("legacy", [True, False])
def test_end_tokens_and_the_space_after_special_ones_are_kept(tmp_path, legacy):
    base, out, text = save_sentencepiece(tmp_path / "base", legacy), tmp_path / "out", "a</s>word"
    edit_json(base / "generation_config.json", eos_token_id=[3, 4])
    lathe("export", model=base, out=out)
    assert sorted(GenerationConfig.from_pretrained(out).eos_token_id) == [2, 3, 4]
    expected = AutoTokenizer.from_pretrained(base).encode(text)
    assert AutoTokenizer.from_pretrained(out).encode(text) == expected == lathe_ids(out, text)


@pytest.mark.parametrize("kind", ["hf", "gguf", "program"])
def test_a_failed_write_loses_nothing(tiny, tmp_path, kind):
    flags = {"format": kind, "out": tmp_path / "out", "overwrite": True}

    def contents():
        return {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}

    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    lathe("export", model=tiny("llama"), **flags)
    before, line = contents(), command_line("export", model=tiny("qwen2"), **flags)
    done = subprocess.run(line, capture_output=True, text=True, preexec_fn=limit_files, restore_signals=False)
    assert done.returncode > 0
    assert str(tmp_path / "out") in done.stderr
    assert contents() == before


def test_an_adapters_prompt_style_becomes_the_chat_template(tiny, tmp_path):
    adapter = tune(tiny("llama"), tmp_path, prompt_style="alpaca")
    lathe("export", adapter=adapter, out=tmp_path / "merged")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "merged")
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Turn"}], tokenize=False)
    assert prompt.endswith("### Instruction:\nTurn\n\n### Response:")
    lathe("export", adapter=adapter, format="gguf", out=tmp_path / "model.gguf")
    assert settings_of(tmp_path / "model.gguf")["tokenizer.chat_template"] == tokenizer.chat_template
    assert "### Response:" in (tmp_path / "model.Modelfile").read_text()


def test_weights_keep_their_type_unless_told(tmp_path):
    base = save_tiny_model(tmp_path / "base", storage=torch.bfloat16, **VARIANTS["llama"])
    for dtype, name in [(None, "bfloat16"), ("fp16", "float16")]:
        lathe("export", model=base, out=tmp_path / name, dtype=dtype)
        assert json.loads((tmp_path / name / "config.json").read_text())["dtype"] == name
        for ours, theirs in zip(load(tmp_path / name).parameters(), load(base).parameters(), strict=True):
            assert torch.equal(ours, theirs.to(getattr(torch, name)).float())


def test_nothing_is_replaced_unasked(tiny, tmp_path):
    program = export(tiny("llama"), tmp_path / "model.lathe")
    assert "--overwrite" in refusal("export", model=tiny("llama"), format="program", out=program)
    assert "--overwrite" in refusal("export", model=program, out=tiny("llama"))
    export(program, program, overwrite=True)
    assert_scores_like(load(tiny("llama")), model=program)


@pytest.mark.parametrize("name", ["transformer", "gpt", "lstm"])
def test_programs_of_version_1_run(name):
    """Each was exported from a model with random weights; `expected.json` holds what that model gave."""
    expected = json.loads((FIXTURES / "expected.json").read_text())
    assert_close(lathe_log_probs([expected["ids"]], model=FIXTURES / f"{name}.lathe"), expected[name], 1e-5)


def test_programs_of_version_2_run():
    """`expected.json` holds what transformers gave for the model that was exported."""
    folder = FIXTURES.with_name("program_v2")
    expected = json.loads((folder / "expected.json").read_text())
    ours = lathe_log_probs([expected["ids"]], model=folder / "gpt_neox.lathe")
    assert_close(ours, expected["gpt_neox"], 1e-5)


def split(program):
    data = program.read_bytes()
    end = 8 + struct.unpack_from("<Q", data)[0]
    header = json.loads(data[8:end])
    return header, json.loads(header["__metadata__"]["lathe_program"]), data[end:]


def join(file, header, graph, data):
    text = json.dumps(header | {"__metadata__": {"lathe_program": json.dumps(graph)}}).encode()
    file.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return file


def test_faults_are_named(tiny, tmp_path):
    program = export(tiny("llama"), tmp_path / "model.lathe")
    rows = write_rows(tmp_path / "rows.jsonl", [{"ids": [1, 2, 3]}])

    def message(change):
        header, graph, data = split(program)
        change(header, graph)
        return refusal("score", model=join(tmp_path / "changed.lathe", header, graph, data), input=rows)

    assert "Upgrade Lathe" in message(lambda _, graph: graph.update(version=3))
    assert "instruction 3" in message(lambda _, graph: graph["instructions"][3].update(x=3))
    assert "columns" in message(lambda _, graph: graph["instructions"][4]["heads"].update(query=8))
    assert "lm_head.weight" in message(lambda header, _: header["lm_head.weight"]["shape"].reverse())
    assert "changed.lathe" in message(
        lambda header, _: header["lm_head.weight"].update(data_offsets=[0, 2**40])
    )
    with safe_open(program, "pt") as tensors:
        assert tensors.get_tensor("lm_head.weight").equal(load(tiny("llama")).lm_head.weight)
    program.write_bytes(program.read_bytes()[:-1])
    assert "model.lathe" in refusal("score", model=program, input=rows)


def entries_in(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from entries_in(value[key])


@pytest.mark.parametrize("name", ["transformer", "gpt", "lstm"])
def test_any_changed_value_runs_or_is_refused(tmp_path, name):
    chance = random.Random(0)
    rows = write_rows(tmp_path / "rows.jsonl", [{"ids": ids} for ids in random_rows((2, 9), 16)])
    statuses = set()
    for _ in range(100):
        header, graph, data = split(FIXTURES / f"{name}.lathe")
        holder, key = chance.choice(list(entries_in(graph["instructions"])))
        near = [holder[key] + step for step in (-2, -1, 1, 2)] * 3 if type(holder[key]) is int else []
        holder[key] = chance.choice([0, -1, 2**24, 2**62, None, True, "add", [], {}, *near])
        file = join(tmp_path / "changed.lathe", header, graph, data)
        command = chance.choice([["score"], ["generate", "--max-new-tokens", "2", "--json"]])
        done = subprocess.run(command_line(*command, model=file, input=rows), capture_output=True, text=True)
        assert done.returncode in (0, 2), (holder, key, done.stderr)
        statuses.add(done.returncode)
    assert statuses == {0, 2}
