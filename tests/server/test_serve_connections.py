"""Connections, origins and the request log of lathe serve."""

import contextlib
import gzip
import http.client
import json
import os
import re
import resource
import socket
import subprocess
import time

import pytest
from serving import CHAT, TEXT, Server, check_refusal

# The client marks /v1/completions as such.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


GZIP = {"Content-Encoding": "gzip"}
PAGE = "http://localhost:3000"
HALF_SENT = [b"", b"GET /hea", b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\n{"]


@pytest.fixture(scope="module", autouse=True)
def room_for_sockets():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))


@contextlib.contextmanager
def stalled_connections(server, count):
    with contextlib.ExitStack() as stack:
        sockets = []
        for i in range(count):
            sockets.append(stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 20)))
            sockets[-1].sendall(HALF_SENT[i % len(HALF_SENT)])
        yield sockets


def with_file_limit(option):
    return ["sh", "-c", f'ulimit {option} && exec "$@"', "sh"]


def headers_of(server, *arguments, **options):
    with server.send(*arguments, **options) as connection:
        answer = connection.getresponse()
        answer.read()
        return answer.status, answer.headers


def test_one_connection_carries_many_calls(scripted):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", scripted.port, timeout=20)) as connection:
        connection.connect()
        first = connection.sock
        for body, status in [
            (b'{"prompt": "M"}', 200),
            (b'{"prompt": "M", "stream": true}', 200),
            (b" " * (5 << 20), 413),
            (b"{", 400),
            (b'{"prompt": "M"}', 200),
        ]:
            connection.request("POST", TEXT, body)
            answer = connection.getresponse()
            assert answer.read() and answer.status == status and connection.sock is first


def test_stalled_connections_hold_no_thread_and_stay_open(model):
    """More than select() could watch, under the usual soft limit on open files."""
    with (
        Server(model=model, launcher=with_file_limit("-Sn 1024")) as server,
        stalled_connections(server, 1100) as sockets,
    ):
        assert server.call("/health")[0] == 200
        assert server.complete("a", max_tokens=1).usage.completion_tokens == 1
        assert len(os.listdir(f"/proc/{server.process.pid}/task")) < os.cpu_count() + 16
        sockets[1].sendall(b"lth HTTP/1.1\r\nHost: a\r\n\r\n")
        assert sockets[1].recv(100).startswith(b"HTTP/1.1 200")


def test_at_the_limit_on_files_the_longest_silent_connection_goes(model):
    with (
        Server(model=model, launcher=with_file_limit("-n 200")) as server,
        server.endless(n=1, max_tokens=1000, stream=True) as running,
    ):
        answer = running.getresponse()
        with stalled_connections(server, 400) as sockets:
            assert server.call("/health")[0] == 200
            assert sockets[0].recv(1) == b""
            assert answer.read().endswith(b"data: [DONE]\n\n")


@pytest.mark.parametrize(("key", "status"), [("wrong", 200), ("secret", 429)])
def test_only_unfinished_bodies_with_the_key_take_room_from_others(server, key, status):
    request = json.dumps({"model": server.model, "prompt": "a", "max_tokens": 0}).encode()
    headers = {"Authorization": f"Bearer {key}", "Content-Length": str(4 << 20)}
    unfinished = b" " * ((4 << 20) - 1)
    with contextlib.ExitStack() as stack:
        for _ in range(64):
            stack.enter_context(server.send(TEXT, unfinished, headers=headers))
        deadline = time.monotonic() + 20  # the server may not have read them all yet
        while server.call(TEXT, gzip.compress(request.ljust(100_000)), headers=GZIP)[0] != status:
            assert status == 429 and time.monotonic() < deadline
            stack.enter_context(server.send(TEXT, unfinished, headers=headers))  # or it refused one
        assert server.call(TEXT, request)[0] == 200
    while server.call(TEXT, request.ljust(100_000))[0] != 200:
        assert time.monotonic() < deadline


def test_headers_are_limited(scripted):
    assert scripted.call("/health", headers={"Padding": "a" * 60_000})[0] == 200
    with contextlib.suppress(ConnectionError):  # it may hang up while the rest is being sent
        assert scripted.call("/health", headers={"Padding": "a" * 100_000})[0] == 431
    assert scripted.call("/health")[0] == 200


@pytest.mark.parametrize(
    ("origin", "host", "status"),
    [
        (None, "models.example", 200),
        ("https://chat.example", "chat.example", 200),
        ("http://localhost:8080", "localhost:8080", 200),
        ("https://other.example", None, 403),
        ("https://other.example", "chat.example", 403),
        (PAGE, None, 403),
        ("null", None, 403),
        ("http://rebound.example", "rebound.example", 403),
        ("http://rebound.example:8000", "rebound.example:8000", 403),
    ],
)
def test_without_a_key_pages_on_other_origins_are_refused(scripted, origin, host, status):
    given = {"Origin": origin, "Host": host, "Content-Type": "text/plain"}
    answer, headers = headers_of(
        scripted, TEXT, {"prompt": "M"}, headers={name: value for name, value in given.items() if value}
    )
    assert (answer, headers["Access-Control-Allow-Origin"]) == (status, None)


def test_cors_lets_its_origins_read_answers_and_errors(model):
    asking = {
        "Authorization": "",
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization, x-stainless-os",
    }
    with Server("--cors", "https://Chat.example:443/", model=model, cors=PAGE, api_key="secret") as server:
        for origin in [PAGE, "https://chat.example"]:
            status, headers = headers_of(server, CHAT, method="OPTIONS", headers=asking | {"Origin": origin})
            assert (status, headers["Access-Control-Allow-Origin"]) == (204, origin)
            assert headers["Access-Control-Allow-Headers"] == "authorization, x-stainless-os"
        for body, key, expected in [
            ({"stream": True}, "secret", 200),
            ({"n": 0}, "secret", 400),
            ({}, "", 401),
        ]:
            sent = {"Origin": PAGE, "Authorization": f"Bearer {key}"}
            status, headers = headers_of(server, TEXT, {"prompt": "a"} | body, headers=sent)
            assert (status, headers["Access-Control-Allow-Origin"], headers["Vary"]) == (
                expected,
                PAGE,
                "Origin",
            )

        other = {"Origin": "http://localhost:3001"}
        check_refusal(server.call(CHAT, method="OPTIONS", headers=asking | other), 403, "--cors")
        status, headers = headers_of(server, "/v1/models", headers=other)  # the key is enough
        assert (status, headers["Access-Control-Allow-Origin"]) == (200, None)
    with Server(model=model, cors="*") as server:
        status, headers = headers_of(server, "/v1/models", headers=other)
        assert (status, headers["Access-Control-Allow-Origin"]) == (200, other["Origin"])


def test_the_log_has_a_line_for_each_request_and_no_secret(model):
    with Server(model=model, served_model_name="tiny", api_key="secret", stderr=subprocess.PIPE) as server:
        assert [entry.id for entry in server.client.models.list()] == ["tiny"]
        answer = server.complete("private", {"ignore_eos": True}, model="tiny", max_tokens=3)
        assert answer.model == "tiny"
        assert server.call(TEXT, {"prompt": "private", "stream": True})[0] == 200  # by its folder
        server.call("/health")
        server.call("/a%0Ab")
        with server.endless(stream=True) as leaving:
            leaving.getresponse().close()
    with server.process.stderr as log:
        text = log.read()
    lines = re.findall(r"^\d{4}-\S+Z 127\.0\.0\.1 (\w+ .+) (\d{3}) [\d.]+s ?(.*)$", text, re.MULTILINE)
    assert sorted(line[:2] for line in lines) == [
        ("GET /a b", "404"),
        ("GET /v1/models", "200"),
        *[(f"POST {TEXT}", status) for status in ["200", "200", "499"]],
    ]
    assert f"id={answer.id} model=tiny prompt=8 cached=0 completion=3" in [line[2] for line in lines]
    assert "secret" not in text and "private" not in text


def test_a_log_that_nobody_reads_stalls_nothing(model):
    with Server(model=model, stderr=subprocess.PIPE) as server, server.process.stderr:
        assert all(server.call("/" + "a" * 200)[0] == 404 for _ in range(400))
