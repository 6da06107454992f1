"""/v1/responses under the official client."""

import json

import openai
import pytest
from serving import HELLO, RESPONSES
from tool_models import CALLS, TOOLS, Order

FLAT_TOOLS = [{"type": "function", "strict": False} | tool["function"] for tool in TOOLS]


def whole(server, **settings):
    return server.client.responses.create(model=server.model, **settings)


def streamed(server, **settings):
    """The client's own helper adds up the events, and fails on any that comes out of order."""
    with server.client.responses.stream(model=server.model, **settings) as stream:
        events = list(stream)
    response = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{response.status}")
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == response.output_text
    done = [event.item.id for event in events if event.type == "response.output_item.done"]
    assert done == [item.id for item in response.output]
    return response


@pytest.mark.parametrize("ask", [whole, streamed])
def test_a_response_is_what_a_chat_gives(server, ask):
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    chat = server.chat("", {"ignore_eos": True}, messages=messages, seed=3, max_tokens=20)
    extra = {"seed": 3, "ignore_eos": True}
    response = ask(server, input="Hello", instructions="Be brief.", max_output_tokens=20, extra_body=extra)
    assert response.output_text == chat.choices[0].message.content
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.usage.input_tokens, response.usage.output_tokens) == (chat.usage.prompt_tokens, 20)


def test_the_answer_has_every_field_that_the_client_requires(caller):
    answer = caller.post(RESPONSES, {"input": "Rain?", "tools": FLAT_TOOLS})
    assert openai.types.responses.Response.model_validate(answer).store is False


@pytest.mark.parametrize("ask", [whole, streamed])
def test_a_tool_loop_needs_no_stored_state(caller, ask):
    items = [{"role": "user", "content": [{"type": "input_text", "text": "Rain?"}]}]
    first = ask(caller, input=items, tools=FLAT_TOOLS)
    thought, message, *calls = first.output
    assert (thought.content[0].text, message.content[0].text) == ("Two cities.", "Let me look.")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
    items += first.output
    items += [{"type": "function_call_output", "call_id": call.call_id, "output": "wet!"} for call in calls]
    last = ask(caller, input=items, tools=FLAT_TOOLS)
    assert (last.output_text, last.status) == ("Rain in both.", "completed")

    # The items are one turn, as they are in a chat.
    turn = caller.chat("Rain?", tools=TOOLS).choices[0].message
    messages = [{"role": "user", "content": "Rain?"}, turn, *[{"role": "tool", "content": "wet!"}] * 2]
    assert last.usage.input_tokens == caller.chat("", messages=messages, tools=FLAT_TOOLS).usage.prompt_tokens


def test_a_named_tool_is_called(caller):
    choice = {"type": "function", "name": "time"}
    output = whole(caller, input="!", tools=FLAT_TOOLS, tool_choice=choice, max_output_tokens=300).output
    [call] = [item for item in output if item.type != "reasoning"]  # the model may think first
    assert (call.name, json.loads(call.arguments)) == ("time", {"zone": "UTC"})


def test_parse_returns_an_object(server):
    response = server.client.responses.parse(
        model=server.model, input="a", text_format=Order, max_output_tokens=400
    )
    assert isinstance(response.output_parsed, Order)
    assert isinstance(
        streamed(server, input="a", text_format=Order, max_output_tokens=400).output_parsed, Order
    )


def test_a_failure_in_a_stream_reaches_the_client(scripted):
    with pytest.raises(openai.APIError, match="not numbers"):
        streamed(scripted, input="M", extra_body={"logit_bias": {ord("N"): 100}})
