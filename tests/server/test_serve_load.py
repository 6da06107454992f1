"""lathe serve with many clients, with clients that leave, and while it stops."""

import contextlib
import json
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from bad_requests import BAD_REQUESTS
from serving import AS_GENERATE, CHAT, TEXT, Server, adapter_flags, check_refusal, run_on

# The client marks /v1/completions as such.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_frees_its_pages(server, stream):
    cancelled = server.metrics()["requests_cancelled_total"]
    with server.endless():
        server.wait_for(samples_running=64)
        with server.endless(stream=stream):
            server.wait_for(requests_held=2)
        server.wait_for(requests_held=1, requests_cancelled_total=cancelled + 1)
    with server.endless(stream=stream):
        server.wait_for(requests_held=1, requests_cancelled_total=cancelled + 2, samples_running=64)
        assert server.metrics()["kv_pages_used"] > 0
    server.wait_for(
        requests_held=0, requests_cancelled_total=cancelled + 3, kv_pages_used=0, samples_waiting=0
    )


def test_a_full_queue_refuses_until_there_is_room(model):
    with Server(model=model, queue=2) as small:
        with small.endless(), small.endless():
            small.wait_for(requests_held=2)
            with pytest.raises(openai.RateLimitError, match="queue is full"):
                small.complete("a")
            assert small.call("/health")[0] == 200
        small.wait_for(requests_held=0)
        assert small.complete("a").usage.prompt_tokens == 2


def test_sigterm_lets_an_accepted_request_finish(model):
    with Server(model=model, batch=1) as ending, ending.endless() as ahead:
        ending.wait_for(requests_held=1)
        with ending.endless(n=1, max_tokens=300) as behind:
            ending.wait_for(prompt_tokens_total=6)
            ending.process.terminate()
            while ending.call("/health")[0] != 503:
                time.sleep(0.01)
            check_refusal(ending.call(TEXT, {"prompt": "a"}), 503, "shutting down")
            ahead.close()
            assert json.load(behind.getresponse())["usage"]["completion_tokens"] == 300


def test_sigterm_does_not_wait_for_a_request_that_never_arrives(model):
    with Server(model=model) as ending, ending.send(TEXT, b"{", headers={"Content-Length": "99"}):
        assert ending.call("/health")[0] == 200
        ending.process.terminate()
        assert ending.process.wait(20) == 0


@pytest.mark.long
def test_sigterm_ends_what_outlasts_the_grace_with_an_error(model):
    with Server(model=model) as ending:
        stream = ending.complete("a", {"ignore_eos": True}, n=128, max_tokens=8000, stream=True)
        with ending.endless() as waiting:
            ending.wait_for(requests_held=2)
            ending.process.terminate()
            with pytest.raises(openai.APIError, match="shutting down"):
                for _ in stream:
                    pass
            assert waiting.getresponse().status == 503


def test_a_short_request_overtakes_long_prompts_and_a_large_n(model):
    """tests/generate counts the steps that it takes."""
    with Server(model=model, cache_tokens=1 << 17) as busy, contextlib.ExitStack() as ahead:
        ahead.enter_context(busy.endless())
        for call in range(4):
            prompts = [[8 * call + i] * 8000 for i in range(8)]
            ahead.enter_context(busy.endless(prompt=prompts, n=1, max_tokens=1))
        busy.wait_for(prompt_tokens_total=3 + 32 * 8000)
        assert busy.complete("a", max_tokens=1).usage.completion_tokens == 1
        busy.wait_for(requests_held=5)


def test_huge_prompts_are_refused_in_little_memory(model):
    text = "many words " * 360_000
    calls = [(TEXT, {"prompt": text}), (CHAT, {"messages": [{"role": "user", "content": text}]})]
    calls *= 1 if "TSAN_OPTIONS" in os.environ else 8  # under which each takes seconds
    with Server(model=model) as small, ThreadPoolExecutor(16) as pool:
        before = small.resident_bytes("VmHWM")
        for answer in pool.map(lambda call: small.call(*call), calls):
            check_refusal(answer, 400, "more than 8192 tokens")
        check_refusal(small.call("/tokenize", {"prompt": text}), 400, "in parts")
        if "TSAN_OPTIONS" not in os.environ:  # which multiplies memory
            assert small.resident_bytes("VmHWM") - before < 4 * len(calls) * len(text)


def test_many_adapters_take_little_more_memory_than_one(model, adapters):
    def resident(count):
        with Server(*(f"--adapter=a{i}={adapters['narrow']}" for i in range(count)), model=model) as many:
            for i in range(count):
                many.complete("c" * 500, model=f"a{i}", max_tokens=2)
            return many.resident_bytes()

    assert resident(50) < 2 * resident(1)


@pytest.mark.parametrize("seconds", [3, pytest.param(60, marks=pytest.mark.long)])
def test_64_clients_get_correct_answers_in_flat_memory(model, adapters, seconds):
    prompts = [f"{'a common start ' * (i % 3 * 5)}{'question ' * i}" for i in range(8)]
    settings = {"temperature": 1, "seed": 9, "n": 2}
    cases = []
    for name in [str(model), *adapters]:
        for prompt in prompts:
            rows = run_on(
                "generate",
                [{"prompt": prompt}],
                model=model,
                adapter=adapters.get(name),
                max_new_tokens=24,
                **settings,
            )
            cases.append((name, prompt, [row["text"] for row in rows]))

    def client(number, until):
        choose = random.Random(number)
        answered = 0
        while time.monotonic() < until or not answered:  # a loaded machine takes longer
            name, prompt, expected = choose.choice(cases)
            action = choose.choices(["whole", "stream", "hang up", "bad"], [3, 3, 2, 2])[0]
            if action == "bad":
                path, body, status, named = choose.choice(BAD_REQUESTS)
                check_refusal(busy.call(path, body), status, named)
            elif action == "hang up":  # a new prompt each time, so that the cache keeps turning over
                with busy.endless(
                    model=name, prompt=f"{choose.random()} " * 8, n=2, stream=choose.random() < 0.5
                ):
                    time.sleep(choose.random() / 10)
            elif action == "whole":
                answer = busy.chat(prompt, AS_GENERATE, model=name, max_tokens=24, **settings)
                assert [choice.message.content for choice in answer.choices] == expected
            else:
                texts = ["", ""]
                for chunk in busy.chat(
                    prompt, AS_GENERATE, model=name, max_tokens=24, stream=True, **settings
                ):
                    texts[chunk.choices[0].index] += chunk.choices[0].delta.content
                assert texts == expected
            answered += action in ["whole", "stream"]
        return answered

    # Too few pages for all, so that samples wait and are computed again.
    with (
        Server(*adapter_flags(adapters), model=model, context=1024, cache_tokens=2048) as busy,
        ThreadPoolExecutor(64) as pool,
    ):
        memory, answered = [], 0
        for part in range(3):
            until = time.monotonic() + seconds / 3
            answered += sum(pool.map(client, range(64 * part, 64 * part + 64), [until] * 64))
            busy.wait_for(requests_held=0, kv_pages_used=0)
            memory.append(busy.resident_bytes())
        metrics = busy.metrics()
    print(f"{answered} answers; resident bytes {memory}; {metrics}")
    assert answered >= 64
    assert metrics["requests_cancelled_total"] > 0
    if "TSAN_OPTIONS" not in os.environ:  # which keeps a record of every thread
        assert memory[-1] - memory[0] < 8 << 20
