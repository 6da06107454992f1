"""The Python package, against the lathe program and transformers."""

import copy
import dataclasses
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import lathe
import numpy
import pytest
from program import DEVICE, ROOT, metrics_of, rows_of, write_rows
from program import lathe as command

HARDWARE = {"device": DEVICE, "dtype": "f32"}
QUESTIONS = ROOT / "examples/questions.jsonl"
# This would take minutes.
ENDLESS = {"n": 4096, "max_new_tokens": 2000, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("model")
    shape = {"layers": 2, "hidden": 32, "heads": 2}
    command("pretrain", data=ROOT / "examples/island.txt", out=out, seq=64, steps=30, lr=1e-2, **shape)
    return out


@pytest.fixture(scope="module")
def model(folder):
    return lathe.Model(folder, **HARDWARE)


@pytest.fixture
def reference(folder):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@contextmanager
def stopped_by_ctrl_c(ready=lambda: True):
    """The signal comes from a Python thread, which could not run if the work held the GIL."""

    def press():
        time.sleep(0.1)
        deadline = time.monotonic() + 60
        while not ready() and time.monotonic() < deadline:
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)

    # A shell ignores the signal in the jobs that it starts in the background.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=press).start()
    with pytest.raises(KeyboardInterrupt):
        yield
    signal.signal(signal.SIGINT, previous)


def test_generate_and_score_give_what_the_commands_give(folder, model, tmp_path):
    prompts = ["The otter", "The fox carries"]
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": prompt} for prompt in prompts])
    options = {"n": 2, "max_new_tokens": 30, "temperature": 0.9, "top_k": 20, "top_p": 0.95, "min_p": 0.01}
    options |= {"repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.1}
    options |= {"stop": "e ", "seed": 5, "logprobs": "filtered"}
    expected = rows_of(command("generate", model=folder, input=rows, json=True, **options).stdout)
    samples = [dataclasses.asdict(sample) for sample in model.generate(prompts, **options)]
    assert len(samples) == 4
    for sample, row in zip(samples, expected, strict=True):
        assert sample.pop("logprobs") == pytest.approx(row["logprobs"], abs=1e-4)
        assert sample.items() <= row.items()

    scored = rows_of(command("score", model=folder, input=rows).stdout)
    assert model.score(prompts) == [pytest.approx(row["logprobs"], abs=1e-4) for row in scored]


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_quantized_weights_are_those_of_the_command(folder, model, tmp_path, quantize):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "The otter"}])
    [expected] = rows_of(command("score", model=folder, input=rows, quantize=quantize).stdout)
    [scored] = lathe.Model(folder, quantize=quantize, **HARDWARE).score("The otter")
    assert scored == pytest.approx(expected["logprobs"], abs=1e-4)
    assert scored != model.score("The otter")[0]


def test_finetune_gives_what_the_command_gives(folder, tmp_path):
    options = {"steps": 4, "batch": 3, "lr": 0.01, "lora_rank": 2, "lora_alpha": 3, "lora_dropout": 0.1}
    options |= {"warmup": 1, "schedule": "linear", "weight_decay": 0.1, "clip": 0.5, "seed": 3}
    options |= {"val_data": QUESTIONS}
    command("finetune", model=folder, data=QUESTIONS, out=tmp_path / "a", lora_targets="q_proj", **options)
    done = lathe.finetune(folder, QUESTIONS, tmp_path / "b", lora_targets=["q_proj"], **options, **HARDWARE)
    assert done.steps == 4
    assert done.loss == pytest.approx(metrics_of(tmp_path / "a")[-1]["loss"], rel=1e-5)
    assert done.val_loss == pytest.approx(metrics_of(tmp_path / "a", "val_loss")[-1]["val_loss"], rel=1e-5)
    a, b = (lathe.Model(adapter=tmp_path / name, **HARDWARE).score("The owl")[0] for name in "ab")
    assert a == pytest.approx(b, abs=1e-4)


def test_extensions_give_the_logits_of_transformers(model, reference):
    import torch

    ids = torch.randint(256, (2, 150), generator=torch.Generator().manual_seed(0))
    ids[1, :50] = ids[0, :50]
    expected = reference(ids).logits.detach()
    cache = lathe.Cache(model, length=150)
    a = cache.sequence()
    cache.extend([(a, ids[0, :100])])
    b = copy.copy(a)
    b.truncate(50)
    logits = cache.extend([(a, ids[0, 100:].tolist()), (b, ids[1, 50:].int())], logits="all")
    wanted = torch.cat([expected[0, 100:], expected[1, 50:]])
    torch.testing.assert_close(torch.from_dlpack(logits), wanted, atol=1e-4, rtol=0)
    assert [a.tokens, b.tokens] == ids.tolist()
    last = numpy.from_dlpack(cache.extend([(b, [])]))
    numpy.testing.assert_allclose(last, expected[1, -1:], atol=1e-4)


def test_a_weighted_step_is_that_of_torch(folder, reference):
    import torch

    examples = [lathe.Example([1, 2, 3], [101, 32], 0.7), lathe.Example([84], [104, 101, 32], -1.5)]
    losses = []
    for example in examples:
        logits = reference(torch.tensor([example.prompt + example.completion])).logits[0]
        predicting = logits[len(example.prompt) - 1 : -1]
        targets = torch.tensor(example.completion)
        losses.append(torch.nn.functional.cross_entropy(predicting, targets, reduction="sum") / 5)
    sum(example.weight * loss for example, loss in zip(examples, losses, strict=True)).backward()
    norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 1)

    step = lathe.Trainer(folder, method="full", **HARDWARE).step(examples)
    assert step.loss == pytest.approx(sum(losses).item(), rel=1e-4)
    assert step.grad_norm == pytest.approx(norm.item(), rel=1e-4)


@pytest.mark.parametrize(("method", "quantize"), [("lora", None), ("adapter", None), ("adapter-v2", "int8")])
def test_a_trainers_model_sees_each_step(folder, tmp_path, method, quantize):
    options = HARDWARE | {"quantize": quantize}
    model, trainer = lathe.Model(folder, **options), lathe.Trainer(folder, method=method, lr=0.01, **options)
    tuned = trainer.model
    trainer.step([lathe.Example(tuned.encode("The"), tuned.encode(" owl"))])
    trainer.save(tmp_path)
    [own] = tuned.score("The owl")
    assert own == pytest.approx(lathe.Model(adapter=tmp_path, **options).score("The owl")[0], abs=1e-4)
    assert sum(own[2:]) > sum(model.score("The owl")[0][2:])


def test_a_prompt_style_is_saved_with_the_result(folder, tmp_path):
    options = HARDWARE | {"prompt_style": "alpaca"}
    lathe.finetune(folder, QUESTIONS, tmp_path / "a", steps=1, **options)
    lathe.Trainer(folder, method="adapter", **options).save(tmp_path / "b")
    tuned = [lathe.Model(adapter=tmp_path / name, **HARDWARE) for name in "ab"]
    for model in (lathe.Model(folder, **options), *tuned):
        text = model.decode(model.encode_chat([{"role": "user", "content": "Hi"}]))
        assert text.endswith("### Instruction:\nHi\n\n### Response:")


def test_chats_take_the_models_template(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    (tmp_path / "chat_template.jinja").write_text(template + "{{ '<assistant>' if add_generation_prompt }}")
    chat = lathe.Model(tmp_path, **HARDWARE)
    ids = chat.encode_chat([{"role": "user", "content": "é?"}])
    assert chat.decode(ids) == "<user>é?<assistant>"
    assert chat.generate("é?", max_new_tokens=1)[0].prompt_ids == ids


def test_arrays_may_have_strides_and_outlive_their_model(folder):
    model = lathe.Model(folder, **HARDWARE)
    columns = numpy.arange(60, 72).reshape(4, 3).T
    assert model.score(columns) == model.score(columns.tolist())
    cache = lathe.Cache(model)
    logits = numpy.from_dlpack(cache.extend([(cache.sequence(), [1, 2])], logits="all"))
    kept = logits.copy()
    assert numpy.from_dlpack(cache.extend([])).shape == (0, model.vocabulary)
    del model, cache
    assert (logits == kept).all()


def test_threads_share_one_model(model):
    cache = lathe.Cache(model, sequences=2)

    def work(seed):
        [sample] = model.generate("The", max_new_tokens=70, temperature=1, seed=seed, ignore_eos=True)
        logits = cache.extend([(cache.sequence().fork(), sample.ids)])
        return sample.ids, numpy.from_dlpack(logits)[0]

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(work, range(24)))
    for seed, (ids, logits) in enumerate(together):
        ids_alone, logits_alone = work(seed)
        assert ids == ids_alone
        numpy.testing.assert_allclose(logits, logits_alone, atol=1e-4)


def test_ctrl_c_stops_work_and_leaves_the_model_usable(model):
    before = model.generate("The", max_new_tokens=5)[0].ids
    with stopped_by_ctrl_c():
        model.generate("The", **ENDLESS)
    with stopped_by_ctrl_c():
        model.score([numpy.ones(8000, numpy.int32)] * 1000)
    cache = lathe.Cache(model, sequences=1, length=1 << 18)
    sequence = cache.sequence()
    with stopped_by_ctrl_c():
        cache.extend([(sequence, [1] * (1 << 18))])
    assert len(sequence) == 0
    assert model.generate("The", max_new_tokens=5)[0].ids == before


def test_ctrl_c_stops_finetune_after_it_has_saved(folder, model, tmp_path):
    log = tmp_path / "metrics.jsonl"
    with stopped_by_ctrl_c(lambda: log.exists() and "loss" in log.read_text()):
        lathe.finetune(folder, QUESTIONS, tmp_path, steps=10**6, **HARDWARE)
    assert lathe.Model(adapter=tmp_path, **HARDWARE).score("The owl") != model.score("The owl")
    with pytest.raises(lathe.InputError, match="checkpoints"):
        lathe.Trainer(folder, **HARDWARE).save(tmp_path)


@pytest.mark.parametrize(
    "call, kind, words",
    [
        (lambda m: lathe.Model("/no/such/folder"), lathe.InputError, "/no/such/folder"),
        (lambda m: m.generate("a", top_p=2), ValueError, "top_p is 2"),
        (lambda m: m.generate("a", top_q=1), TypeError, "unexpected keyword argument 'top_q'"),
        (lambda m: m.generate("a", n=1.5), TypeError, "n cannot be 1.5"),
        (lambda m: m.generate([1, 2]), TypeError, "token ids are a list"),
        (lambda m: m.score([[1, 999]]), lathe.Error, "sequence 0 holds token 999"),
        (lambda m: m.score([numpy.ones(2)]), TypeError, "int32 or int64"),
        (lambda m: m.score([numpy.array([1, 1 << 32])]), lathe.InputError, "not a token id"),
        (lambda m: m.encode_chat([{"role": "user"}]), lathe.InputError, "message 0"),
        (lambda m: lathe.Cache(m).extend([([1], [2])]), TypeError, "lathe.Sequence"),
    ],
)
def test_faults_are_exceptions(model, call, kind, words):
    with pytest.raises(kind, match=words):
        call(model)


def test_python_exits_cleanly_while_daemon_threads_work(folder):
    script = f"""
import threading, time, lathe
def work(model, **options):
    while True:
        model.generate("The", **options)
for options in [{{"max_new_tokens": 1}}, {ENDLESS}]:
    threading.Thread(target=work, args=[lathe.Model({str(folder)!r})], kwargs=options, daemon=True).start()
time.sleep(0.1)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_package_needs_no_other(folder):
    script = f"""
import sys, lathe
cache = lathe.Cache(lathe.Model({str(folder)!r}))
logits = memoryview(cache.extend([(cache.sequence(), [1, 2])]))
print(lathe.__version__, logits.shape, {{"numpy", "torch"}} & sys.modules.keys())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    version = rows_of(command("info", json=True).stdout)[0]["version"]
    assert (done.stdout, done.stderr) == (f"{version} (1, 257) set()\n", "")
