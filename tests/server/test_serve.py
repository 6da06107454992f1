"""lathe serve under the official client. Nothing here needs PyTorch.

Expected samples come from lathe generate, which tests/models compares with transformers.
"""

import gzip
import json
import math
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from program import lathe, refusal, rows_of, write_rows
from sampling_models import (
    BOS,
    CONFIG_END,
    END,
    FIRST_END,
    PIECES,
    SECOND_END,
    VOCABULARY,
    save_random,
    save_scripted,
)
from serving import Server

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
# Logits of different batchings differ by the order of f32 sums only.
ACROSS_BATCHINGS = 1e-4
# The client marks /v1/completions as such.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module", autouse=True)
def own_matmuls():
    """Lathe's own matmuls, unlike oneDNN's, give the same result in any batch."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LATHE_PRODUCTS", "own")
        yield


def near(values):
    return pytest.approx(values, abs=ACROSS_BATCHINGS)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_random(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def adapters(model, tmp_path_factory):
    """Folders by name. They differ in rank and in the layers they adapt."""
    folder = tmp_path_factory.mktemp("adapters")
    data = write_rows(folder / "rows.jsonl", [{"prompt": "Left?", "completion": "Right."}])
    for name, rank, targets in [("wide", 8, None), ("narrow", 2, "k_proj,v_proj")]:
        lathe(
            "finetune",
            model=model,
            data=data,
            out=folder / name,
            steps=5,
            lr=0.02,
            lora_rank=rank,
            lora_targets=targets,
        )
    return {name: folder / name for name in ["wide", "narrow"]}


def adapter_flags(adapters):
    return ["--adapter", adapters["wide"], "--adapter", f"narrow={adapters['narrow']}"]


@pytest.fixture(scope="module")
def server(model, adapters):
    with Server(*adapter_flags(adapters), model=model, api_key="secret") as running:
        yield running


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    with Server(model=save_scripted(tmp_path_factory.mktemp("scripted"))) as running:
        yield running


def run_on(command, rows, **flags):
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    return rows_of(
        lathe(command, input="/dev/stdin", stdin=lines, json=command == "generate" or None, **flags).stdout
    )


def test_models_and_health(server):
    assert [model.id for model in server.client.models.list()] == [server.model, "wide", "narrow"]
    assert server.client.models.retrieve("wide").parent == server.model
    assert server.call("/health", headers={"Authorization": ""}) == (200, '{"status":"ok"}')


def test_chat_gives_what_generate_gives(server, model):
    settings = {
        "temperature": 0.8,
        "top_p": 0.9,
        "presence_penalty": 0.5,
        "frequency_penalty": 0.3,
        "seed": 7,
        "n": 3,
    }
    extra = {"top_k": 40, "min_p": 0.02, "repetition_penalty": 1.2}
    rows = run_on("generate", [{"messages": HELLO}], model=model, max_new_tokens=40, **settings, **extra)
    answer = server.chat("Hello", extra, max_completion_tokens=40, logprobs=True, **settings)
    type(answer).model_validate(answer.model_dump())
    for choice, row in zip(answer.choices, rows, strict=True):
        assert (choice.index, choice.message.content, choice.finish_reason) == (
            row["sample"],
            row["text"],
            row["finish_reason"],
        )
        assert [entry.logprob for entry in choice.logprobs.content] == near(row["logprobs"])
    used = len(rows[0]["prompt_ids"]), sum(len(row["ids"]) for row in rows)
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens, answer.usage.total_tokens) == (
        *used,
        sum(used),
    )


def test_only_a_seed_repeats_a_sample(server):
    assert len({server.complete("a", seed=-5).choices[0].text for _ in range(3)}) == 1
    assert len({server.complete("a", {"ignore_eos": True}).choices[0].text for _ in range(3)}) == 3


def test_a_stream_adds_up_to_the_whole_answer(server):
    settings = {"n": 2, "seed": 1, "max_tokens": 30, "logprobs": True, "top_logprobs": 2}
    whole = server.chat("Hello", **settings)
    with server.client.chat.completions.stream(
        model=server.model, messages=HELLO, stream_options={"include_usage": True}, **settings
    ) as stream:
        joined = stream.until_done().current_completion_snapshot
    assert joined.usage == whole.usage
    for mine, theirs in zip(joined.choices, whole.choices, strict=True):
        assert (mine.message.role, mine.message.content) == ("assistant", theirs.message.content)
        assert mine.finish_reason == theirs.finish_reason
        assert [entry.bytes for entry in mine.logprobs.content] == [
            entry.bytes for entry in theirs.logprobs.content
        ]
    assert server.call(TEXT, {"prompt": "a", "stream": True})[1].endswith("}\n\ndata: [DONE]\n\n")


def test_prompts_of_unequal_length_give_what_they_give_alone(server):
    prompts = ["a", "long " * 8]
    settings = {"temperature": 0, "logprobs": 0}
    alone = {prompt: server.complete(prompt, **settings).choices[0] for prompt in prompts}
    for order in [prompts, prompts[::-1]]:
        for given in [order, [alone[prompt].prompt_token_ids for prompt in order]]:
            choices = server.complete(given, n=2, **settings).choices
            assert [choice.index for choice in choices] == [0, 1, 2, 3]
            for choice in choices:
                expected = alone[order[choice.index // 2]]
                assert choice.token_ids == expected.token_ids
                assert choice.logprobs.token_logprobs == near(expected.logprobs.token_logprobs)


def test_top_logprobs_are_the_likeliest_tokens_as_score_rates_them(server, model):
    [choice] = server.chat(
        "Hello", {"return_token_ids": True}, max_tokens=1, logprobs=True, top_logprobs=20
    ).choices
    rows = run_on(
        "score", [{"ids": [*choice.prompt_token_ids, token]} for token in range(VOCABULARY)], model=model
    )
    best = sorted(((row["logprobs"][-1], row["ids"][-1]) for row in rows), reverse=True)[:20]
    top = choice.logprobs.content[0].top_logprobs
    assert [entry.logprob for entry in top] == near([log_prob for log_prob, _ in best])
    assert all(
        bytes(entry.bytes) == PIECES[token]
        for entry, (_, token) in zip(top, best, strict=True)
        if token < BOS
    )


def test_log_probabilities_are_labelled_and_match_like_for_like(server, model):
    def first_token(kind, **settings):
        answer = server.complete(
            [5, 6],
            {"logprobs_kind": kind},
            temperature=0.6,
            seed=3,
            max_tokens=1,
            n=8,
            logprobs=0,
            **settings,
        )
        assert answer.logprobs_kind == kind
        return [(choice.token_ids[0], choice.logprobs.token_logprobs[0]) for choice in answer.choices]

    raw = [
        row["logprobs"][-1]
        for row in run_on("score", [{"ids": [5, 6, token]} for token in range(VOCABULARY)], model=model)
    ]
    weights = [math.exp(log_prob / 0.6) for log_prob in raw]
    kept = 0
    for weight in sorted(weights, reverse=True):
        kept += weight * (kept < 0.9 * sum(weights))
    for top_p, mass in [(1, sum(weights)), (0.9, kept)]:
        assert all(value == near(raw[token]) for token, value in first_token("raw", top_p=top_p))
        for kind, total in [("tempered", sum(weights)), ("filtered", mass)]:
            assert all(
                value == near(math.log(weights[token] / total))
                for token, value in first_token(kind, top_p=top_p)
            )


def test_serving_generation_and_training_lay_out_a_prompt_alike(server, model):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": {}}}]
    [served] = server.chat("Hello", {"return_token_ids": True}, tools=tools, max_tokens=1).choices
    [generated] = run_on("generate", [{"messages": HELLO, "tools": tools}], model=model, max_new_tokens=1)
    ids = served.prompt_token_ids
    assert ids == generated["prompt_ids"]
    assert b"weather" in b"".join(PIECES[token] for token in ids if token < BOS)

    [served] = server.chat("Hello", {"return_token_ids": True}, max_tokens=1).choices
    [trained] = run_on("score", [{"prompt": "Hello", "completion": "!"}], model=model)  # in training's layout
    assert trained["ids"] == [*served.prompt_token_ids, ord("!"), END]
    assert ids.count(BOS) == trained["ids"].count(BOS) == 1
    assert server.complete("c").choices[0].prompt_token_ids == [BOS, ord("c")]


def test_adapters_are_chosen_by_model_and_share_no_prefix(server, model, adapters):
    prompt = "the same start " * 10
    samples = []
    for name in [server.model, *adapters]:
        [row] = run_on(
            "generate",
            [{"prompt": prompt}],
            model=model,
            adapter=adapters.get(name),
            raw=True,
            max_new_tokens=16,
        )
        before = server.metrics()["reused_tokens_total"]
        for reused in [0, 128]:
            [choice] = server.complete(prompt, model=name, temperature=0, logprobs=0).choices
            assert choice.logprobs.token_logprobs == near(row["logprobs"])
            assert server.metrics()["reused_tokens_total"] == before + reused
        samples.append(tuple(row["ids"]))
    assert len(set(samples)) == 3


def test_adapters_run_over_quantized_weights(model, adapters):
    flags = {"model": model, "adapter": adapters["narrow"], "max_new_tokens": 16}
    [plain], [quantized] = (
        run_on("generate", [{"ids": [5, 6]}], quantize=kind, **flags) for kind in [None, "int4"]
    )
    with Server(*adapter_flags(adapters), model=model, quantize="int4") as small:
        [choice] = small.complete([5, 6], model="narrow", temperature=0, logprobs=0).choices
    assert choice.logprobs.token_logprobs == near(quantized["logprobs"])
    assert quantized["logprobs"] != near(plain["logprobs"])


@pytest.mark.parametrize(
    ("prompt", "settings", "pieces", "finish", "fired"),
    [
        ("E", {}, ["😀", "!"], "stop", END),
        ("E", {"max_tokens": 1}, ["\ufffd"], "length", None),
        ("Q", {"stop": "\n"}, ["w", "?"], "stop", "\n"),
        ("S", {"stop": ["zz", "END"]}, ["o"], "stop", "END"),
        ("H", {"stop": "<<"}, ["<"], "stop", END),
        ("1", {}, [], "stop", CONFIG_END),
        ("2", {}, [], "stop", FIRST_END),
        ("3", {}, [], "stop", SECOND_END),
        ("4", {}, [], "stop", END),
    ],
)
def test_split_characters_stop_strings_and_end_tokens(scripted, prompt, settings, pieces, finish, fired):
    for ask, whole_text, piece_text in [
        (scripted.chat, lambda choice: choice.message.content, lambda choice: choice.delta.content),
        (scripted.complete, lambda choice: choice.text, lambda choice: choice.text),
    ]:
        [whole] = ask(prompt, **settings).choices
        chunks = [chunk.choices[0] for chunk in ask(prompt, stream=True, **settings)]
        assert whole_text(whole) == "".join(pieces)
        assert [piece_text(chunk) for chunk in chunks if piece_text(chunk)] == pieces
        assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [finish]
        assert (whole.finish_reason, getattr(whole, "stop_reason", None)) == (finish, fired)


def test_log_probabilities_hold_each_tokens_raw_bytes(scripted):
    entries = scripted.chat("E", logprobs=True).choices[0].logprobs.content
    assert [bytes(entry.bytes) for entry in entries] == [b"\xf0\x9f", b"\x98\x80", b"!", b"<end>"]
    listed = scripted.complete("E", logprobs=1).choices[0].logprobs
    assert listed.tokens == [r"bytes:\xf0\x9f", r"bytes:\x98\x80", "!", "<end>"]
    assert listed.text_offset == [0, 1, 1, 2]


def test_ids_are_those_sampled_and_not_those_of_their_text(scripted):
    [choice] = scripted.complete("M", logprobs=0).choices
    assert (choice.text, choice.token_ids) == ("ab", [ord("a"), ord("b"), END])
    assert len(choice.logprobs.token_logprobs) == 3
    assert scripted.complete("ab").choices[0].prompt_token_ids == [BOS, PIECES.index(b"ab")]
    assert scripted.complete([ord("a"), ord("b")]).choices[0].prompt_token_ids == [ord("a"), ord("b")]
    assert scripted.complete("M", echo=True).choices[0].text == "Mab"


# Path, body, status, and what the message must name.
BAD_REQUESTS = [
    (CHAT, b'{"messages": [', 400, "not valid JSON"),
    (CHAT, b'{"messages": "\xff"}', 400, "not valid JSON"),
    (CHAT, b"", 400, "not valid JSON"),
    (CHAT, b"[]", 400, "JSON object"),
    (CHAT, b"[" * 5000, 400, "nested"),
    (CHAT, {"metadata": dict.fromkeys(range(20001))}, 400, "keys"),
    (CHAT, {}, 400, "messages"),
    (CHAT, {"messages": [{"role": "ghost", "content": "a"}]}, 400, "ghost"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "Only text"),
    (CHAT, {"messages": HELLO, "model": "missing"}, 404, "missing"),
    (CHAT, {"messages": HELLO, "model": None}, 400, "model"),
    (CHAT, {"messages": HELLO, "top_logprobs": 2}, 400, "logprobs"),
    (CHAT, {"messages": HELLO, "response_format": {"type": "json_object"}}, 400, "response_format"),
    (CHAT, {"messages": HELLO, "tool_choice": "required"}, 400, "tool_choice"),
    (TEXT, {"prompt": []}, 400, "empty"),
    (TEXT, {"prompt": [VOCABULARY]}, 400, "ids"),
    (TEXT, {"prompt": [1, -1]}, 400, "ids"),
    (TEXT, {"prompt": "c" * 8192, "stream": True}, 400, "context"),
    (TEXT, {"prompt": "a", "n": 128, "max_tokens": 500, "logprobs": 20}, 400, "or stream"),
    (CHAT, {"messages": HELLO, "tools": json.dumps(dict.fromkeys(range(20001)))}, 400, "20000 keys"),
    (TEXT, {"prompt": ["a"] * 9, "n": 128}, 400, "1024"),
    (TEXT, {"prompt": "a", "echo": True, "logprobs": 0}, 400, "echo"),
    *[
        (TEXT, {"prompt": "a", name: value}, 400, name)
        for name, value in [
            ("n", 129),
            ("n", 1.5),
            ("max_tokens", 0),
            ("temperature", "hot"),
            ("top_p", -1),
            ("seed", "a"),
            ("stream", 1),
            ("stop", [1]),
            ("logit_bias", {"1": 5}),
            ("best_of", 3),
            ("mirostat", 2),
        ]
    ],
    (TEXT, None, 405, "POST"),
    ("/v1/embeddings", {}, 404, "/v1/embeddings"),
]


def check_refusal(answer, status, named):
    error = json.loads(answer[1])["error"]
    assert (answer[0], set(error)) == (status, {"message", "type", "param", "code"})
    assert named in error["message"]


@pytest.mark.parametrize(
    ("path", "body", "status", "named"), BAD_REQUESTS, ids=[row[3] for row in BAD_REQUESTS]
)
def test_a_bad_request_gets_an_error_that_names_the_fault(server, path, body, status, named):
    check_refusal(server.call(path, body), status, named)


def test_the_server_outlives_a_failed_step(scripted):
    for stream in [False, True]:
        check_refusal(scripted.call(TEXT, {"prompt": "N", "n": 2, "stream": stream}), 500, "not numbers")
        assert scripted.complete("M").choices[0].text == "ab"
    scripted.wait_for(kv_pages_used=0)


def test_settings_that_change_nothing_pass(server):
    neutral = {
        "logit_bias": {},
        "response_format": {"type": "text"},
        "user": "me",
        "stop": None,
        "audio": None,
    }
    assert server.call(CHAT, {"messages": HELLO, "max_tokens": 1, "top_k": -1} | neutral)[0] == 200


def test_the_body_is_limited_however_it_is_sent(server):
    request = json.dumps({"model": server.model, "prompt": "a"}).encode()
    as_curl_sends = {"Content-Type": "application/x-www-form-urlencoded"}
    assert server.call(TEXT, request.ljust(4 << 20), headers=as_curl_sends)[0] == 200
    large = request.ljust((4 << 20) + 1)
    check_refusal(server.call(TEXT, large), 413, "4.0 MiB")
    check_refusal(server.call(TEXT, iter([large])), 413, "4.0 MiB")
    check_refusal(
        server.call(TEXT, gzip.compress(large), headers={"Content-Encoding": "gzip"}), 413, "4.0 MiB"
    )


def test_the_key_is_needed(server):
    for key in ["secre", "secretsecret"]:
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key=key).completions.create(model=server.model, prompt="a")
    check_refusal(server.call("/metrics", headers={"Authorization": ""}), 401, "key")


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_frees_its_pages(server, stream):
    cancelled = server.metrics()["requests_cancelled_total"]
    with server.endless():
        server.wait_for(samples_running=64)
        with server.endless(stream=stream):  # it never gets to run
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
        with ending.endless(n=1, max_tokens=5) as behind:
            ending.wait_for(requests_held=2)
            ending.process.terminate()
            while ending.call("/health")[0] != 503:
                time.sleep(0.01)
            check_refusal(ending.call(TEXT, {"prompt": "a"}), 503, "shutting down")
            ahead.close()
            assert json.load(behind.getresponse())["usage"]["completion_tokens"] == 5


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


def test_bad_flags_are_refused_before_serving(server, model, adapters):
    assert "--port" in refusal("serve", model=model, port=server.port)
    assert "taken" in refusal("serve", "--adapter", adapters["wide"], adapter=adapters["wide"], port=0)
    assert "--context" in refusal("serve", model=model, port=0, cache_tokens=64)
    assert "empty" in refusal("serve", model=model, port=0, api_key="")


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
                answer = busy.chat(prompt, model=name, max_tokens=24, **settings)
                assert [choice.message.content for choice in answer.choices] == expected
            else:
                texts = ["", ""]
                for chunk in busy.chat(prompt, model=name, max_tokens=24, stream=True, **settings):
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
