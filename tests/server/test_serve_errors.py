"""What lathe serve refuses, and how it says so."""

import gzip
import json
import zlib

import brotli
import openai
import pytest
from bad_requests import BAD_REQUESTS
from program import refusal
from serving import CHAT, HELLO, TEXT, check_refusal

# The client marks /v1/completions as such.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

ENCODINGS = {"gzip": gzip.compress, "deflate": zlib.compress, "br": brotli.compress}


@pytest.mark.parametrize(
    ("path", "body", "status", "named"), BAD_REQUESTS, ids=[row[3] for row in BAD_REQUESTS]
)
def test_a_bad_request_gets_an_error_that_names_the_fault(server, path, body, status, named):
    check_refusal(server.call(path, body), status, named)


def test_the_server_outlives_a_failed_step(scripted):
    for stream in [False, True]:
        check_refusal(scripted.call(TEXT, {"prompt": "N", "n": 2, "stream": stream}), 500, "not numbers")
        assert scripted.complete("M").choices[0].text == "ab"
    scripted.wait_for(kv_pages_used=0)


def test_a_failure_stays_with_its_request(scripted):
    settings = {"max_tokens": 1500, "logit_bias": {ord("z"): 100}, "stream": True}
    chunks = iter(scripted.complete("M", **settings))
    text = next(chunks).choices[0].text
    check_refusal(scripted.call(TEXT, {"prompt": "N"}), 500, "not numbers")
    assert text + "".join(chunk.choices[0].text for chunk in chunks) == "z" * 1500


def test_settings_that_change_nothing_pass(server):
    neutral = {
        "logit_bias": {},
        "response_format": {"type": "text"},
        "user": "me",
        "stop": None,
        "audio": None,
        "reasoning_effort": "low",
        "verbosity": "low",
        "functions": [],
        "tools": [],
        "stop_token_ids": [],
        "min_tokens": 0,
        "n": 2,
        "best_of": 2,
    }
    assert server.call(CHAT, {"messages": HELLO, "max_tokens": 1, "top_k": -1} | neutral)[0] == 200


def test_the_body_is_limited_however_it_is_sent(server):
    request = json.dumps({"model": server.model, "prompt": "a"}).encode()
    as_curl_sends = {"Content-Type": "application/x-www-form-urlencoded"}
    assert server.call(TEXT, request.ljust(4 << 20), headers=as_curl_sends)[0] == 200
    large = request.ljust((4 << 20) + 1)
    check_refusal(server.call(TEXT, large), 413, "4.0 MiB")
    check_refusal(server.call(TEXT, iter([large])), 413, "4.0 MiB")
    for name, compress in ENCODINGS.items():
        check_refusal(server.call(TEXT, compress(large), headers={"Content-Encoding": name}), 413, "4.0 MiB")


def test_a_body_may_be_compressed(server):
    request = json.dumps({"model": server.model, "prompt": "a"}).encode()
    for name, compress in ENCODINGS.items():
        packed = compress(request)
        assert server.call(TEXT, packed, headers={"Content-Encoding": name})[0] == 200
        check_refusal(server.call(TEXT, packed[:-9], headers={"Content-Encoding": name}), 400, "Encoding")
    check_refusal(server.call(TEXT, request, headers={"Content-Encoding": "compress"}), 415, "gzip")


def test_the_key_is_needed(server):
    for key in ["secre", "secretsecret"]:
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key=key).completions.create(model=server.model, prompt="a")
    check_refusal(server.call("/metrics", headers={"Authorization": ""}), 401, "key")


def test_bad_flags_are_refused_before_serving(server, model, adapters):
    assert "--port" in refusal("serve", model=model, port=server.port)
    assert "taken" in refusal("serve", "--adapter", adapters["wide"], adapter=adapters["wide"], port=0)
    assert "--context" in refusal("serve", model=model, port=0, cache_tokens=64)
    assert "empty" in refusal("serve", model=model, port=0, api_key="")
    for origin in ["localhost:3000", "http://localhost/page", "http://*.example"]:
        assert "--cors" in refusal("serve", model=model, port=0, cors=origin)
