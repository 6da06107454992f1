"""Tool calls and reasoning in chat completions."""

import json
import re

import openai
import pytest
from program import lathe, write_rows
from sampling_models import (
    TEMPLATE,
)
from serving import CHAT, HELLO, Server, check_refusal
from tool_models import CALLS, TOOLS


def calls_of(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]


def streamed(server, text, **settings):
    messages = [{"role": "user", "content": text}]
    chunks = server.client.chat.completions.create(
        model=server.model, messages=messages, stream=True, **settings
    )
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in chunks:
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


@pytest.mark.parametrize("ask", [Server.chat, streamed])
def test_an_answer_is_split_into_reasoning_content_and_calls(caller, ask):
    choices = ask(caller, "Rain?", tools=TOOLS, n=2).choices
    for choice in choices:
        message = choice.message
        assert (message.reasoning_content, message.content) == ("Two cities.", "Let me look.")
        assert (calls_of(message), choice.finish_reason) == (CALLS, "tool_calls")
    ids = {call.id for choice in choices for call in choice.message.tool_calls}
    assert len(ids) == 4 and all(re.fullmatch(r"[a-zA-Z\d]{9}", one) for one in ids)


def test_an_answer_goes_back_as_the_model_wrote_it(caller):
    first = caller.chat("Rain?", {"return_token_ids": True}, tools=TOOLS)
    type(first).model_validate(first.model_dump())
    assert first.usage.completion_tokens_details.reasoning_tokens > 0
    [choice] = first.choices
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": "wet!"} for call in choice.message.tool_calls
    ]
    messages = [{"role": "user", "content": "Rain?"}, choice.message, *results]
    written = caller.post("/detokenize", {"tokens": choice.prompt_token_ids + choice.token_ids})["prompt"]
    assert caller.prompt_text(messages=messages, tools=TOOLS) == written + "[tool]wet![tool]wet!"
    [last] = caller.chat("", messages=messages, tools=TOOLS).choices
    assert (last.message.content, last.message.tool_calls, last.finish_reason) == (
        "Rain in both.",
        None,
        "stop",
    )


@pytest.mark.parametrize("ask", [Server.chat, streamed])
def test_what_is_no_whole_call_stays_text(caller, ask):
    [broken] = ask(caller, "#", tools=TOOLS).choices
    assert (broken.message.content, calls_of(broken.message)) == (
        '<tool_call>{"name": "weather", "arguoops',
        [],
    )
    [cut] = ask(caller, "?", tools=TOOLS, max_tokens=13).choices
    assert (calls_of(cut.message), cut.finish_reason) == (CALLS[:1], "length")
    [unwanted] = ask(caller, "?", tools=TOOLS, tool_choice="none").choices
    assert (calls_of(unwanted.message), unwanted.finish_reason) == ([], "stop")
    assert unwanted.message.content.startswith('Let me look.{"name"')  # without the special token


def test_tool_choice_and_parallel_tool_calls_are_enforced(caller):
    settings = {"tools": TOOLS, "max_tokens": 300, "seed": 1, "parallel_tool_calls": False}
    assert calls_of(caller.chat("?", **settings).choices[0].message) == CALLS[:1]
    named = {"type": "function", "function": {"name": "time"}}
    [choice] = caller.chat("!", tool_choice=named, **settings).choices
    assert (calls_of(choice.message), choice.message.content) == ([("time", {"zone": "UTC"})], None)
    for choice in caller.chat("!", tool_choice="required", n=4, **settings).choices:
        assert calls_of(choice.message)[0] in [*CALLS, ("time", {"zone": "UTC"})]
    missing = {
        "messages": HELLO,
        "tools": TOOLS,
        "tool_choice": {"type": "function", "function": {"name": "x"}},
    }
    check_refusal(caller.call(CHAT, missing), 400, "not among the tools")


def test_a_model_tuned_on_a_template_without_tools_calls_them(model, tmp_path):
    tools = [{"type": "function", "function": {"name": "go"}}]
    answer = {"role": "assistant", "tool_calls": [{"name": "go", "arguments": {"to": 7}}]}
    data = write_rows(tmp_path / "rows.jsonl", [{"messages": [*HELLO, answer], "tools": tools}])
    style = tmp_path / "style.jinja"
    style.write_text(TEMPLATE.replace("{% if tools %}{{ tools | tojson }}{% endif %}", ""))
    out = tmp_path / "tuned"
    lathe(
        "finetune",
        model=model,
        data=data,
        out=out,
        prompt_style=style,
        method="full",
        steps=600,
        lr=0.005,
        batch=1,
    )
    with Server(model=out) as tuned:
        [choice] = tuned.chat("Hello", tools=tools, temperature=0, max_tokens=60).choices
    assert (calls_of(choice.message), choice.finish_reason) == ([("go", {"to": 7})], "tool_calls")
