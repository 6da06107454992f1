"""Starts a server on loopback, and times clients of the OpenAI API against it."""

import contextlib
import http.client
import json
import math
import random
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from runner import Figures

HOST = "127.0.0.1"
# In tokens. Each wave of requests has all of these, paired at random, so that every round does the same work.
PROMPTS = [24, 32, 40, 48, 64, 80, 96, 112, 128, 160, 192, 256, 320, 384, 512, 768]
ANSWERS = [16, 16, 24, 24, 32, 32, 40, 48, 48, 56, 64, 64, 80, 96, 112, 128]
CLIENTS = len(PROMPTS)
# Ordinary tokens in any published vocabulary.
IDS = range(1000, 20000)
START_SECONDS = 600

# A prompt, and the length of its answer.
Request = tuple[list[int], int]


def connect(port: int) -> contextlib.closing[http.client.HTTPConnection]:
    return contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=600))


def is_healthy(port: int) -> bool:
    with contextlib.suppress(ConnectionError), connect(port) as connection:
        connection.request("GET", "/health")
        answer = connection.getresponse()
        return bool(answer.read()) and answer.status == 200
    return False


@contextlib.contextmanager
def running(line: list[str], environment: dict[str, str]) -> Iterator[int]:
    """The port of a server that has answered one request."""
    with socket.create_server((HOST, 0)) as free:
        port = free.getsockname()[1]
    line = [*line, "--host", HOST, "--port", str(port)]
    keyless = {name: value for name, value in environment.items() if not name.endswith("_API_KEY")}
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(line, stdout=log, stderr=log, env=keyless) as process,
    ):
        try:
            deadline = time.monotonic() + START_SECONDS
            while not is_healthy(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"{' '.join(line)} did not start:\n{log.read()[-4000:]}")
                time.sleep(0.05)
            run_client(port, [(list(IDS[:16]), 2)])
            yield port
        finally:
            process.kill()


def workload(seed: int, waves: int, scale: float = 1) -> list[list[Request]]:
    """Each client's requests. The prompts are random, so no cache holds a part of one."""
    choose = random.Random(seed)
    clients: list[list[Request]] = [[] for _ in range(CLIENTS)]
    for _ in range(waves):
        lengths = zip(choose.sample(PROMPTS, CLIENTS), choose.sample(ANSWERS, CLIENTS), strict=True)
        for requests, (prompt, answer) in zip(clients, lengths, strict=True):
            requests.append((choose.choices(IDS, k=math.ceil(prompt * scale)), math.ceil(answer * scale)))
    return clients


def run_client(port: int, requests: list[Request]) -> list[float]:
    """Sends each request when the last has ended. Returns the seconds to each one's first token."""
    waits = []
    for prompt, count in requests:
        body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        started, events = time.perf_counter(), list[bytes]()
        with connect(port) as connection:
            connection.request(
                "POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"}
            )
            for line in connection.getresponse():
                if not line.startswith(b"data: {"):
                    continue
                if not events:
                    waits.append(time.perf_counter() - started)
                events.append(line.removeprefix(b"data: "))
        usage = json.loads(events[-1]).get("usage", {}) if events else {}
        if (usage.get("prompt_tokens"), usage.get("completion_tokens")) != (len(prompt), count):
            sys.exit(f"A request for {count} tokens after {len(prompt)} ended with {events[-1:]}.")
    return waits


def time_clients(port: int, clients: list[list[Request]]) -> Figures:
    started = time.perf_counter()
    with ThreadPoolExecutor(len(clients)) as pool:
        waits = [wait for own in pool.map(run_client, [port] * len(clients), clients) for wait in own]
    seconds = time.perf_counter() - started
    return {
        "tokens_per_s": sum(count for requests in clients for _, count in requests) / seconds,
        "first_token_p50": statistics.median(waits),
        "first_token_p95": statistics.quantiles(waits, n=20, method="inclusive")[-1],
    }


def health_ms(port: int, idle: int) -> float:
    """The median time of /health on a new connection, while `idle` others say nothing."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, idle + 256)), hard))
    with contextlib.ExitStack() as stack:
        for _ in range(idle):
            stack.enter_context(socket.create_connection((HOST, port)))
        times = []
        for _ in range(200):
            started = time.perf_counter()
            if not is_healthy(port):
                sys.exit(f"/health failed beside {idle} idle connections.")
            times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times)
