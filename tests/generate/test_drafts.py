"""--draft through the command line and the Python package. draft_test.cpp holds the property tests."""

import re

import lathe as package
import pytest
from program import DEVICE, lathe, refusal
from sampling_models import save_random

# A bias makes a few letters recur, so that n-grams have something to copy.
BIASES = ["--logit-bias", "97=12", "--logit-bias", "99=12"]
SAMPLING = {"max_new_tokens": 60, "temperature": 0.8, "ignore_eos": True, "seed": 3}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_random(tmp_path_factory.mktemp("random"))


@pytest.mark.parametrize("source", ["ngram", "model"])
def test_generate_and_chat_print_the_same_with_drafts(model, source):
    draft = {"draft": model if source == "model" else source, "draft_tokens": 4}
    flags = SAMPLING | {"model": model, "prompt": "acacac"}
    drafted = lathe("generate", *BIASES, n=2, **flags | draft)
    assert drafted.stdout == lathe("generate", *BIASES, n=2, **flags).stdout
    assert int(re.search(r"drafts: (\d+) of \d+ tokens accepted", drafted.stderr)[1]) > 0
    chats = [lathe("chat", *BIASES, stdin="more\n", **flags | extra).stdout for extra in (draft, {})]
    assert chats[0] == chats[1]


def test_python_changes_drafts_from_call_to_call(model):
    loaded = package.Model(model, device=DEVICE, dtype="f32")
    expected = [sample.ids for sample in loaded.generate(["one", "two"], **SAMPLING)]
    for draft in ({"draft": "ngram"}, {"draft": model, "draft_tokens": 3}, {"draft": model}, {}):
        assert [sample.ids for sample in loaded.generate(["one", "two"], **SAMPLING | draft)] == expected


def test_bad_drafts_are_refused_by_name(model, tmp_path):
    flags = {"model": model, "prompt": "one"}
    assert "without --draft" in refusal("generate", draft_tokens=4, **flags)
    assert "ngram or a model" in refusal("generate", draft=tmp_path / "missing", **flags)
    tokenizer = save_random(tmp_path) / "tokenizer.json"
    swapped = tokenizer.read_text().replace('"x": 120', '"x": 121').replace('"y": 121', '"y": 120')
    tokenizer.write_text(swapped)
    assert "differ at token 120" in refusal("generate", draft=tmp_path, **flags)
