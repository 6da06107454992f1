"""Times a new process to its first token, with real weights on disk. For transformers, the import counts."""

import sys
from collections.abc import Iterator
from importlib.util import find_spec
from statistics import median

from report import values
from rounds import Round
from runner import Runner, time_output
from tables import note, print_table, summary, verdict
from workloads import LATHE

TRANSFORMERS = "transformers"
MOST_TIME_RATIO = 0.1
PROMPT = "Why is the sky blue?"

PEER = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
name, prompt, device = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype="auto").to(device)
if tokenizer.chat_template:
    chat = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
else:
    inputs = tokenizer(prompt, return_tensors="pt")
ids = model.generate(**inputs.to(device), max_new_tokens=1, do_sample=False)
print(tokenizer.decode(ids[0, -1:]), flush=True)
"""


def lathe_line(runner: Runner, model: str) -> list[str]:
    flags = ["--model", model, "--prompt", PROMPT, "--max-new-tokens", "1", "--temperature", "0"]
    return runner.lathe_line("generate", *flags)


def offline(runner: Runner) -> dict[str, str]:
    return runner.environment() | {"HF_HUB_OFFLINE": "1"}


def measure(runner: Runner, model: str, rounds: int) -> Iterator[Round]:
    lines = {LATHE: lathe_line(runner, model)}
    if find_spec(TRANSFORMERS):
        lines[TRANSFORMERS] = [sys.executable, "-c", PEER, model, PROMPT, runner.device]
    else:
        note("start: transformers is not installed, so Lathe runs alone.")
    # Untimed, so that the files are downloaded and in the page cache. Later runs ask no hub.
    tokens = {who: time_output(line, runner.environment())[0] for who, line in lines.items()}
    if len(set(tokens.values())) > 1:
        note(f"warning: the first tokens differ: {tokens}")
    for number in range(1, rounds + 1):
        turns = {who: time_output(line, offline(runner))[1] for who, line in lines.items()}
        note(f"start {number}/{rounds}: {turns}")
        yield turns


def time_ratios(rounds: list[Round]) -> list[float]:
    return [one[LATHE]["seconds"] / one[TRANSFORMERS]["seconds"] for one in rounds if TRANSFORMERS in one]


def print_results(rounds: list[Round]) -> None:
    programs, ratios = (LATHE, TRANSFORMERS), time_ratios(rounds)
    seconds = [summary(values(rounds, who, "seconds"), "{:.3f}") for who in programs]
    peaks = " / ".join(f"{max(values(rounds, who, 'peak_gib')):.2f}" for who in rounds[0])
    target = f"{MOST_TIME_RATIO}: {verdict(median(ratios) <= MOST_TIME_RATIO)}" if ratios else "-"
    heading = ["Process start", "Lathe, s", TRANSFORMERS, "Ratio", "Peak GiB", "Target"]
    print_table(heading, [["to the first token", *seconds, summary(ratios, "{:.3f}"), peaks, target]])
