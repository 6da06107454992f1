"""A plan for long sequences would give short ones LongRoPE's long factors, so no default makes one."""

import lathe as package
import pytest
import torch
from program import DEVICE
from scoring import assert_close, random_rows, reference_log_probs
from serving import Server
from tiny_families import all_families

FAMILY = all_families()["phi3-longrope"]
[SHORT, LONG] = random_rows((20, FAMILY.short_length + 5))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return FAMILY.save(tmp_path_factory.mktemp("longrope"))


def test_a_default_cache_and_a_generator_that_has_run_long_sequences(folder):
    reference, model = FAMILY.load(folder), package.Model(folder, device=DEVICE, dtype="f32")
    cache = package.Cache(model)
    with torch.no_grad():
        expected = reference(input_ids=torch.tensor([SHORT])).logits[0]
    assert_close(torch.from_dlpack(cache.extend([(cache.sequence(), SHORT)], logits="all")), expected)
    for prompt in (SHORT, LONG, SHORT):
        [sample] = model.generate([prompt], max_new_tokens=3, ignore_eos=True)
        assert_close(sample.logprobs, reference_log_probs(reference, [prompt + list(sample.ids)])[-3:])


def test_a_servers_default_context(folder):
    with Server(model=folder) as server:
        [choice] = server.complete(SHORT, {"ignore_eos": True}, max_tokens=3, logprobs=0).choices
    expected = reference_log_probs(FAMILY.load(folder), [SHORT + choice.token_ids])
    assert_close(choice.logprobs.token_logprobs, expected[-3:])
