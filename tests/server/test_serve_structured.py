"""Constrained answers of a random model, by each spelling that clients use."""

import json
import re

import pytest
from serving import CHAT, HELLO, TEXT, check_refusal
from tool_models import Order

# The client marks /v1/completions as such.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


SCHEMA = Order.model_json_schema()
SETTINGS = {"n": 4, "seed": 1, "max_tokens": 400}


def answers(server, extra):
    choices = server.chat("Hello", extra, **SETTINGS).choices
    assert {choice.finish_reason for choice in choices} == {"stop"}
    return [choice.message.content for choice in choices]


def test_parse_returns_objects(server):
    answer = server.client.chat.completions.parse(
        model=server.model, messages=HELLO, response_format=Order, **SETTINGS
    )
    assert all(isinstance(choice.message.parsed, Order) for choice in answer.choices)


@pytest.mark.parametrize(
    "extra",
    [
        {"guided_json": SCHEMA},
        {"structured_outputs": {"json": json.dumps(SCHEMA)}},
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
    ],
)
def test_a_schema_is_followed(server, extra):
    assert all(Order.model_validate_json(text) for text in answers(server, extra))


@pytest.mark.parametrize(
    "extra", [{"response_format": {"type": "json_object"}}, {"structured_outputs": {"json_object": True}}]
)
def test_json_object_gives_an_object(server, extra):
    soon_closed = {"logit_bias": {ord("}"): 6, ord('"'): 6}}
    assert all(isinstance(json.loads(text), dict) for text in answers(server, extra | soon_closed))


def test_regular_expressions_and_choices_are_followed(server):
    pattern, words = r"\d{3}-[a-f]{2}", ["yes", "no", "é, peut-être"]
    for extra in [{"guided_regex": pattern}, {"structured_outputs": {"regex": pattern}}, {"regex": pattern}]:
        assert all(re.fullmatch(pattern, text) for text in answers(server, extra))
    for extra in [{"guided_choice": words}, {"structured_outputs": {"choice": words}}, {"choices": words}]:
        assert set(answers(server, extra)) <= set(words)
    assert server.complete("a", {"guided_choice": words}).choices[0].text in words


@pytest.mark.parametrize("stream", [False, True])
def test_a_schema_that_is_not_supported_is_refused_by_name(server, stream):
    body = {"messages": HELLO, "stream": stream}
    schema = {"type": "object", "dependentSchemas": {"a": {"required": ["b"]}}}
    check_refusal(server.call(CHAT, body | {"guided_json": schema}), 400, "dependentSchemas")
    assert server.call(CHAT, body | {"guided_regex": "(a"})[0] == 400


def test_a_large_constraint_is_not_copied_for_many_prompts(server):
    check_refusal(server.call(TEXT, {"prompt": "a", "guided_choice": ["a"] * 10_001}), 400, "10000 strings")
    many = {"prompt": ["a"] * 1024, "guided_choice": ["a"] * 1000}
    check_refusal(server.call(TEXT, many), 400, "fewer prompts")


def test_a_request_names_no_file_of_the_server(server, tmp_path):
    file = tmp_path / "schema.json"
    file.write_text(json.dumps(SCHEMA))
    for name in ["json_schema", "guided_json"]:
        assert server.call(CHAT, {"messages": HELLO, name: str(file)})[0] == 400
