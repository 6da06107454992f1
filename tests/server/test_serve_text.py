"""Where a served sample ends, and what its text holds."""

import pytest
from sampling_models import (
    BOS,
    CONFIG_END,
    END,
    FIRST_END,
    PIECES,
    SECOND_END,
)

# The client marks /v1/completions as such.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.mark.parametrize(
    ("prompt", "settings", "pieces", "finish", "fired"),
    [
        ("E", {}, ["😀", "!"], "stop", END),
        ("E", {"max_tokens": 1}, ["\ufffd"], "length", None),
        ("Q", {"stop": "\n"}, ["w", "?"], "stop", "\n"),
        ("S", {"stop": ["zz", "END"]}, ["o"], "stop", "END"),
        ("H", {"stop": "<<"}, ["<"], "stop", END),
        ("1", {}, [], "stop", CONFIG_END),
        ("2", {}, [], "stop", FIRST_END),
        ("3", {}, [], "stop", SECOND_END),
        ("4", {}, [], "stop", END),
    ],
)
def test_split_characters_stop_strings_and_end_tokens(scripted, prompt, settings, pieces, finish, fired):
    for ask, whole_text, piece_text in [
        (scripted.chat, lambda choice: choice.message.content, lambda choice: choice.delta.content),
        (scripted.complete, lambda choice: choice.text, lambda choice: choice.text),
    ]:
        [whole] = ask(prompt, **settings).choices
        chunks = [chunk.choices[0] for chunk in ask(prompt, stream=True, **settings)]
        assert whole_text(whole) == "".join(pieces)
        assert [piece_text(chunk) for chunk in chunks if piece_text(chunk)] == pieces
        assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [finish]
        assert (whole.finish_reason, getattr(whole, "stop_reason", None)) == (finish, fired)


def test_log_probabilities_hold_each_tokens_raw_bytes(scripted):
    entries = scripted.chat("E", logprobs=True).choices[0].logprobs.content
    assert [bytes(entry.bytes) for entry in entries] == [b"\xf0\x9f", b"\x98\x80", b"!", b"<end>"]
    listed = scripted.complete("E", logprobs=1).choices[0].logprobs
    assert listed.tokens == [r"bytes:\xf0\x9f", r"bytes:\x98\x80", "!", "<end>"]
    assert listed.text_offset == [0, 1, 1, 2]


def test_ids_are_those_sampled_and_not_those_of_their_text(scripted):
    [choice] = scripted.complete("M", logprobs=0).choices
    assert (choice.text, choice.token_ids) == ("ab", [ord("a"), ord("b"), END])
    assert len(choice.logprobs.token_logprobs) == 3
    assert scripted.complete("ab").choices[0].prompt_token_ids == [BOS, PIECES.index(b"ab")]
    assert scripted.complete([ord("a"), ord("b")]).choices[0].prompt_token_ids == [ord("a"), ord("b")]
    assert scripted.complete("M", echo=True).choices[0].text == "Mab"


def test_special_tokens_are_left_out_unless_asked_for(scripted):
    settings = {"max_tokens": 3, "logprobs": 0}
    [choice] = scripted.complete("M", {"ignore_eos": True}, **settings).choices
    assert (choice.text, choice.token_ids[-1]) == ("ab", END)
    [choice] = scripted.complete("M", {"ignore_eos": True, "skip_special_tokens": False}, **settings).choices
    assert choice.text == "ab<end>"
    [choice] = scripted.chat("M", logit_bias={BOS: 100}, max_tokens=3).choices
    assert (choice.message.content, choice.finish_reason) == ("", "length")


def test_stop_token_ids_end_a_sample(scripted):
    [choice] = scripted.complete("S", {"stop_token_ids": [ord("D")], "ignore_eos": True}).choices
    assert (choice.text, choice.finish_reason, choice.stop_reason) == ("oEN", "stop", ord("D"))


def test_min_tokens_puts_off_the_end(scripted):
    settings = {"logit_bias": {END: 100}, "temperature": 0}
    assert scripted.complete("S", **settings).choices[0].token_ids == [END]
    assert scripted.complete("S", {"min_tokens": 2}, **settings).choices[0].text == "oEN"


def test_logit_bias_forces_and_bans(scripted):
    assert scripted.complete("M", logit_bias={ord("z"): 100}, max_tokens=3).choices[0].text == "zzz"
    assert scripted.complete("M", logit_bias={ord("a"): -100, ord("H"): 20}).choices[0].text == "H<"
