"""The rows that DPO and GRPO are timed on: GSM8K's if they are at hand, or else made-up ones."""

import json
from itertools import pairwise
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def made_up(number: int) -> Row:
    """A sum over three to six days, with its working."""
    days = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"][: 3 + number % 4]
    question, working, total = "A ferry carries crates of apples to the island.", "", 0
    for index, day in enumerate(days):
        crates = 11 + (17 * number + 29 * index) % 80
        question += f" On {day} it takes {crates}."
        working += f"After {day} there are {total} + {crates} = {total + crates} crates.\n"
        total += crates
    return {
        "question": f"{question} How many crates does it carry in all?",
        "answer": f"{working}#### {total}",
    }


def problems(gsm8k: Path | None, count: int) -> list[Row]:
    if not gsm8k:
        return [made_up(number) for number in range(count)]
    return [json.loads(line) for line in gsm8k.read_text().splitlines()[:count]]


def rows_of(workload: str, gsm8k: Path | None, count: int) -> list[Row]:
    """For DPO, the rejected answer is the next problem's."""
    rows = []
    for problem, following in pairwise(problems(gsm8k, count + 1)):
        row: Row = {"prompt": [{"role": "user", "content": problem["question"]}]}
        if workload == "grpo":
            row["answer"] = problem["answer"].rpartition("####")[2].strip()
        else:
            row["chosen"] = [{"role": "assistant", "content": problem["answer"]}]
            row["rejected"] = [{"role": "assistant", "content": following["answer"]}]
        rows.append(row)
    return rows


def write_rows(file: Path, rows: list[Row]) -> Path:
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def read_rows(file: Path) -> list[Row]:
    return [json.loads(line) for line in file.read_text().split("\n") if line]
