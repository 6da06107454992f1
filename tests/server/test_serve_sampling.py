"""lathe serve under the official client. Nothing here needs PyTorch.

Expected samples come from lathe generate, which tests/models compares with transformers.
"""

import math

import pytest
from sampling_models import (
    BOS,
    PIECES,
    VOCABULARY,
)
from serving import AS_GENERATE, HELLO, TEXT, Server, adapter_flags, near, run_on

# The client marks /v1/completions as such.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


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
    answer = server.chat("Hello", extra | AS_GENERATE, max_completion_tokens=40, logprobs=True, **settings)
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


def test_drafts_change_no_token(server, model):
    mostly_one_letter = {ord("z"): 8}
    settings = {"prompt": "z" * 40, "seed": 1, "max_tokens": 200, "logit_bias": mostly_one_letter}
    expected = server.complete(**settings).choices[0].token_ids
    assert len(set(expected)) > 1
    for draft in [model, "ngram"]:
        with Server(model=model, draft=draft) as drafting:
            assert drafting.complete(**settings).choices[0].token_ids == expected
            metrics = drafting.metrics()
    assert metrics["drafted_tokens_total"] >= metrics["accepted_tokens_total"] > 0
