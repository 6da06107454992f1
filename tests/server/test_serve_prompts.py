"""How lathe serve lays out, scores and counts a prompt."""

import json
import re

import pytest
from sampling_models import (
    BOS,
    END,
    PIECES,
    TEMPLATE,
)
from serving import HELLO, TEXT, Server, check_refusal, near, run_on
from tool_models import TOOLS

# The client marks /v1/completions as such.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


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


@pytest.fixture(scope="module")
def with_template(model, tmp_path_factory):
    def start(template):
        style = tmp_path_factory.mktemp("style") / "style.jinja"
        style.write_text(template)
        return Server(model=model, prompt_style=style), style

    return start


def test_tools_that_the_template_ignores_are_laid_out_as_in_training(with_template, model):
    server, style = with_template(TEMPLATE.replace("{% if tools %}{{ tools | tojson }}{% endif %}", ""))
    row = {"messages": [*HELLO, {"role": "assistant", "content": "!"}], "tools": TOOLS}
    [trained] = run_on("score", [row], model=model, prompt_style=style)
    with server:
        [served] = server.chat("Hello", {"return_token_ids": True}, tools=TOOLS, max_tokens=1).choices
        assert trained["ids"] == [*served.prompt_token_ids, ord("!"), END]
        shown = re.fullmatch(
            r"<s>\[user]Tools:\n(.*)\n\nHello<end>\[assistant]", server.prompt_text(tools=TOOLS)
        )
        assert json.loads(shown[1]) == TOOLS
        assert server.prompt_text(tools=TOOLS, tool_choice="none") == server.prompt_text()


@pytest.mark.parametrize("content", ["message.content", "message.content | trim"])
def test_a_final_message_is_continued_as_transformers_does_it(with_template, content):
    from transformers.utils.chat_template_utils import render_jinja_template  # late, as it is slow

    template = TEMPLATE.replace("message.content", content)
    with with_template(template)[0] as server:
        for start in ["Well", "Well, ", "Hello"]:
            messages = [*HELLO, {"role": "assistant", "content": start}]
            [theirs], _ = render_jinja_template(
                [messages], chat_template=template, continue_final_message=True, bos_token="<s>"
            )
            assert server.prompt_text(messages=messages, extra={"continue_final_message": True}) == theirs
        assert server.prompt_text(messages=messages).endswith("Hello<end>[assistant]")
        assert server.prompt_text(extra={"add_generation_prompt": False}) == "<s>[user]Hello<end>"


def test_reasoning_effort_reaches_a_template_that_reads_it(with_template):
    with with_template("{{ reasoning_effort }},{{ enable_thinking }}" + TEMPLATE)[0] as server:
        assert server.prompt_text().startswith(",<s>")
        assert server.prompt_text(reasoning_effort="high").startswith("high,True<s>")
        assert server.prompt_text(reasoning_effort="none").startswith("none,False<s>")
        own = {"chat_template_kwargs": {"enable_thinking": False}}
        assert server.prompt_text(reasoning_effort="low", extra=own).startswith("low,False<s>")


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_gives_the_log_probabilities_that_score_gives(server, model, max_tokens):
    prompts = ["é? " * 50, "c", "é? " * 50]  # the last could be found in the prefix cache
    settings = {"echo": True, "logprobs": 2, "max_tokens": max_tokens, "n": 2, "seed": 1}
    answer = server.complete(prompts, {"ignore_eos": True}, **settings)
    rows = run_on("score", [{"ids": c.prompt_token_ids + c.token_ids} for c in answer.choices], model=model)
    for choice, row in zip(answer.choices, rows, strict=True):
        listed, prompt = choice.logprobs, prompts[choice.index // 2]
        assert choice.text.startswith(prompt) and choice.finish_reason == "length"
        assert (listed.tokens[0], listed.token_logprobs[0], listed.top_logprobs[0]) == ("<s>", None, None)
        assert listed.token_logprobs[1:] == near(row["logprobs"])
        for token, value, top in list(
            zip(listed.tokens, listed.token_logprobs, listed.top_logprobs, strict=True)
        )[1:]:
            assert top[token] == value and len(top) <= 3
    assert answer.choices[0].logprobs.text_offset[:6] == [0, 0, 1, 1, 2, 3]
    assert answer.usage.completion_tokens == 6 * max_tokens

    streamed = []
    for chunk in server.complete("c", {"ignore_eos": True}, stream=True, **settings | {"n": 1}):
        streamed += chunk.choices[0].logprobs.token_logprobs
    assert len(streamed) == 2 + max_tokens and streamed[1] == near(rows[2]["logprobs"][0])


def test_a_prompt_that_fills_the_context_can_be_scored(model):
    with Server(model=model, context=1024) as small:
        [choice] = small.complete([7] * 1024, echo=True, logprobs=0, max_tokens=0).choices
        assert len(choice.logprobs.token_logprobs) == 1024
        check_refusal(small.call(TEXT, {"prompt": [7] * 1024, "max_tokens": 1}), 400, "context")


def test_usage_counts_cached_tokens(server):
    prompt = "only this test says so " * 6
    counts = [
        server.chat(prompt, max_tokens=1, n=2).usage.prompt_tokens_details.cached_tokens for _ in range(2)
    ]
    assert counts == [0, 128]


def test_tokenize_gives_the_ids_that_sampling_starts_from(server):
    text = "a😀 ab"
    ids = server.complete(text, max_tokens=0).choices[0].prompt_token_ids
    answer = server.post("/tokenize", {"prompt": text, "return_token_strs": True})
    assert (answer["tokens"], answer["count"], answer["max_model_len"]) == (ids, len(ids), 8192)
    assert answer["token_strs"][-2:] == [" ", "ab"]
    assert server.post("/tokenize", {"prompt": text, "add_special_tokens": False})["tokens"] == ids[1:]
    assert server.post("/detokenize", {"tokens": ids[1:]})["prompt"] == text
    assert server.post("/tokenize", {"prompt": "c" * 20_000})["count"] == 20_001  # past the context
    [choice] = server.chat("Hello", {"return_token_ids": True}, tools=TOOLS, max_tokens=0).choices
    assert server.post("/tokenize", {"messages": HELLO, "tools": TOOLS})["tokens"] == choice.prompt_token_ids
