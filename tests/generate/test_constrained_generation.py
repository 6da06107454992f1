"""Constraints, biases and minimum lengths in `lathe generate` and in Python, on a random model."""

import json
import re
from random import Random

import lathe as package
import pytest
from jsonschema import Draft202012Validator
from program import lathe, refusal, rows_of, write_rows
from random_schemas import random_schema
from sampling_models import CONFIG_END, END, FIRST_END, SECOND_END, VOCABULARY, save_random

STOPS = {END, CONFIG_END, FIRST_END, SECOND_END}
# A random model seldom closes a string by itself.
CLOSING = {ord(character): 4.0 for character in '"]}'} | {END: 4.0}
SCHEMA = {"properties": {"n": {"type": "integer", "minimum": 3, "maximum": 9}}, "required": ["n"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_random(tmp_path_factory.mktemp("random"))


def generate(folder, **flags):
    return rows_of(lathe("generate", model=folder, prompt="Go", json=True, threads=1, **flags).stdout)


def test_over_random_schemas_every_finished_answer_validates(folder):
    model, finished = package.Model(folder, device="cpu", dtype="f32", threads=1), 0
    for seed in range(100):
        schema = random_schema(Random(seed))
        try:
            samples = model.generate(
                "Go", json_schema=schema, logit_bias=CLOSING, n=4, seed=seed, max_new_tokens=96
            )
        except package.InputError:
            continue
        for sample in (sample for sample in samples if sample.finish_reason == "stop"):
            assert Draft202012Validator(schema).is_valid(json.loads(sample.text)), (schema, sample.text)
            finished += 1
    assert finished > 150


def test_each_flag_constrains_every_sample(folder, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    for flags, pattern in [
        ({"json_schema": tmp_path / "schema.json"}, r'\{"n": ?[3-9]\}'),
        ({"json_schema": json.dumps(SCHEMA), "top_k": 3, "top_p": 0.9}, r'\{"n": ?[3-9]\}'),
        ({"json_object": True, "logit_bias": "125=20"}, r"\{\}"),
        ({"regex": r"(ab|é){2}\d"}, r"(ab|é){2}\d"),
        ({"choices": "yes,no", "raw": True}, "yes|no"),
    ]:
        rows = generate(folder, n=12, **flags)
        assert all(re.fullmatch(pattern, row["text"]) and row["finish_reason"] == "stop" for row in rows), (
            rows
        )
    assert {row["text"] for row in rows} == {"yes", "no"}


def test_raw_log_probabilities_stay_the_models_own(folder, tmp_path):
    (row,) = generate(folder, regex="[a-c]{6}", logit_bias="97=3", temperature=0.7)
    ids = write_rows(tmp_path / "ids.jsonl", [{"ids": row["prompt_ids"] + row["ids"]}])
    (scored,) = rows_of(lathe("score", model=folder, input=ids).stdout)
    assert row["logprobs"] == pytest.approx(scored["logprobs"][-len(row["ids"]) :], abs=1e-4)
    (forced,) = generate(folder, choices="xyz", temperature=1, logprobs="filtered")
    assert forced["logprobs"][:3] == [0, 0, 0]


def test_biases_and_minimum_lengths(folder):
    assert generate(folder, logit_bias="120=100", max_new_tokens=5)[0]["text"] == "xxxxx"
    first = generate(folder, max_new_tokens=1)[0]["ids"][0]
    assert generate(folder, logit_bias=f"{first}=-100", max_new_tokens=1)[0]["ids"] != [first]
    for flags in ({}, {"regex": "x*"}):
        for row in generate(folder, logit_bias=f"{END}=100", min_tokens=4, n=3, **flags):
            assert len(row["ids"]) == 5 and row["ids"][-1] == END and not STOPS & set(row["ids"][:-1])
    assert generate(folder, choices="x", min_tokens=4)[0]["text"] == "x"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"json_schema": "missing.json"}, "missing.json"),
        ({"json_schema": '{"type": "array", "uniqueItems": true}'}, '"uniqueItems"'),
        ({"regex": "(a"}, "( is not closed"),
        ({"regex": "a", "choices": "b"}, "only one of"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos"),
        ({"regex": "a", "stop": "a"}, "stop string"),
        ({"logit_bias": "7"}, "--logit-bias 7"),
        ({"logit_bias": f"{VOCABULARY}=1"}, f"ids are 0 to {VOCABULARY - 1}"),
    ],
)
def test_bad_input_is_refused(folder, flags, cause):
    assert cause in refusal("generate", model=folder, prompt="Go", **flags)
