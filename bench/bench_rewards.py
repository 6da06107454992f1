"""The rewards that Lathe and TRL both train with. Given the name of one, this is a --reward-command."""

import json
import re
import shlex
import sys
from collections.abc import Callable


def digits(text: str, _answer: str) -> float:
    """Their share of the characters. It is dense, so nearly every sample has an advantage."""
    return sum(map(str.isdecimal, text)) / (len(text) + 1)


def number(text: str, answer: str) -> float:
    """Whether the last number in the text is the answer."""
    return float(re.findall(r"\d+", text)[-1:] == [answer])


REWARDS: dict[str, Callable[[str, str], float]] = {"digits": digits, "number": number}


def command_for(name: str) -> str:
    return shlex.join([sys.executable, "-IS", __file__, name])


if __name__ == "__main__":
    for row in map(json.loads, sys.stdin):
        print(REWARDS[sys.argv[1]](row["completion"], row["answer"]))
