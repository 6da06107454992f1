"""What a template writes for an answer is read back, and so are the calls that a grammar enforces."""

import json
from random import Random

import pytest
from calling_templates import TEMPLATES
from jsonschema import Draft202012Validator
from published import GRANITE, hub_model, stock_templates
from random_schemas import random_schema
from sampling_models import save_tokenizer
from text_probe import RefusedError, start_probe

PARAMETERS = {
    "type": "object",
    "properties": {
        "a_text": {"type": "string"},
        "b_digits": {"type": "string"},
        "c_count": {"type": "integer", "minimum": 0, "maximum": 50},
        "d_flag": {"type": "boolean"},
        "e_maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "f_items": {"type": "array", "items": {"type": ["number", "string"]}},
        "g_inner": {"type": "object", "properties": {"k": {"enum": ["x", "y z"]}}, "required": ["k"]},
    },
    "required": ["a_text", "c_count"],
}
ARGUMENTS = {"a_text": 'say "é", {x}\n <b>', "b_digits": "007", "c_count": 7, "d_flag": True, "e_maybe": "12"}
ARGUMENTS |= {"f_items": [1.5, "a, b"], "g_inner": {"k": "y z"}}
CALLS = [{"name": "find_all", "arguments": ARGUMENTS}, {"name": "find", "arguments": {}}]
QUESTION = {"role": "user", "content": "Hello"}


def tool(name, parameters, **more):
    return {
        "type": "function",
        "function": {"name": name, "description": "A tool", "parameters": parameters, **more},
    }


TOOLS = [tool("find", {"type": "object", "properties": {}}), tool("find_all", PARAMETERS)]


@pytest.fixture(scope="module")
def probe():
    with start_probe("output_probe") as started:
        yield started


@pytest.fixture(scope="module")
def renderer():
    with start_probe() as started:
        yield started


def parse(probe, source, text, **request):
    parsed = probe.ask(template=source, parse=text, **({"tools": TOOLS} | request))
    return parsed | {
        "calls": [call | {"arguments": json.loads(call["arguments"])} for call in parsed["calls"]]
    }


def as_trained(renderer, source, calls, content="", thought=None):
    """The prompt, and what training has the model write after it, without the token that ends the turn."""
    listed = [{"id": f"abcdefgh{i}", "type": "function", "function": call} for i, call in enumerate(calls)]
    answer = {
        "role": "assistant",
        "content": content,
        "reasoning_content": thought,
        "tool_calls": listed or None,
    }
    row = {"messages": [QUESTION, answer], "tools": TOOLS}
    tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    (example,) = renderer.ask(template=source, variables=tokens, tokenizer="bytes", row=row)["examples"]
    pairs = [
        (byte, trained)
        for byte, trained in zip(example["ids"], example["trained"], strict=True)
        if byte < 256
    ]
    prompt = bytes(byte for byte, _ in pairs[: [bool(trained) for _, trained in pairs].index(True)]).decode()
    text = bytes(byte for byte, trained in pairs if trained).decode()
    ends = ["</s>", "<|im_end|>", "<|eot_id|>", "<|tool_response>", "<turn|>", "<|end|>", "<|end_of_text|>"]
    ends += [
        "<|call|>",
        "<|return|>",
        "<|user|>",
        "<|observation|>",
        "<｜end▁of▁sentence｜>",
        "<end_of_turn>",
    ]
    text = text.removeprefix(" ") if "[/INST]" in prompt else text  # as Mistral's tokenizers do
    return prompt, next((text.removesuffix(end) for end in ends if text.endswith(end)), text)


def check_round_trip(probe, renderer, source, calls, content="", thought=None):
    prompt, text = as_trained(renderer, source, calls, content, thought)
    for chunk in (1, 5, 10_000):
        parsed = parse(probe, source, text, prompt=prompt, chunk=chunk)
        assert parsed == {"reasoning": thought or "", "content": content, "calls": calls}, text
    if calls and not content:
        request = {"template": source, "tools": TOOLS, "prompt": prompt, "tool_choice": "required"}
        return probe.ask(**request, allows=text)["allows"]
    return True


@pytest.mark.parametrize("name", TEMPLATES)
def test_answers_are_read_back(probe, renderer, name):
    source = TEMPLATES[name]
    check_round_trip(probe, renderer, source, [], "Just {text}, <b>and</b>\n[more]", "Let me see.\n\nSo.")
    is_allowed = check_round_trip(probe, renderer, source, CALLS, thought="Hm.")
    assert is_allowed or name == "parameters in tags"  # whose lists are Python's, and enforced ones JSON's
    if name != "bare json":  # in which a call has to start a line
        check_round_trip(probe, renderer, source, CALLS[:1], "I will look.")


@pytest.mark.parametrize("name", TEMPLATES)
def test_malformed_calls_come_back_as_content(probe, renderer, name):
    source = TEMPLATES[name]
    text = as_trained(renderer, source, CALLS[:1])[1]
    for broken in (text[: text.index("y z")], text.replace("find_all", "lose_all"), text[:4] + " and so on"):
        assert parse(probe, source, broken, chunk=3) == {"reasoning": "", "content": broken, "calls": []}
    for request in ({"tool_choice": "none"}, {"tools": None}):
        assert parse(probe, source, text, **request)["content"] == text


def test_a_good_call_is_kept_beside_a_cut_one_and_json_may_be_spelt_freely(probe):
    source, cut = TEMPLATES["json in tags"], '\n<tool_call>\n{"name": "find", "argum'
    text = (
        'So:\n<tool_call>{\n  "arguments": "{\\"c_count\\": 1.50}",\n  "name":"find_all"}</tool_call>' + cut
    )
    parsed = probe.ask(template=source, tools=TOOLS, parse=text)
    assert parsed["calls"] == [{"name": "find_all", "arguments": '{"c_count":1.50}'}]
    assert parsed["content"] == "So:" + cut


def test_a_value_in_tags_takes_the_type_that_makes_the_whole_call_valid(probe):
    def branch(kind, type_name):
        return {"properties": {"kind": {"const": kind}, "code": {"type": type_name}}, "required": ["kind"]}

    text, either = branch("a", "string"), [branch("a", "string"), branch("b", "integer")]
    call = "<tool_call><function=f><parameter=code>12</parameter>"
    call += "<parameter=kind>{}</parameter></function></tool_call>"
    for schema, kind, code in [
        ({"allOf": [text]}, "a", "12"),
        ({"oneOf": either}, "a", "12"),
        ({"anyOf": either}, "b", 12),
    ]:
        parsed = parse(probe, TEMPLATES["parameters in tags"], call.format(kind), tools=[tool("f", schema)])
        assert parsed["calls"][0]["arguments"] == {"code": code, "kind": kind}


def test_each_of_gpt_oss_spellings_is_read_and_enforced(probe):
    source = "{% for m in messages %}<|channel|>analysis<|message|>{{ m.reasoning_content }}{% endfor %}"
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    request = {"template": source, "tools": [tool("f", {"properties": {"n": {"const": 1}}}, strict=True)]}
    for head in [
        "<|channel|>commentary to=functions.f <|constrain|>json",
        " to=functions.f<|channel|>commentary json",
    ]:
        texts = [f'{thought}{head}<|message|>{{"n":{n}}}' for n in (1, 2)]
        assert [probe.ask(**request, allows=text)["allows"] for text in texts] == [True, False]
        parsed = probe.ask(**request, parse=texts[0], chunk=2)
        assert parsed == {"reasoning": "Hm.", "content": "", "calls": [{"name": "f", "arguments": '{"n":1}'}]}
    assert probe.ask(**request, parse=thought + "<|channel|>final<|message|>Yes.")["content"] == "Yes."


def test_the_markers_of_calls_cannot_be_sampled_without_tools(probe, tmp_path):
    """They would be left out of the text, though the grammar had counted their characters."""
    save_tokenizer(tmp_path, None)
    source = TEMPLATES["json in tags"].replace("<tool_call>", "<first>")
    request = {"tokenizer": tmp_path, "template": source, "regex": "<first>"}
    assert not probe.ask(**request, allows="<first>")["allows"]
    assert probe.ask(**request, allows="<first>", tools=TOOLS)["allows"]


def test_a_model_without_a_template_is_read_as_it_was_trained(probe):
    text = 'Looking.\n{"name":"find","arguments":{}}\n{"name":"find_all","arguments":{"c_count":1}}'
    parsed = parse(probe, "", text)
    assert parsed["content"] == "Looking." and [call["name"] for call in parsed["calls"]] == [
        "find",
        "find_all",
    ]


def sampled_calls(probe, source, count, **request):
    texts = probe.ask(template=source, sample=count, utf8=False, **request)["texts"]
    return [parse(probe, source, text, tools=request["tools"]) | {"text": text} for text in texts]


@pytest.mark.parametrize("name", TEMPLATES)
def test_tool_choice_and_strict_tools_are_enforced(probe, renderer, name):
    source = TEMPLATES[name]
    marker = {"parameters in tags": "\n</parameter>\n", "unquoted keys": '<|"|>'}.get(name, "")
    request = {
        "tools": [TOOLS[0], tool("find_all", PARAMETERS, strict=True)],
        "marker": marker,
        "prompt": "</think>",
    }
    request["prompt"] = {"unquoted keys": "<channel|>", "name and json": "[/THINK]"}.get(name, "</think>")
    named = {"type": "function", "function": {"name": "find_all"}}
    seen = []
    for options in (
        {"tool_choice": "required"},
        {"tool_choice": "required", "parallel": False},
        {"tool_choice": named},
    ):
        answers = sampled_calls(probe, source, 40, **request, **options)
        assert all(answer["calls"] and not answer["content"] for answer in answers), answers
        for call in (call for answer in answers for call in answer["calls"] if call["name"] == "find_all"):
            Draft202012Validator(PARAMETERS).validate(call["arguments"])
        names = {call["name"] for answer in answers for call in answer["calls"]}
        seen.append((max(len(answer["calls"]) for answer in answers) > 1, len(names)))
    assert seen == [(True, 2), (False, 2), (False, 1)]

    # Left to itself, the model may write any text, but only valid calls.
    good = as_trained(renderer, source, [{"name": "find_all", "arguments": {"a_text": "x", "c_count": 49}}])[
        1
    ]
    two = as_trained(renderer, source, CALLS[1:] * 2)[1]
    texts = {"No call.": True, good: True, "Well.\n" + good: True, two: True, good.replace("49", "51"): False}
    assert {text: probe.ask(template=source, **request, allows=text)["allows"] for text in texts} == texts
    assert not probe.ask(template=source, **request, parallel=False, allows=two)["allows"]


@pytest.mark.parametrize("name", ["json in tags", "parameters in tags", "unquoted keys", "python"])
def test_enforced_arguments_validate_for_random_schemas(probe, name):
    marker = {"parameters in tags": "\n</parameter>\n", "unquoted keys": '<|"|>'}.get(name, "")
    checked = 0
    for seed in range(60):
        inner = random_schema(Random(seed))
        schema = {"type": "object", "properties": {"v": inner}, "required": ["v"], "$defs": inner["$defs"]}
        request = {"tools": [tool("f", schema, strict=True)], "tool_choice": "required", "parallel": False}
        try:
            prompt = "<channel|>" if name == "unquoted keys" else "</think>"
            answers = sampled_calls(probe, TEMPLATES[name], 4, **request, marker=marker, prompt=prompt)
        except RefusedError:
            continue
        for answer in answers:
            assert answer["calls"], (seed, answer)
            assert Draft202012Validator(schema).is_valid(answer["calls"][0]["arguments"]), (
                seed,
                schema,
                answer,
            )
        checked += len(answers)
    assert checked > 60


def test_only_a_strict_tool_is_refused_for_its_schema(probe):
    request = {"template": TEMPLATES["json in tags"], "tool_choice": "required", "prompt": "</think>"}
    for parameters in ({"properties": {"a": {"type": "array", "uniqueItems": True}}}, {"type": "dict"}):
        assert probe.ask(**request, tools=[tool("f", parameters)], sample=5)["texts"]
        with pytest.raises(RefusedError, match=r'tool f: at #\S*: "(uniqueItems|type)"'):
            probe.ask(**request, tools=[tool("f", parameters, strict=True)])
    with pytest.raises(RefusedError, match="not among the tools"):
        probe.ask(tools=TOOLS, tool_choice={"type": "function", "name": "lose"})


@pytest.mark.parametrize(
    ("prompt", "allowed"),
    [
        ("<|assistant|>", [True, True, False]),
        ("<think>\n", [False, True, True]),
        ("</think>\n\n", [True, False, False]),
    ],
)
def test_a_reasoning_model_thinks_first_and_is_then_constrained(probe, prompt, allowed):
    request = {"template": TEMPLATES["json in tags"], "choices": ["yes"], "prompt": prompt}
    texts = ["yes", "<think>\nno? {}\n</think>\n\nyes", "no.</think>yes", "<think>a</think>no", "<think>yes"]
    assert [probe.ask(**request, allows=text)["allows"] for text in texts] == [*allowed, False, False]


READ = ("qwen", "llama3", "mistral", "gemma", "glm", "nemotron", "olmo3", "lfm2", "phi", "smollm2", "gptoss")


@pytest.mark.long
def test_answers_are_read_back_from_stock_templates(probe, renderer):
    sources = {path.stem: path.read_text() for path in stock_templates() if path.stem.startswith(READ)}
    # The first escapes no quotes, and the second refuses a message that is only a call.
    del sources["lfm2_2_5_vl_v2"], sources["mistral_v2"]
    sources["granite"] = (hub_model(GRANITE) / "chat_template.jinja").read_text()
    faults, unenforced = {}, []
    for name, source in sources.items():
        try:
            calls = CALLS[:1] if name.startswith(("llama3_1", "llama3_2", "gptoss")) else CALLS
            if not check_round_trip(probe, renderer, source, calls):
                unenforced.append(name)
            check_round_trip(probe, renderer, source, [], "Just text.")
            if "reasoning_content" in source and not as_trained(renderer, source, [], "a")[
                0
            ].rstrip().endswith(("</think>", "<channel|>")):
                check_round_trip(probe, renderer, source, calls, thought="Let me see.")
        except (AssertionError, RefusedError) as error:
            faults[name] = str(error)[:400]
    print(f"{len(sources)} templates; the grammar spells these otherwise: {unenforced}")
    assert not faults, "\n".join(f"{name}: {fault}" for name, fault in faults.items())
