"""Check the formatting, lints and types of all the project's code, and that src/ includes only downward."""

import argparse
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import includes
import tidy

ROOT = Path(__file__).resolve().parents[1]


def sources(*folders: str) -> list[Path]:
    files = (file for folder in folders for file in (ROOT / folder).rglob("*"))
    return sorted(file for file in files if file.suffix in (".h", ".cpp", ".cu", ".cuh"))


def passes(*command: str | Path) -> bool:
    return subprocess.run(command, cwd=ROOT, check=False).returncode == 0


def clang_format(*flags: str) -> bool:
    return passes(
        tidy.clang_tool("clang-format"), *flags, *sources("examples", "include", "python", "src", "tests")
    )


def python_tool(*words: str) -> bool:
    return passes(sys.executable, "-m", *words)


def includes_point_downward() -> bool:
    faults = includes.faults(ROOT)
    for fault in faults:
        print(fault)
    return not faults


def type_names_are_unique() -> bool:
    """Two types of one name link without complaint, and then share their inline functions."""
    places: dict[str, Path] = {}
    unique = True
    for file in sources("src"):
        spaces: list[str] = []
        for line in file.read_text().splitlines():
            if opened := re.fullmatch(r"namespace ?([\w:]*) \{(?:  //.*)?", line):
                spaces.append(opened[1])
            elif line.startswith("}  // namespace"):
                spaces.pop()
            elif (defined := re.match(r"(?:class|struct) (\w+)(?: final)?(?: :.*| \{)$", line)) and all(
                spaces
            ):
                name = "::".join([*spaces, defined[1]])
                if places.setdefault(name, file) != file:
                    print(
                        f"{file.relative_to(ROOT)}: {name} is defined in {places[name].relative_to(ROOT)} too"
                    )
                    unique = False
    return unique


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="holds compile_commands.json")
    parser.add_argument("--format", action="store_true", help="format the files instead of checking them")
    args = parser.parse_args()

    checks: dict[str, Callable[[], bool]] = {
        "clang-format": lambda: clang_format("--dry-run", "--Werror"),
        "includes": includes_point_downward,
        "type names": type_names_are_unique,
        "ruff check": lambda: python_tool("ruff", "check", "--quiet"),
        "ruff format": lambda: python_tool("ruff", "format", "--quiet", "--check"),
        "mypy": lambda: python_tool("mypy", "--no-error-summary"),
        "clang-tidy": lambda: tidy.check(
            args.build, [ROOT / name for name in ("examples", "python", "src", "tests")]
        ),
    }
    formatters: dict[str, Callable[[], bool]] = {
        "clang-format": lambda: clang_format("-i"),
        "ruff imports": lambda: python_tool("ruff", "check", "--quiet", "--select", "I", "--fix"),
        "ruff format": lambda: python_tool("ruff", "format", "--quiet"),
    }
    failed = []
    for name, job in (formatters if args.format else checks).items():
        print(name, flush=True)
        if not job():
            failed.append(name)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
