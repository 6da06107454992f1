"""Starts lathe serve on a free port of this machine, and talks to it."""

import contextlib
import http.client
import json
import re
import subprocess
import time
from pathlib import Path

import openai
import pytest
from program import command_line, lathe, rows_of

CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
HELLO = [{"role": "user", "content": "Hello"}]
AS_GENERATE = {"skip_special_tokens": False}
# Logits of different batchings differ by the order of f32 sums only.
ACROSS_BATCHINGS = 1e-4


def near(values):
    return pytest.approx(values, abs=ACROSS_BATCHINGS)


def run_on(command, rows, **flags):
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    return rows_of(
        lathe(command, input="/dev/stdin", stdin=lines, json=command == "generate" or None, **flags).stdout
    )


def adapter_flags(adapters):
    return ["--adapter", adapters["wide"], "--adapter", f"narrow={adapters['narrow']}"]


def check_refusal(answer, status, named):
    error = json.loads(answer[1])["error"]
    assert (answer[0], set(error)) == (status, {"message", "type", "param", "code"})
    assert named in error["message"]


class Server:
    def __init__(self, *words, launcher=(), stderr=None, **flags):
        line = [*launcher, *command_line("serve", *words, port=0, **flags)]
        self.process = subprocess.Popen(line, stdout=subprocess.PIPE, stderr=stderr, text=True)
        self.key = flags.get("api_key", "none")
        ready = re.fullmatch(r"listening on (http://127\.0\.0\.1:(\d+))\n", self.process.stdout.readline())
        if not ready:
            self.process.kill()
            raise AssertionError("the server did not say that it listens on loopback")
        self.url, self.port = ready[1], int(ready[2])
        direct = openai.DefaultHttpxClient(trust_env=False)  # not through a proxy
        self.client = openai.OpenAI(
            base_url=ready[1] + "/v1", api_key=self.key, max_retries=0, timeout=60, http_client=direct
        )
        self.model = str(flags["model"])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            self.process.terminate()
            assert self.process.wait(20) == 0
        finally:
            self.process.kill()
            self.process.stdout.close()

    def chat(self, text, extra=None, **settings):
        settings = {"model": self.model, "messages": [{"role": "user", "content": text}]} | settings
        return self.client.chat.completions.create(extra_body=extra, **settings)

    def complete(self, prompt, extra=None, **settings):
        extra = {"return_token_ids": True} | (extra or {})
        return self.client.completions.create(
            prompt=prompt, extra_body=extra, **{"model": self.model} | settings
        )

    def send(self, path, body=None, method=None, headers=None):
        """An open connection, whose answer has not been read. Closing it hangs up."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        body = json.dumps({"model": self.model} | body) if isinstance(body, dict) else body
        headers = {"Authorization": f"Bearer {self.key}"} | (headers or {})
        connection.request(method or ("GET" if body is None else "POST"), path, body, headers)
        return contextlib.closing(connection)

    def call(self, *arguments, **options):
        with self.send(*arguments, **options) as connection:
            answer = connection.getresponse()
            return answer.status, answer.read().decode()

    def post(self, path, body):
        status, text = self.call(path, body)
        assert status == 200, text
        return json.loads(text)

    def prompt_text(self, text="Hello", extra=None, **settings):
        """What the model is shown for a chat."""
        [choice] = self.chat(
            text, {"return_token_ids": True} | (extra or {}), max_tokens=0, **settings
        ).choices
        return self.post("/detokenize", {"tokens": choice.prompt_token_ids})["prompt"]

    def endless(self, **settings):
        """A request that would take minutes."""
        return self.send(
            "/v1/completions", {"prompt": "go", "n": 128, "max_tokens": 8000, "ignore_eos": True} | settings
        )

    def metrics(self):
        lines = [
            line.split(" ") for line in self.call("/metrics")[1].splitlines() if not line.startswith("#")
        ]
        return {name.removeprefix("lathe_"): float(value) for name, value in lines}

    def wait_for(self, **wanted):
        deadline = time.monotonic() + 20
        while not wanted.items() <= (metrics := self.metrics()).items():
            assert time.monotonic() < deadline, f"{wanted} never showed in {metrics}"
            time.sleep(0.01)

    def resident_bytes(self, field="VmRSS"):
        return 1024 * int(
            re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1]
        )
