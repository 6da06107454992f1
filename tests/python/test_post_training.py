"""lathe.dpo, lathe.kto, lathe.distill and lathe.grpo, and reward functions with TRL's signature."""

import asyncio
import functools
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import lathe
import program
import pytest
from program import DEVICE, metrics_of, write_rows
from rewards import DENSE, samples_of

HARDWARE = {"device": DEVICE, "dtype": "f32"}
ADAPTER = "adapter_model.safetensors"


def dense(completion_ids, **_):
    return [sum(ids) % 17 / 17 for ids in completion_ids]


@pytest.mark.parametrize("name", ["dpo", "kto"])
def test_preference_tuning_gives_the_weights_of_the_command(small_grpo, tmp_path, name):
    rows = [{"prompt": f"Turn {i}", "chosen": " of the handle", "rejected": " it"} for i in range(6)]
    options = {"model": small_grpo["model"], "data": write_rows(tmp_path / "rows.jsonl", rows)}
    options |= {"steps": 3, "batch": 4, "beta": 0.3, "lr": 0.01, "threads": 1}
    program.lathe(name, out=tmp_path / "command", **options)
    done = getattr(lathe, name)(out=tmp_path / "python", **options, **HARDWARE)
    assert (done.steps, done.loss) == (3, metrics_of(tmp_path / "command")[-1]["loss"])
    assert (tmp_path / "python" / ADAPTER).read_bytes() == (tmp_path / "command" / ADAPTER).read_bytes()


def test_distillation_gives_the_weights_of_the_command(small_grpo, tmp_path):
    tuning = {name: small_grpo[name] for name in ("model", "data", "steps", "lr", "threads")}
    program.lathe("finetune", out=tmp_path / "teacher", method="full", **tuning)
    options = small_grpo | {"teacher": tmp_path / "teacher"}
    program.lathe("distill", out=tmp_path / "command", **options)
    assert lathe.distill(out=tmp_path / "python", **options, **HARDWARE).loss > 0
    assert (tmp_path / "python" / ADAPTER).read_bytes() == (tmp_path / "command" / ADAPTER).read_bytes()
    with pytest.raises(lathe.InputError, match="teacher"):
        lathe.distill(out=tmp_path / "none", **small_grpo, **HARDWARE)


def test_a_function_trains_as_a_command_does(small_grpo, tmp_path):
    options = small_grpo | {"beta": 0.1, "val_split": 0.2}
    program.lathe("grpo", out=tmp_path / "command", reward_command=DENSE, **options)
    done = lathe.grpo(out=tmp_path / "python", reward_funcs=dense, **options, **HARDWARE)
    assert done.val_metric == metrics_of(tmp_path / "command", "val_reward")[-1]["val_reward"]
    assert (tmp_path / "python" / ADAPTER).read_bytes() == (tmp_path / "command" / ADAPTER).read_bytes()


def test_functions_get_trls_keywords(small_grpo, tmp_path):
    chat = [{"role": "user", "content": "Two?"}]
    data = write_rows(
        tmp_path / "rows.jsonl", [{"prompt": "One?", "gold": [1]}, {"prompt": chat, "level": 2}]
    )
    seen = []

    def spy(prompts, completions, completion_ids, gold, level, trainer_state, log_metric, log_extra):
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))  # only the main thread may
        seen.append((prompts, completions, completion_ids, gold, level, trainer_state))
        log_metric("parsed", 0.25)
        log_extra("verdict", range(4))
        return [True, None, 2, None]

    options = small_grpo | {"data": data, "batch": 2, "n": 2, "steps": 2, "no_shuffle": True}
    functions = [spy, functools.partial(dense)]
    lathe.grpo(
        out=tmp_path, reward_funcs=functions, reward="length", reward_weights=[3, 0, 0], **options, **HARDWARE
    )
    prompts, completions, ids, gold, level, state = seen[1]
    samples = samples_of(tmp_path)[4:]
    texts = [sample["completion"] for sample in samples]
    assert prompts == ["One?", "One?", chat, chat] and ids == [sample["ids"] for sample in samples]
    assert completions == texts[:2] + [[{"role": "assistant", "content": text}] for text in texts[2:]]
    assert (gold, level) == ([[1], [1], None, None], [None, None, 2, 2])
    assert (state.global_step, state.max_steps) == (1, 2)
    assert [sample["reward"] for sample in samples] == [3, 0, 6, 0]
    assert list(samples[1]["rewards"]) == ["spy", "dense", "length"] and samples[1]["notes"] == {
        "verdict": "1"
    }
    assert metrics_of(tmp_path)[1]["logged/parsed"] == 0.25


def test_async_functions_run_together_on_one_loop_even_inside_another(small_grpo, tmp_path):
    meeting, loops = asyncio.Barrier(2), set()

    async def judge(**keywords):
        loops.add(asyncio.get_running_loop())
        await meeting.wait()
        return dense(**keywords)

    async def notebook():
        return lathe.grpo(
            out=tmp_path, reward_funcs=[judge, judge], reward_timeout=20, **small_grpo, **HARDWARE
        )

    assert asyncio.run(notebook()).steps == 4 and len(loops) == 1
    assert all(s["reward"] == 2 * dense([s["ids"]])[0] for s in samples_of(tmp_path))


def swallow_errors_and_hang(_):
    for _ in range(30):
        try:  # noqa: SIM105
            time.sleep(0.1)
        except Exception:
            pass


FAULTS = {
    "raises": (lambda count: 1 / 0, "ZeroDivisionError: division by zero", ZeroDivisionError),
    "nan": (lambda count: [float("nan")] * count, "it gave NaN", type(None)),
    "short": (lambda count: [1], "it gave 1 rewards for 12 samples", type(None)),
    "single": (lambda count: 1.0, "it returned 1.0, and not a list", type(None)),
    "hangs": (swallow_errors_and_hang, "it gave no answer within 0.3 s", TimeoutError),
    "awaits": (lambda count: asyncio.sleep(100), "it gave no answer within 0.3 s", TimeoutError),
}


@pytest.mark.parametrize(
    ("fault", "on_main_thread"), [*((fault, True) for fault in FAULTS), ("hangs", False), ("raises", False)]
)
def test_a_failed_function_stops_the_run_with_a_checkpoint(small_grpo, tmp_path, fault, on_main_thread):
    misbehave, words, cause = FAULTS[fault]

    def judge(completion_ids, trainer_state, **_):
        return misbehave(len(completion_ids)) if trainer_state.global_step == 2 else dense(completion_ids)

    train = functools.partial(
        lathe.grpo, out=tmp_path, reward_funcs=judge, reward_timeout=0.3, **small_grpo, **HARDWARE
    )
    with (
        pytest.raises(lathe.Error, match=f'"judge" failed in step 3: {words}') as raised,
        ThreadPoolExecutor() as pool,
    ):
        train() if on_main_thread else pool.submit(train).result()
    assert isinstance(raised.value.__cause__, cause)
    assert (tmp_path / "checkpoints/step-00000002/checkpoint.json").exists()


def test_ctrl_c_inside_a_function_saves_and_raises(small_grpo, tmp_path):
    def judge(completion_ids, trainer_state, **_):
        if trainer_state.global_step == 1:
            signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        return dense(completion_ids)

    with pytest.raises(KeyboardInterrupt):
        lathe.grpo(out=tmp_path, reward_funcs=judge, **small_grpo, **HARDWARE)
    assert (tmp_path / "checkpoints/step-00000001/checkpoint.json").exists()
