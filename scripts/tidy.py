"""Run clang-tidy on the C++ sources under the given paths, many files at a time.

clang-tidy spends much of its time parsing library headers. One generated file that includes many sources pays
for them once.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

CONFIG = Path(__file__).resolve().parents[1] / ".clang-tidy"
# Enough to share the headers' cost, and few enough to keep every core busy to the end.
MOST_FILES = 48
UNNAMED_NAMESPACE = re.compile(r"^namespace \{$(.*?)^\}  // namespace$", re.MULTILINE | re.DOTALL)
# Formatted code starts a declaration in the first column, and its name comes before the first of these marks.
DECLARED_NAME = re.compile(
    r"^(?!TEST|RC_GTEST|INSTANTIATE|template|namespace|using \w+::)"
    r"(?=\w)[^\n]*?(\w+)(?:\(|\[|\{| \{| =| : |;)",
    re.MULTILINE,
)


@dataclass
class Batch:
    flags: list[str]
    files: list[Path] = field(default_factory=list)
    private_names: set[str] = field(default_factory=set)


def clang_tool(name: str) -> Path:
    """The program inside its pinned wheel. The wheel's own launcher needs an old setuptools."""
    program = Path(sysconfig.get_path("platlib"), name.replace("-", "_"), "data/bin", name)
    if not program.exists():
        sys.exit(
            f"{sys.executable} has no {name}. `make lint` installs it, and runs this with the right Python."
        )
    return program


def private_names(file: Path) -> set[str]:
    return set(DECLARED_NAME.findall("".join(UNNAMED_NAMESPACE.findall(file.read_text()))))


def compiler_flags(command: str) -> list[str]:
    words = shlex.split(command)
    flags = words[1 : words.index("-o")]
    # These change nothing that is checked, and would keep files apart.
    return [flag for flag in flags if not re.match(r"-W|-O|-fPI[CE]$|-D\w+_EXPORTS$", flag)]


def sources_of(entry: dict[str, str]) -> list[Path]:
    """Those that one command compiles. CMake names a unity build's file *.cxx."""
    file = Path(entry["file"]).resolve()
    if file.suffix == ".cxx":
        return [Path(name).resolve() for name in re.findall(r'#include "(.+)"', file.read_text())]
    return [file] if file.suffix == ".cpp" else []


def plan_batches(build: Path, paths: list[Path]) -> list[Batch]:
    """Files share a batch if they are compiled alike and their private names differ."""
    batches: list[Batch] = []
    for entry in json.loads((build / "compile_commands.json").read_text()):
        files = [file for file in sources_of(entry) if any(file.is_relative_to(p.resolve()) for p in paths)]
        if not files:
            continue
        flags, names = compiler_flags(entry["command"]), set().union(*map(private_names, files))
        for batch in batches:
            if batch.flags == flags and len(batch.files) < MOST_FILES and not batch.private_names & names:
                break
        else:
            batches.append(batch := Batch(flags))
        batch.files += files
        batch.private_names |= names
    return sorted(batches, key=lambda batch: -len(batch.files))


def is_clean(files: list[Path], flags: list[str]) -> bool:
    with tempfile.NamedTemporaryFile("w", suffix=".cpp") as joined:
        joined.writelines(f'#include "{file}"  // NOLINT(bugprone-suspicious-include)\n' for file in files)
        joined.flush()
        command = [str(clang_tool("clang-tidy")), "--quiet", f"--config-file={CONFIG}", joined.name]
        command += ["--", *flags]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    if len(files) > 1 and "[clang-diagnostic-error]" in done.stdout:
        # Two files may clash in a way that their names did not show.
        half = len(files) // 2
        return all([is_clean(files[:half], flags), is_clean(files[half:], flags)])
    if done.returncode != 0:
        print(done.stdout or done.stderr, end="", flush=True)
    return done.returncode == 0


def check(build: Path, paths: list[Path]) -> bool:
    batches = plan_batches(build, paths)
    if not batches:
        sys.exit(f"{build} compiles no C++ file under {', '.join(map(str, paths))}")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda batch: is_clean(batch.files, batch.flags), batches))
    return all(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", type=Path, nargs="+", help="files or folders")
    parser.add_argument("--build", type=Path, default=Path("build"), help="holds compile_commands.json")
    args = parser.parse_args()
    sys.exit(not check(args.build, args.paths))


if __name__ == "__main__":
    main()
