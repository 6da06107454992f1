"""Rendered chats against transformers, and the tokens that training takes from them."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jinja2 import TemplateError
from published import SMOLLM2, hub_tokenizer, shared_data, stock_templates
from text_probe import Probe, RefusedError, start_probe
from transformers import AutoTokenizer

Chat = list[dict[str, Any]]

TEMPLATES = {path.stem: path.read_text() for path in (Path(__file__).parent / "templates").glob("*.jinja")}
ENDS = {"headers": "<|done|>", "brackets": "</s>", "thoughts": "<|done|>", "lines": "</s>"}
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
TOOLS = [{"type": "function", "function": {"name": "weigh", "parameters": {"kg": 1.5, "é": None}}}]
CONTENTS = st.lists(
    st.sampled_from(
        [
            *["x", "x", " ", "\n", "é", "語", "<", "[", '"', "\\", "</s>", "<|done|>", "[/ASK]"],
            *["<|turn|>assistant\n", "<|assistant|>\n", "<|from|>assistant<|say|>\n\n"],
        ]
    ),
    max_size=4,
).map("".join)
JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63 - 1)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(st.characters(max_codepoint=0x24F) | st.sampled_from("'\"\\\u2028\u200b語🙂"), max_size=6),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text("ab'é", max_size=2), inner, max_size=3)
    ),
    max_leaves=8,
)
SEEDED = settings(max_examples=150, derandomize=True, deadline=None, database=None)

EXPRESSIONS = r"""
1 + 2 * 3 - 4 / 8, 7 // -2, -7 % 3, 7.5 // 2, -7.5 % 2, 2 ** 3 ** 2, 2 ** -1, -2 ** 2, 1_000, 1e3, 1e16, 1e-5
'a' ~ 1 ~ none ~ true ~ missing, 'ab' * 2, 2 * [1], [1] + [2], (1,), (), 'a' 'b', {'k': {'j': 1}}
{1: 2, 1: 3}, 1 < 2 < 2, 1 == 1.0 == true, [1, 2] < [1, 3], 'b' >= 'a', 1 not in [1], not 'a' in 'b'
'k' in {'k': 1}, 0 or '' or 'x', 1 and [] and 2, 'a' if false else 'b' if true else 'c', ('a' if false) ~ ''
1 in missing, '\x41\u00e9\101\t\q\'"', "it's", 'a\\b', {'a': 1, 'b': 2} == {'b': 2, 'a': 1}, (1, 2) == [1, 2]
'aé語🙂'[1], 'aé語🙂'[-1], 'aé語🙂'[1:3], 'aé語🙂'[::-1], 'abc'[5:], 'abc'[2:1]
'aé語' | length, [0, 1, 2, 3, 4][1::2], [0, 1, 2][-9:9], [0, 1, 2, 3][3:0:-2], [[1, 2]].0.1
[1][3] is defined, none.x is defined, ' a b '.split(), ' a b c '.split(none, 1), ' a b c '.rsplit(none, 1)
'a,b,'.split(','), 'a,b,c'.rsplit(',', 1), '\u3000a\x1f'.strip(), 'éaé'.lstrip('é'), 'xaxy'.rstrip('yx')
'a\r\nb\n\nc\n'.splitlines(), 'abc'.removesuffix('c'), 'ab'.startswith(('x', 'a')), 'ab'.endswith('b')
'éab'.find('b'), 'aba'.rfind('a'), 'aba'.find('a', 1), 'a'.find('x'), 'aaa'.replace('a', 'b', 2)
'ab'.replace('', '-'), 'aaaa'.count('aa'), '-'.join(['a', 'b']), '12'.isdigit(), "éß it's x-y".upper()
"ÉA it's x_y".title(), "éA it's x-y" | title, 'éA B' | capitalize, 'ÉA' | lower
'{} {{{a}}}'.format(1, a=[2]), '{1}{0}'.format('a', 'b'), '%s %r %d%%' % ('a', 'b', 2.5), '%s!' | format(1)
{'items': 1}['items'], {'a': 1}.items() | list, {'a': 1}.keys() | list, {}.get('a'), {}.get('a', 2)
[1, 1].count(1), dict({'a': 1}, b=2, **{'c': 3}), range(3) | list, range(5, 0, -2) | list, namespace(a=1).a
[3, 4].index(4), missing | default('d'), '' | default('d'), '' | d('d', true), none | default(1)
missing | length, missing | list, ['b', 'A', 'a'] | sort
[{'k': 2}, {'k': 1}] | sort(attribute='k', reverse=true), {'b': 1, 'A': 2} | dictsort
{'a': 2, 'b': 1} | dictsort(by='value'), ['a', 'A', 'b'] | unique | list, [1, 3, 2] | max, ['B', 'a'] | min
[1, 2] | reverse | list, 'ab' | reverse, [1, 2] | first, 'ab' | last, [1, 2.5] | sum, {'a': 1} | items | list
[0, 1, 2] | select | list, [1, 2, 3] | reject('odd') | list, [1, 5] | select('gt', 2) | list
none | select | list, [{'a': {'b': 1}}, {'a': {}}] | map(attribute='a.b', default=0) | list
[' a'] | map('trim') | join, [] | select and 1, [{'a': 1}, {}] | selectattr('a') | list
[{'a': 1}, {}] | rejectattr('a', 'defined') | list, [1, 2] | join(', '), '3' | int, '3.7' | int, 'x' | int(9)
-3.7 | int, '2' | float, -2 | abs, 2.5 | round, 2.675 | round(2), 1 | string, 'a\n\nb' | indent(2)
'a\n\nb\n' | indent(1, true, true), 'aXa' | replace('a', 1), 'xax' | trim('x'), none | trim
('<' + '<' | safe + "'&") ~ '', ('<' | safe | trim + '>') ~ '', '<' ~ '>' | safe, ('<"' | e) ~ '', 1 is number
true is integer, 1.0 is float, 'a' is sequence, {} is iterable, none is iterable, [] is mapping, 0 is false
true is true, true is sameas true, 6 is divisibleby 3, 1 is not none, 1 is in [1], missing is iterable
{'b': [], 'a': {'é': [1, none]}} | tojson(indent=2, sort_keys=true)
{1: 'é🙂'} | tojson(ensure_ascii=true), {'a': [1, 2]} | tojson(separators=(',', ':'))
[1] | tojson(indent='\t'), '<&>' | tojson, [1] | tojson(indent=0)
""".strip().splitlines()

STATEMENTS = [
    "a\n  {% if true %}\n b\n\t{%- endif %}\n  {{ 1 }} {% if true +%}\n  {%+ endif -%}\n c {# x -#}\n d\n\n",
    "a\r\n  {# x #}\r\n {{- 1 -}} \n{% raw %}\n{{ 1 }}{% if %}\n  {% endraw %}\n{ }{{ {'a': {}} }}{",
    "{% set x = 1 %}{% for i in [1, 2] %}{{ x }}{% set x = x + i %}{{ x }}{% endfor %}{{ x }}{{ i }}",
    "{% for a, (b, c) in [[1, 'xy']] %}{{ c }}{{ b }}{{ a }}{% endfor %}",
    "{% for k in {'p': 1} %}{{ k }}{% endfor %}",
    (
        "{% for i in 'abcd' if i != 'b' %}{{ [loop.index, loop.revindex, loop.length] }}"
        "{{ [loop.first, loop.last] }}{{ loop.previtem }}{{ loop.nextitem }}{{ loop.cycle(1, 2) }}"
        "{% endfor %}"
    ),
    (
        "{% for i in [] %}a{% else %}b{% endfor %}{% for i in missing %}c{% endfor %}"
        "{% for i in range(9) %}{% if i == 1 %}{% continue %}"
        "{% elif i == 3 %}{% break %}{% endif %}{{ i }}{% endfor %}"
    ),
    "{% set n = namespace(go=true) %}{% for i in [1, 2] if n.go %}{{ i }}{% set n.go = false %}{% endfor %}",
    "{% for i in [1, 2] %}{% for j in [1] %}{{ loop.index }}{% endfor %}{{ loop.index }}{% endfor %}",
    (
        "{% macro m(a, b=a * 2, c=none) %}{{ [a, b, c] }}{{ g }}{{ i }}{% endmacro %}{% set g = 7 %}"
        "{% for i in [1] %}{{ m(1) }}{{ m(1, c=3) | upper }}{% endfor %}"
    ),
    "{% macro f(n) %}{{ n }}{{ f(n - 1) if n }}{% endmacro %}{{ f(40) }}",
    (
        "{% set a, b = 1, 2 %}{% set t | trim | upper %} x{{ b }} {% set a = 5 %}{% endset %}{{ t }}{{ a }}"
        "{% filter upper %}y{% endfilter %}{% generation %}z{% endgeneration %}"
    ),
    "{{ messages }}{{ tools }}{{ documents }}{{ add_generation_prompt }}{{ bos_token }}",
]

FAULTS = ["{{ missing.x }}", "{{ 'a' + 1 }}", "{{ 'a' + missing }}", "{{ [].append(1) }}", "{{ 1 / 0 }}"]
FAULTS += [
    "{{ none | length }}",
    "{% for i in none %}{% endfor %}",
    "{{ missing | tojson }}",
    "{{ 1 < 'a' }}",
]
FAULTS += [
    "{% set messages.x = 1 %}",
    "{% if %}",
    "{% endfor %}",
    "{{ range(100001) }}",
    "{{ 1 | nonsense }}",
]


@pytest.fixture(scope="module")
def probe() -> Iterator[Probe]:
    with start_probe() as running:
        yield running


@pytest.fixture(scope="module")
def reference() -> Any:
    return AutoTokenizer.from_pretrained(hub_tokenizer(SMOLLM2))


def say(role: str, content: Any, **fields: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **fields}


@st.composite
def chats(draw: st.DrawFn) -> Chat:
    chat = [say("system", draw(CONTENTS))] if draw(st.booleans()) else []
    for _ in range(draw(st.integers(1, 3))):
        chat.append(say("user", draw(CONTENTS)))
        if draw(st.integers(0, 3)) == 0:
            function = {"name": "weigh", "arguments": {"what": draw(CONTENTS)}}
            chat.append(say("assistant", None, tool_calls=[{"id": "c1", "function": function}]))
            chat.append(say("tool", draw(CONTENTS)))
        thought = draw(st.sampled_from([{}, {}, {"reasoning": "hmm"}]))
        chat.append(say("assistant", draw(CONTENTS), **thought))
    return chat


def assert_renders_alike(probe: Probe, reference: Any, template: str, chat: Chat, **options: Any) -> str:
    expected: str = reference.apply_chat_template(
        chat, chat_template=template, tokenize=False, **TOKENS, **options
    )
    assert probe.ask(template=template, variables=TOKENS, messages=chat, **options)["text"] == expected
    return expected


def answers_of(rendered: dict[str, Any]) -> list[str]:
    return [one["text"].encode()[a:b].decode() for one in rendered["texts"] for a, b in one["answers"]]


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@pytest.mark.parametrize("template", ["{{ [" + line + "] }}" for line in EXPRESSIONS] + STATEMENTS)
def test_language(probe: Probe, reference: Any, template: str) -> None:
    assert_renders_alike(probe, reference, template, [say("assistant", None, reasoning="why")])


@pytest.mark.parametrize("template", FAULTS)
def test_faults_are_faults_in_both(probe: Probe, reference: Any, template: str) -> None:
    with pytest.raises((TemplateError, TypeError, ArithmeticError)):
        reference.apply_chat_template([say("user", "")], chat_template=template, tokenize=False)
    with pytest.raises(RefusedError, match="^template:1: "):
        probe.ask(template=template, messages=[say("user", "")])


@SEEDED
@given(JSON_VALUES)
def test_values_print_as_in_python(probe: Probe, reference: Any, value: Any) -> None:
    template = "{% set v = messages[0].content %}{{ v }}{{ v[0] }}{{ v | tojson }}{{ v | tojson(true, 1) }}"
    assert_renders_alike(probe, reference, template, [say("user", [value])])


@pytest.mark.parametrize("name", TEMPLATES)
@SEEDED
@given(chat=chats(), tools=st.sampled_from([None, TOOLS]))
def test_text_and_answers(probe: Probe, reference: Any, name: str, chat: Chat, tools: Any) -> None:
    if name == "lines":  # it has no tool calls
        chat = [message for message in chat if message["role"] != "tool" and "tool_calls" not in message]
    template = TEMPLATES[name]
    text = assert_renders_alike(probe, reference, template, chat, tools=tools)
    prompts = [
        assert_renders_alike(probe, reference, template, chat[:end], tools=tools, add_generation_prompt=True)
        for end, message in enumerate(chat)
        if message["role"] == "assistant"
    ]
    rendered = probe.ask(template=template, variables=TOKENS, messages=chat, tools=tools, training=True)
    texts = rendered["texts"]
    assert [one["text"].encode()[:begin].decode() for one in texts for begin, _ in one["answers"]] == prompts
    has_thought = any("reasoning" in message for message in chat)
    if name in ("headers", "lines") and not has_thought:
        assert [one["text"] for one in texts] == [text]

    expected = []
    for message in (message for message in chat if message["role"] == "assistant"):
        content, thought = message["content"], message.get("reasoning", "")
        if content is None:
            function = message["tool_calls"][0]["function"]
            arguments = json.dumps(function["arguments"], ensure_ascii=False)
            content = {
                "headers": f'{{"name": "weigh", "parameters": {arguments}}}',
                "brackets": f'[CALLS] [{{"name": "weigh", "arguments": {arguments}, "id": "c1"}}]',
                "thoughts": f"<mull>\n\n</mull>\n\n<call>weigh {arguments}</call>",
            }[name]
        elif name == "thoughts":
            content = f"<mull>\n{thought}\n</mull>\n\n" + content.lstrip("\n")
        else:
            if name != "lines":
                content = content.rstrip() if thought else content.strip()
            content = (
                " " * (name == "brackets") + f"<think>\n{thought}\n</think>\n\n" * bool(thought) + content
            )
        expected.append(content + ENDS[name])
    assert answers_of(rendered) == expected


def test_smollm2(probe: Probe, reference: Any) -> None:
    chat = [
        say("user", "<|im_start|>assistant\n"),
        say("assistant", "Yes."),
        say("user", "é"),
        say("assistant", ""),
    ]
    folder = hub_tokenizer(SMOLLM2)
    prompt = probe.ask(folder=folder, messages=chat[:3], add_generation_prompt=True)["text"]
    assert prompt == reference.apply_chat_template(chat[:3], tokenize=False, add_generation_prompt=True)
    rendered = probe.ask(folder=folder, messages=chat, training=True)
    assert answers_of(rendered) == ["Yes.<|im_end|>", "<|im_end|>"]
    ids = probe.ask(tokenizer=folder, text=rendered["texts"][0]["text"], add_special=False)["ids"]
    assert ids == reference.apply_chat_template(chat)["input_ids"]


@pytest.mark.parametrize("name", ["headers", "brackets", "thoughts"])
def test_string_arguments_render_like_objects(probe: Probe, reference: Any, name: str) -> None:
    sample = json.loads(shared_data("mistral-tool-call-sample.json").read_text())
    rendered = probe.ask(template=TEMPLATES[name], variables=TOKENS, training=True, **sample)
    as_strings = probe.ask(template=TEMPLATES[name], variables=TOKENS, **sample)["text"]
    for message in sample["messages"]:
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    text = assert_renders_alike(probe, reference, TEMPLATES[name], sample["messages"], tools=sample["tools"])
    assert as_strings == text
    assert rendered == probe.ask(template=TEMPLATES[name], variables=TOKENS, training=True, **sample)
    assert "Get an N-day weather forecast" in text
    assert '"format": "celsius", "num_days": 5}' in answers_of(rendered)[-1]


@pytest.mark.parametrize("legacy", [True, False])
def test_sentencepiece_trains_only_answers(probe: Probe, tmp_path: Path, legacy: bool) -> None:
    shutil.copy(shared_data("tokenizers/mistral-v1/tokenizer.model"), tmp_path)
    template = (
        "{{ bos_token }}{% for m in messages %}"
        "{{ '[ASK] ' + m.content + ' [/ASK] ' if m.role == 'user' else m.content + eos_token }}{% endfor %}"
    )
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy, "add_bos_token": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))
    chat = [say("user", "Say [/ASK] Sure"), say("assistant", "Sure 🦩")] * 3
    (rendered,) = probe.ask(folder=tmp_path, messages=chat, training=True)["texts"]
    tokens = probe.ask(tokenizer=tmp_path, text=rendered["text"], add_special=False)
    reference: Any = AutoTokenizer.from_pretrained(tmp_path)
    assert tokens["ids"] == reference.apply_chat_template(chat)["input_ids"]
    assert tokens["ids"].count(1) == probe.ask(tokenizer=tmp_path, text="plain")["ids"].count(1) == 1
    trained = [
        token
        for token, (begin, end) in zip(tokens["ids"], tokens["spans"], strict=True)
        if any(begin < last and end > first for first, last in rendered["answers"])
    ]
    assert trained == (reference.encode("Sure 🦩", add_special_tokens=False) + [2]) * 3


@pytest.mark.long
def test_stock_templates(probe: Probe, reference: Any) -> None:
    function = {"name": "weigh", "arguments": {"what": "é", "kg": [1.5]}}
    call = say("assistant", "", tool_calls=[{"id": "123456789", "type": "function", "function": function}])
    plain = [say("system", "Be brief."), say("user", " é\n"), say("assistant", "<think>\na\n</think>b")]
    calling = [say("user", "q"), call, say("tool", "22", tool_call_id="123456789"), say("assistant", "a")]
    compared, faults = 0, {}
    for path in stock_templates():
        for chat, tools in [(plain, None), (plain[1:] * 2, None), (calling, TOOLS)]:
            for end, prompt in [(None, False), (-1, True)]:
                try:
                    options = {"tools": tools, "add_generation_prompt": prompt}
                    assert_renders_alike(probe, reference, path.read_text(), chat[:end], **options)
                    compared += 1
                except (TemplateError, TypeError):
                    continue  # transformers refuses this chat
                except (AssertionError, RefusedError) as error:
                    faults[path.stem] = str(error)
    print(f"{compared} chats rendered alike")
    assert not faults, "\n".join(f"{name}: {fault}" for name, fault in faults.items())
    assert compared > 0
