"""Write the TypedDicts of python/lathe/_types.py from the tables of options in the built package.

Usage: PYTHONPATH=build/python python scripts/python_types.py
"""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

from lathe import _native

FILE = Path(__file__).resolve().parents[1] / "python/lathe/_types.py"
MARK = "# scripts/python_types.py writes the rest of this file from the tables of options.\n"
# Base types, each with the options that some tables share.
SHARED = {
    "Tuning": ["Finetuning", "Dpo", "Kto", "Grpo", "Distillation"],
    "Preferences": ["Dpo", "Kto"],
    "Rollouts": ["Grpo", "Distillation"],
}
BASES = {
    "Loading": "Hardware",
    "Training": "Hardware",
    "Tuning": "Training",
    **dict.fromkeys(["Finetuning", "Preferences", "Rollouts"], "Tuning"),
    **{job: base for base in ("Preferences", "Rollouts") for job in SHARED[base]},
    "Pretraining": "Hardware",
    "Evaluation": "Loading",
}
LINE_LENGTH = 110
POSITIONAL = {"data", "out"}
# By the words that stand for a value in the help.
TYPES = {"N": "int", "X": "float", "[WEIGHT]": "float", "TEXT": "str", "PATH": "StrPath"}
MAPPINGS = {"SCHEMA": "StrPath | Mapping[str, Any]", "ID=BIAS": "Mapping[int, float]"}


def annotation(value_name: str, choices: list[str], is_list: bool, is_path: bool) -> str:
    if value_name in MAPPINGS:
        return MAPPINGS[value_name]
    if choices:
        words = ", ".join(f'"{word}"' for word in choices)
        return f"Literal[{words}]" + (" | bool" if value_name.startswith("[") else "")
    types = list(dict.fromkeys(TYPES[word] for word in value_name.split())) or ["bool"]
    if not is_list:
        return "StrPath" if is_path else types[0]
    items = f"Sequence[{' | '.join(types)}]"
    return f"{types[-1]} | {items}" if types[-1] in ("str", "StrPath") else items


def comment(help_text: str) -> list[str]:
    text = re.sub(r"--([a-z][\w-]*)", lambda flag: flag[1].replace("-", "_"), help_text)
    return textwrap.wrap(text, LINE_LENGTH, initial_indent="    # ", subsequent_indent="    # ")


def declaration(keyword: str, hint: str) -> list[str]:
    """As ruff formats it."""
    line = f"    {keyword}: {hint}"
    return [line] if len(line) <= LINE_LENGTH else [f"    {keyword}: (", f"        {hint}", "    )"]


def tables() -> Iterator[tuple[str, list[tuple[str, str, list[str], bool, bool, str]]]]:
    """The package's own, and each base type before the first table that needs it."""
    described = _native.describe_options()
    for name, rows in described.items():
        for base, jobs in SHARED.items():
            if name == jobs[0]:
                yield base, [row for row in rows if all(row in described[job] for job in jobs)]
        yield name, rows


def current_text() -> str:
    """What the file should hold."""
    lines = [FILE.read_text().partition(MARK)[0] + MARK.rstrip()]
    keywords: dict[str, set[str]] = {"TypedDict": POSITIONAL}
    for name, rows in tables():
        base = BASES.get(name, "TypedDict")
        keywords[name] = keywords[base] | {row[0] for row in rows}
        lines += ["", "", f"class {name}({base}, total=False):"]
        for keyword, value_name, choices, is_list, is_path, help_text in rows:
            if keyword not in keywords[base]:
                lines += comment(help_text)
                lines += declaration(keyword, f"{annotation(value_name, choices, is_list, is_path)} | None")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    FILE.write_text(current_text())
