"""A tiny model that reasons and calls tools by a script, and tools to give it."""

from typing import Literal

import pydantic
from sampling_models import save_speaker

# Calls are as in Hermes' and Qwen's templates. The prompt ends with the last message, whose last letter
# picks a line of the script.
CALLING_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for message in messages %}"
    "{% if message.role != 'assistant' %}[{{ message.role }}]{{ message.content }}{% else %}"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
    "{{ message.content }}{% for call in message.tool_calls or [] %}"
    '<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    "</tool_call>{% endfor %}<end>{% endif %}{% endfor %}"
)
LINES = {
    # The user's "?" gets a thought, a text and two calls.
    "?": [
        *["<think>", "Two c", "ities.", "</think>", "Let me", " look."],
        *["<tool_call>", '{"name": "weat', 'her", "arguments": {"city": "Os', 'lo"}}', "</tool_call>"],
        *["<tool_", 'call>{"name": "weather", "arguments": {"city": "Rome"', "}}</tool_", "call>"],
    ],
    "!": ["Rain in", " both."],
    "#": ['<tool_call>{"name": "weather", "argu', "oops"],
}
CALLS = [("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"})]


def tool(name, **choices):
    properties = {key: {"type": "string", "enum": values} for key, values in choices.items()}
    parameters = {"type": "object", "properties": properties, "required": list(choices)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [tool("weather", city=["Oslo", "Rome"]), tool("time", zone=["UTC"])]


class Order(pydantic.BaseModel):
    """Its values are few, so that a random model soon finishes one."""

    drink: Literal["tea", "coffee"]
    hot: bool


def save_caller(folder):
    return save_speaker(folder, CALLING_TEMPLATE, LINES, specials=["<tool_call>", "</tool_call>", "</think>"])
