"""Requests that lathe serve refuses."""

import json

from sampling_models import VOCABULARY
from serving import CHAT, HELLO, RESPONSES, TEXT

# Path, body, status, and what the message must name.
BAD_REQUESTS = [
    (CHAT, b'{"messages": [', 400, "not valid JSON"),
    (CHAT, b'{"messages": "\xff"}', 400, "not valid JSON"),
    (CHAT, b"", 400, "not valid JSON"),
    (CHAT, b"[]", 400, "JSON object"),
    (CHAT, b"[" * 5000, 400, "nested"),
    (CHAT, {"metadata": dict.fromkeys(range(20001))}, 400, "keys"),
    (CHAT, {}, 400, "messages"),
    (CHAT, {"messages": [{"role": "ghost", "content": "a"}]}, 400, "ghost"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "Only text"),
    (CHAT, {"messages": HELLO, "model": "missing"}, 404, "missing"),
    (CHAT, {"messages": HELLO, "model": None}, 400, "model"),
    (CHAT, {"messages": HELLO, "top_logprobs": 2}, 400, "logprobs"),
    (CHAT, {"messages": HELLO, "response_format": {"type": "yaml"}}, 400, "response_format.type"),
    (CHAT, {"messages": HELLO, "response_format": {"type": "json_schema"}}, 400, "schema"),
    (CHAT, {"messages": HELLO, "functions": [{"name": "f"}]}, 400, "Send tools"),
    (
        CHAT,
        {"messages": HELLO, "continue_final_message": True, "add_generation_prompt": True},
        400,
        "excludes",
    ),
    (CHAT, {"messages": HELLO, "guided_regex": "a", "guided_choice": ["b"]}, 400, "another constraint"),
    (CHAT, {"messages": HELLO, "structured_outputs": {"grammar": "a"}}, 400, "structured_outputs.grammar"),
    (CHAT, {"messages": HELLO, "tool_choice": "required"}, 400, "tool_choice"),
    (TEXT, {"prompt": []}, 400, "empty"),
    (TEXT, {"prompt": [VOCABULARY]}, 400, "ids"),
    (TEXT, {"prompt": [1, -1]}, 400, "ids"),
    (TEXT, {"prompt": "c" * 8192, "stream": True}, 400, "context"),
    (TEXT, {"prompt": "a", "n": 128, "max_tokens": 500, "logprobs": 20}, 400, "or stream"),
    (CHAT, {"messages": HELLO, "tools": json.dumps(dict.fromkeys(range(20001)))}, 400, "20000 keys"),
    (TEXT, {"prompt": ["a"] * 9, "n": 128}, 400, "1024"),
    (TEXT, {"prompt": "a", "echo": True, "logprobs": 0, "logprobs_kind": "tempered"}, 400, "raw only"),
    (RESPONSES, {}, 400, "input"),
    (RESPONSES, {"input": "a", "previous_response_id": "resp_1"}, 400, "stores no state"),
    (RESPONSES, {"input": "a", "tools": [{"type": "web_search"}]}, 400, "type function"),
    (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, 400, "item_reference"),
    (RESPONSES + "/resp_1", None, 404, "stores no responses"),
    ("/tokenize", {}, 400, "prompt"),
    ("/detokenize", {"tokens": [VOCABULARY]}, 400, "ids"),
    *[
        (TEXT, {"prompt": "a", name: value}, 400, name)
        for name, value in [
            ("n", 129),
            ("n", 1.5),
            ("max_tokens", -1),
            ("temperature", "hot"),
            ("top_p", -1),
            ("seed", "a"),
            ("stream", 1),
            ("stop", [1]),
            ("logit_bias", {"1": 101}),
            ("logit_bias", {"a": 1}),
            ("logit_bias", {VOCABULARY: 1}),
            ("stop_token_ids", [-1]),
            ("best_of", 3),
            ("mirostat", 2),
        ]
    ],
    (TEXT, None, 405, "POST"),
    ("/v1/embeddings", {}, 404, "/v1/embeddings"),
]
