"""The file of figures. A run replaces the parts that it measures, and keeps the others."""

import json
import re
import time
from pathlib import Path
from typing import Any

from rounds import Round
from runner import Runner
from tables import note

VERSION = 1


def setting_of(runner: Runner, model: str) -> dict[str, Any]:
    info = runner.lathe("info", "--json")
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    own = {key: info[key] for key in ("device", "dtype", "threads", "instruction_set")}
    return own | {"processor": processor[1] if processor else "", "shape": runner.shape, "model": model}


class Results:
    def __init__(self, file: Path, setting: dict[str, Any]) -> None:
        self.file, self.setting = file, setting
        self.parts: dict[str, list[Round]] = {}
        self.dates: dict[str, str] = {}
        self.measured: set[str] = set()  # by this run
        earlier = json.loads(file.read_text()) if file.exists() else None
        if earlier and (earlier["version"], earlier["setting"]) == (VERSION, setting):
            self.parts, self.dates = earlier["parts"], earlier["dates"]
        elif earlier:
            note(f"{file} is from another machine or other flags, so this run will replace it.")

    def add(self, name: str, one: Round) -> None:
        """Saves at once, so that a run that is stopped keeps what it has measured."""
        if name not in self.measured:
            self.measured.add(name)
            self.parts[name], self.dates[name] = [], time.strftime("%Y-%m-%d %H:%M")
        self.parts[name].append(one)
        whole = {"version": VERSION, "setting": self.setting, "dates": self.dates, "parts": self.parts}
        aside = self.file.with_suffix(".partial")
        aside.write_text(json.dumps(whole, indent=1) + "\n")
        aside.replace(self.file)
