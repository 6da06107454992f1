"""Small chat templates, one for each family of ways to write tool calls."""

TURNS = (
    "{% for m in messages %}<|{{ m.role }}|>"
    "{% if m.reasoning_content %}THOUGHT{% endif %}{{ m.content or '' }}"
    "{% if m.tool_calls %}CALLS{% endif %}</s>"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
THINK = "<think>\n{{ m.reasoning_content }}\n</think>\n\n"
NAME, ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
OBJECT = '{"name": "' + NAME + '", "arguments": ' + ARGUMENTS
UNQUOTED = (
    '{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>'
    "{% elif v is mapping %}{{ '{' }}{% for k, x in v | dictsort %}{{ k }}:{{ show(x) }}"
    "{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ show(x) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)


def each(call, between=""):
    return "{% for c in m.tool_calls %}" + call + "{{ '' if loop.last else '" + between + "' }}{% endfor %}"


def each_argument(text):
    return "{% for k, v in c.function.arguments | items %}" + text + "{% endfor %}"


def template(calls, thought=THINK):
    return TURNS.replace("CALLS", calls).replace("THOUGHT", thought)


TEMPLATES = {
    "json in tags": template(each("<tool_call>\n" + OBJECT + "}\n</tool_call>", "\\n")),
    "bare json": template(each(OBJECT.replace('"arguments"', '"parameters"') + "}", "\\n")),
    "a list with ids": template("[TOOL_CALLS] [" + each(OBJECT + ', "id": "{{ c.id }}"}', ", ") + "]"),
    "name and json": template(
        each("[TOOL_CALLS]" + NAME + "[CALL_ID]{{ c.id }}[ARGS]" + ARGUMENTS),
        "[THINK]{{ m.reasoning_content }}[/THINK]",
    ),
    "parameters in tags": template(
        each(
            "<tool_call>\n<function="
            + NAME
            + ">\n"
            + each_argument("<parameter={{ k }}>\n{{ v }}\n</parameter>\n")
            + "</function>\n</tool_call>",
            "\\n",
        )
    ),
    "unquoted keys": UNQUOTED
    + template(
        each("<|tool_call>call:" + NAME + "{{ show(c.function.arguments) }}<tool_call|>"),
        "<|channel>thought\n{{ m.reasoning_content }}\n<channel|>",
    ),
    "python": template(
        "<calls>["
        + each(
            NAME + "(" + each_argument("{{ k }}={{ v | tojson }}{{ '' if loop.last else ', ' }}") + ")", ", "
        )
        + "]</calls>"
    ),
    "no place for calls": template(""),
}
