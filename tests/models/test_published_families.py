"""Granite 4 and Pythia from their published files, against transformers."""

import json

import pytest
import torch
from program import lathe, rows_of, write_rows
from published import GRANITE, PYTHIA, hub_model
from scoring import assert_close, assert_scores_like, next_token_log_probs
from transformers import AutoModelForCausalLM, AutoTokenizer

pytestmark = pytest.mark.long

TEXTS = [
    "A lathe turns the work against a fixed tool. It's been so since 1300 BC, or for 3325 years.",
    "def area(radius):\n        return 3.14159 * radius ** 2  # nai\u0308ve, 円 🙂<|endoftext|>\n\n\tI'LL",
]
WEIGH = {
    "name": "weigh",
    "description": "Weighs a thing.",
    "parameters": {"type": "object", "properties": {}},
}
CALL = {"type": "function", "function": {"name": "weigh", "arguments": {"what": "otter"}}}
CHATS = [
    {"messages": [{"role": "user", "content": "What is a lathe?"}]},
    {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "How heavy is an otter?"},
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "content": "9 kg"},
        ],
        "tools": [{"type": "function", "function": WEIGH}],
    },
]


@pytest.mark.parametrize("name", [GRANITE, PYTHIA])
def test_ids_chats_and_log_probabilities(tmp_path, name):
    folder = hub_model(name)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    rows = [tokenizer.encode(text) for text in TEXTS]
    assert [json.loads(lathe("tokenize", model=folder, text=text).stdout) for text in TEXTS] == rows
    assert_scores_like(reference, rows, model=folder)

    if name == GRANITE:
        inputs, options = CHATS, {"add_generation_prompt": True, "return_dict": False}
        prompts = [tokenizer.apply_chat_template(c["messages"], c.get("tools"), **options) for c in CHATS]
    else:
        inputs, prompts = [{"prompt": TEXTS[0]}], rows[:1]
    file = write_rows(tmp_path / "prompts.jsonl", inputs)
    done = lathe("generate", model=folder, input=file, temperature=0, max_new_tokens=16, json=True)
    for prompt, sample in zip(prompts, rows_of(done.stdout), strict=True):
        assert sample["prompt_ids"] == prompt
        theirs = reference.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=16)
        assert sample["ids"] == theirs[0, len(prompt) :].tolist()
        with torch.no_grad():
            expected = next_token_log_probs(reference, prompt + sample["ids"])
        assert_close(sample["logprobs"], expected[-len(sample["ids"]) :])
