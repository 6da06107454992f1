"""Starts lathe serve on a free port of this machine, and talks to it."""

import contextlib
import http.client
import json
import re
import subprocess
import time
from pathlib import Path

import openai
from program import command_line


class Server:
    def __init__(self, *words, **flags):
        self.process = subprocess.Popen(
            command_line("serve", *words, port=0, **flags), stdout=subprocess.PIPE, text=True
        )
        self.key = flags.get("api_key", "none")
        ready = re.fullmatch(r"listening on (http://127\.0\.0\.1:(\d+))\n", self.process.stdout.readline())
        if not ready:
            self.process.kill()
            raise AssertionError("the server did not say that it listens on loopback")
        self.port = int(ready[2])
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

    def resident_bytes(self):
        return 1024 * int(
            re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1]
        )
