"""Training against transformers' prompts, on the chat templates of published models."""

import json

import pytest
from jinja2 import TemplateError
from published import SMOLLM2, hub_tokenizer, stock_templates
from text_probe import RefusedError, start_probe
from transformers import AutoTokenizer

TOKENS = {"bos_token": "<|im_start|>", "eos_token": "<|endoftext|>"}
PARAMETERS = {"type": "object", "properties": {"what": {"type": "string", "description": "A load"}}}
TOOLS = [
    {"type": "function", "function": {"name": "weigh", "description": "Weighs", "parameters": PARAMETERS}}
]
CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "weigh", "arguments": {"what": "hay"}}}


def say(role, content, thought=None, **fields):
    thoughts = dict.fromkeys(["reasoning_content", "reasoning", "thinking"], thought) if thought else {}
    return {"role": role, "content": content, **thoughts, **fields}


# Each chat, and the texts that each of its answers must hold.
CHATS = {
    "plain": (
        [
            say("system", "Be brief."),
            say("user", "One?"),
            say("assistant", "Alpha."),
            say("user", "Two?"),
            say("assistant", "Beta."),
        ],
        [["Alpha."], ["Beta."]],
    ),
    "inline": (
        [
            say("user", "One?"),
            say("assistant", "<think>\nPonder.\n</think>\n\nAlpha."),
            say("user", "Two?"),
            say("assistant", "<think>\nMuse.\n</think>\n\nBeta."),
        ],
        [["Ponder.", "Alpha."], ["Muse.", "Beta."]],
    ),
    "field": (
        [
            say("user", "One?"),
            say("assistant", "Alpha.", "Ponder."),
            say("user", "Two?"),
            say("assistant", "Beta.", "Muse."),
        ],
        [["Ponder.", "Alpha."], ["Muse.", "Beta."]],
    ),
    "calls": (
        [
            say("user", "One?"),
            say("assistant", "", "Ponder.", tool_calls=[CALL]),
            say("tool", "22", tool_call_id=CALL["id"], name="weigh"),
            say("assistant", "Beta."),
        ],
        [["Ponder.", "weigh", "hay"], ["Beta."]],
    ),
}


def with_tools_as_text(chat):
    listed = json.dumps(TOOLS, separators=(",", ":"))
    return [chat[0] | {"content": f"Tools:\n{listed}\n\n{chat[0]['content']}"}, *chat[1:]]


def answers_in(examples):
    """The ids before each run of trained tokens, and that run."""
    for example in examples:
        ids, trained = example["ids"], [*example["trained"], False]
        for begin in (i for i in range(1, len(ids)) if trained[i] and not trained[i - 1]):
            yield ids[:begin], ids[begin : trained.index(False, begin)]


@pytest.mark.long
@pytest.mark.parametrize("thinking", [{}, {"enable_thinking": True}, {"enable_thinking": False}], ids=str)
def test_answers_are_whole_and_follow_the_prompts_of_transformers(thinking):
    folder = hub_tokenizer(SMOLLM2)
    reference = AutoTokenizer.from_pretrained(folder)
    compared, faults = 0, {}
    with start_probe() as probe:
        # A diffusion model writes no turn after its prompt, and its template has none.
        for path in (path for path in stock_templates() if not path.stem.startswith("diffusion_")):
            for name, (chat, wanted) in CHATS.items():
                tools = TOOLS if name == "calls" else None
                options = {"chat_template": path.read_text(), "tools": tools, **TOKENS, **thinking}
                try:
                    whole = reference.apply_chat_template(chat, tokenize=False, **options)
                    without_tools = options | {"tools": None}
                    ignored = tools and whole == reference.apply_chat_template(
                        chat, tokenize=False, **without_tools
                    )
                    shown = with_tools_as_text(chat) if ignored else chat
                    prompts = [
                        reference.apply_chat_template(shown[:end], add_generation_prompt=True, **options)[
                            "input_ids"
                        ]
                        for end, message in enumerate(chat)
                        if message["role"] == "assistant"
                    ]
                except (TemplateError, TypeError):
                    continue  # transformers refuses this chat
                if "One?" not in whole:
                    continue  # a multimodal template, which reads only lists of parts
                row = {"messages": chat, "tools": tools, "chat_template_kwargs": thinking}
                try:
                    laid_out = probe.ask(
                        template=path.read_text(), variables=TOKENS, tokenizer=folder, row=row
                    )
                    answers = sorted(
                        answers_in(laid_out["examples"]),
                        key=lambda pair: "Beta." in reference.decode(pair[1]),
                    )
                    texts = [reference.decode(ids) for _, ids in answers]
                    assert len(texts) == len(wanted), texts
                    for text, parts in zip(texts, wanted, strict=True):
                        assert all(text.count(part) >= 1 for part in parts) and "Zq7" not in text, text
                    if not any("ignores tool calls" in loss for loss in laid_out["losses"]):
                        assert [prompt for prompt, _ in answers] == prompts, [
                            reference.decode(ids) for ids in prompts
                        ]
                    compared += 1
                except (AssertionError, RefusedError) as error:
                    faults[f"{path.stem} {name}"] = str(error).split("\n")[0]
    print(f"{compared} chats trained alike")
    assert not faults, "\n".join(f"{name}: {fault}" for name, fault in faults.items())
    assert compared > 0
