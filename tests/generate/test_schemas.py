"""Whatever a grammar lets a model write satisfies the schema or expression, by jsonschema, pydantic and re.

A probe draws at random among the tokens that each mask allows, as the worst of models would.
"""

import datetime
import decimal
import enum
import ipaddress
import itertools
import json
import re
import uuid
from random import Random
from typing import Annotated, Any, Literal

import pydantic
import pytest
from jsonschema import Draft202012Validator
from openai.lib._pydantic import to_strict_json_schema
from published import SMOLLM2, hub_tokenizer, shared_data
from random_schemas import CONSTANTS, random_regex, random_schema
from text_probe import RefusedError, start_probe

TOKENIZERS = {
    "bytes": lambda: "bytes",
    "byte-level": lambda: hub_tokenizer(SMOLLM2),
    "sentencepiece": lambda: shared_data("tokenizers/mistral-v1"),
}


@pytest.fixture(scope="module")
def probe():
    with start_probe("output_probe") as started:
        yield started


def check_random_schemas(probe, tokenizer, seeds):
    finished = refused = 0
    for seed in seeds:
        schema = random_schema(Random(seed))
        try:
            texts = probe.ask(tokenizer=TOKENIZERS[tokenizer](), schema=schema, sample=6)["texts"]
        except RefusedError as error:
            assert re.search(r'at #\S*.*: ("[\w$]+"|no value)|too large', str(error)), (seed, error)
            refused += 1
            continue
        for text in texts:
            assert Draft202012Validator(schema).is_valid(json.loads(text)), (seed, schema, text)
        finished += len(texts)
    assert refused < len(seeds) / 2 and finished > 2 * len(seeds)


@pytest.mark.parametrize(("tokenizer", "count"), [("bytes", 300), ("byte-level", 15), ("sentencepiece", 15)])
def test_every_finished_answer_validates(probe, tokenizer, count):
    check_random_schemas(probe, tokenizer, range(count))


@pytest.mark.long
@pytest.mark.parametrize(
    ("tokenizer", "count"), [("bytes", 5000), ("byte-level", 150), ("sentencepiece", 150)]
)
def test_every_finished_answer_validates_for_many_more_schemas(probe, tokenizer, count):
    check_random_schemas(probe, tokenizer, range(1000, 1000 + count))


def test_the_validator_agrees_with_jsonschema(probe):
    verdicts, values = [], [*CONSTANTS, 7, 10.0, "ab", {"a": 1}, {"a": "a", "b": 0}, [1, 1.0], [[], {}], {}]
    for seed in range(300):
        random = Random(seed)
        schema = random_schema(random)
        others = [{key: part for key, part in random_schema(random).items() if key != "$defs"} for _ in "abc"]
        extras = {
            "not": others[0],
            "if": others[1],
            "then": others[2],
            "contains": others[0],
            "minContains": 2,
        }
        extras |= {"dependentRequired": {"a": ["b"]}, "dependentSchemas": {"b": others[1]}}
        schema |= {name: part for name, part in extras.items() if random.random() < 0.2}
        try:
            ours = probe.ask(schema=schema, validate=[json.dumps(value) for value in values])["verdicts"]
        except RefusedError as error:
            assert "circle" in str(error)
            continue
        assert ours == [Draft202012Validator(schema).is_valid(value) for value in values], (seed, schema)
        verdicts += ours
    assert 0.05 < sum(verdicts) / len(verdicts) < 0.95
    assert probe.ask(schema={}, validate=["null", "", "{", "1 2"])["verdicts"] == [True, False, False, False]


@pytest.mark.parametrize(("tokenizer", "count"), [("bytes", 200), ("sentencepiece", 8)])
def test_every_finished_answer_matches_its_expression(probe, tokenizer, count):
    finished = 0
    for seed in range(count):
        regex = random_regex(Random(seed), tokenizer != "bytes")
        try:
            texts = probe.ask(tokenizer=TOKENIZERS[tokenizer](), regex=regex, sample=4)["texts"]
        except RefusedError as error:
            assert "too large" in str(error)
            continue
        assert [text for text in texts if not re.fullmatch(regex, text)] == [], regex
        finished += len(texts)
    assert finished > 3 * count


@pytest.mark.parametrize("tokenizer", TOKENIZERS)
def test_a_long_repeat_is_counted(probe, tokenizer):
    request = {"tokenizer": TOKENIZERS[tokenizer](), "regex": ".{3,1000}"}
    lengths = {2: False, 3: True, 1000: True, 1001: False}
    assert {n: probe.ask(**request, allows=("the é " * 200)[:n])["allows"] for n in lengths} == lengths


def check_expressions_exactly(probe, expressions):
    texts = ["".join(letters) for length in range(6) for letters in itertools.product("ab", repeat=length)]
    compared = 0
    for regex in expressions:
        try:
            allowed = [text for text in texts if probe.ask(regex=regex, allows=text)["allows"]]
        except RefusedError as error:
            assert "too large" in str(error)
            continue
        assert allowed == [text for text in texts if re.fullmatch(regex, text)], regex
        compared += 1
    assert compared > 0.9 * len(expressions)


def small_expressions(seeds):
    atoms = ["a", "a", "a", "b", "b", "b", "[ab]", "[^b]", "(a|)", "()"]
    return [random_regex(Random(seed), 1, atoms, groups=0.5) for seed in seeds]


def test_an_expression_allows_exactly_the_texts_that_it_matches(probe):
    check_expressions_exactly(probe, ["(aa+|b)+", "((a+b)?b)*", "(a{0}b|)*", *small_expressions(range(50))])


@pytest.mark.long
def test_many_more_expressions_allow_exactly_the_texts_that_they_match(probe):
    check_expressions_exactly(probe, small_expressions(range(50, 800)))


@pytest.mark.parametrize("tokenizer", TOKENIZERS)
def test_choices_come_out_exactly_though_a_first_token_may_lose_its_space(probe, tokenizer):
    choices = ["yes", " yes", "yes, sir", "", "語🙂", "a\nb"]
    answer = probe.ask(tokenizer=TOKENIZERS[tokenizer](), choices=choices, sample=300, allows="yes, sir")
    assert set(answer["texts"]) == set(choices) and answer["allows"]


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    weight: float = pydantic.Field(gt=0)


class Node(pydantic.BaseModel):
    name: str = pydantic.Field(min_length=3, max_length=20, pattern=r"^[a-z][a-z0-9_]*$")
    children: list["Node"] = pydantic.Field([], max_length=1)


ANNOTATIONS = [
    *[
        str,
        int,
        float,
        bool,
        bytes,
        Any,
        dict,
        list,
        Colour,
        Node,
        str | None,
        int | str,
        Literal[1, "a", None],
    ],
    *[
        list[Cat],
        tuple[int, str],
        tuple[int, ...],
        dict[str, int],
        dict[Colour, bool],
        Cat | Dog,
        set[Colour],
    ],
    *[datetime.date, datetime.datetime, datetime.time, datetime.timedelta, decimal.Decimal, uuid.UUID],
    *[pydantic.UUID4, pydantic.HttpUrl, ipaddress.IPv4Address, ipaddress.IPv6Address, pydantic.PositiveInt],
    Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
    Annotated[int, pydantic.Field(multiple_of=5, ge=0)],
    Annotated[Colour, pydantic.Field(description="Beside a reference")],
    dict[Annotated[str, pydantic.Field(pattern="^k[0-9]$")], int],
]


@pytest.mark.parametrize("annotation", ANNOTATIONS, ids=lambda annotation: str(annotation)[:40])
@pytest.mark.parametrize("schema_of", [lambda model: model.model_json_schema(), to_strict_json_schema])
def test_pydantic_reads_what_its_schemas_allow(probe, annotation, schema_of):
    model = pydantic.create_model("Answer", value=(annotation, ...), note=(str | None, None))
    texts = probe.ask(schema=schema_of(model), sample=12)["texts"]
    assert len(texts) >= 6
    for text in texts:
        Draft202012Validator(schema_of(model)).validate(json.loads(text))
        try:
            model.model_validate_json(text)
        except pydantic.ValidationError as error:
            # A Decimal's schema admits any string, and a host's label may not start with xn-- at will.
            assert {fault["type"] for fault in error.errors()} <= {"decimal_parsing", "url_parsing"}, text


@pytest.mark.parametrize("size", [4, 12])
def test_a_set_of_listed_values_has_none_twice(probe, size):
    schema = {"items": {"enum": [*range(size), 1.0]}, "uniqueItems": True, "minItems": 2, "maxItems": 3}
    sets = {tuple(json.loads(text)) for text in probe.ask(schema=schema, sample=1000)["texts"]}
    assert {len(items) for items in sets} == {2, 3} and all(len(set(items)) == len(items) for items in sets)
    assert len(sets) == 4 * 3 + 4 * 3 * 2 if size == 4 else len(sets) > 100


def test_a_decimal_whose_string_has_a_lookahead_is_a_number(probe):
    schema = {"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}]}
    assert [probe.ask(schema=schema, allows=text)["allows"] for text in ("1.50", '"1"')] == [True, False]


@pytest.mark.parametrize("separators", [(", ", ": "), (",", ":")])
@pytest.mark.parametrize("tokenizer", TOKENIZERS)
def test_ordinary_json_is_allowed_in_the_tokens_that_a_model_would_use(probe, tokenizer, separators):
    class Order(pydantic.BaseModel):
        id: int
        note: str
        code: str = pydantic.Field(max_length=9)
        pets: list[Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]]
        skipped: bool = False
        day: datetime.date | None = None
        extra: dict[str, Any] = {}

    value = {"id": -12, "note": 'a "b"\n\\ é🙂', "code": "x, y: 語", "pets": [{"kind": "dog", "weight": 2.5}]}
    value |= {"day": "2024-02-29", "extra": {"k": [1e-5, None, True, {}]}}
    request = {"tokenizer": TOKENIZERS[tokenizer](), "schema": Order.model_json_schema()}
    for escaped in (False, True):
        text = json.dumps(value, separators=separators, ensure_ascii=False)
        text = text.replace("é🙂", r"\u00e9\ud83d\ude42") if escaped else text
        assert probe.ask(**request, allows=text)["allows"]
    assert not probe.ask(**request, allows=text.replace("2024", "2023"))["allows"]


def nested(depth, wrap):
    schema = {"type": "null"}
    for level in range(depth):
        schema = wrap(schema, level)
    return schema


DOUBLING = {
    f"d{i}": {"anyOf": [{"$ref": f"#/$defs/d{i + 1}", "minimum": k} for k in (1, 2)]} for i in range(15)
}
FOURFOLD = {f"d{i}": {"allOf": [{"$ref": f"#/$defs/d{i + 1}"}] * 4} for i in range(8)} | {"d8": {}}
REFUSALS = [
    ({"enum": list(range(2000)), "$ref": "#/$defs/d0", "$defs": FOURFOLD}, "takes too long"),
    ({"properties": {"a": {"not": {"type": "null"}}}}, 'at #/properties/a: "not"'),
    ({"if": {"type": "null"}, "then": False}, '"if"'),
    ({"type": "array", "uniqueItems": True}, '"uniqueItems"'),
    ({"type": "array", "contains": {"type": "null"}}, '"contains"'),
    ({"type": "number", "multipleOf": 0.01}, '"multipleOf"'),
    ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, '"oneOf"'),
    ({"oneOf": [{"type": "number"}, {"enum": [1, "a"]}]}, '"oneOf"'),
    ({"type": "object", "minProperties": 2}, '"minProperties"'),
    ({"type": "object", "dependentRequired": {"a": ["b"]}}, '"dependentRequired"'),
    ({"unevaluatedProperties": False}, '"unevaluatedProperties"'),
    ({"type": "string", "pattern": "(?=a)b"}, '"pattern": lookahead'),
    ({"type": "string", "pattern": r"(a)\1"}, r'"pattern": \1'),
    ({"type": "string", "pattern": "a^b"}, '"pattern": ^'),
    ({"type": "string", "pattern": "^(ab)+$", "maxLength": 5}, "maxLength"),
    ({"$ref": "other.json"}, '"$ref" to other.json'),
    ({"$ref": "#/$defs/a"}, "does not exist"),
    ({"anyOf": [{"$ref": "#"}]}, "circle"),
    ({"type": "str"}, '"type" must be'),
    ({"type": "integer", "minimum": 2, "maximum": 1}, "no value"),
    ({"properties": {"a": {"$ref": "#"}}, "required": ["a"], "type": "object"}, "no value"),
    ({"enum": list(range(5000))}, '"enum" is too large'),
    ({"properties": {f"p{i}": {} for i in range(20_000)}}, "too large"),
    ({"type": "string", "pattern": r"^((\w\w){200}x?){200}$"}, "too large"),
    ({"$ref": "#/$defs/d0", "$defs": DOUBLING | {"d15": {"type": "integer"}}}, "too large"),
    (nested(120, lambda inner, _: {"items": inner}), "nested"),
]


@pytest.mark.parametrize(("schema", "cause"), REFUSALS, ids=[cause for _, cause in REFUSALS])
def test_what_cannot_be_enforced_is_refused_by_name(probe, schema, cause):
    with pytest.raises(RefusedError, match=re.escape(cause)):
        probe.ask(schema=schema)
