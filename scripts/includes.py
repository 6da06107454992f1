"""Checks that the folders under src/ include only downward, in the order of the top CMakeLists.txt."""

import os
import re
from pathlib import Path

INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)')
BACKENDS = {"backends/reference", "backends/cpu", "backends/cuda"}
# The other public headers are those of src/api.
PUBLIC_HEADERS_OF_CORE = {"error.h", "version.h"}


def folder_order(root: Path) -> list[str]:
    """Lowest first."""
    listed = re.search(r"foreach\(folder ([^)]*)\)", (root / "CMakeLists.txt").read_text())
    return listed[1].split() if listed else []


def resolve(root: Path, file: Path, name: str) -> Path | None:
    """As the compiler finds it, relative to `root`. None for a library's header."""
    for folder in (file.parent, root / "include", root / "src"):
        path = Path(os.path.normpath(folder / name))
        if path.is_file() and path.is_relative_to(root):
            return path.relative_to(root)
    return None


def folder_of(path: Path) -> str:
    if path.parts[0] == "include":
        return "core" if path.name in PUBLIC_HEADERS_OF_CORE else "api"
    return path.parts[1] if path.parts[0] == "src" else path.parts[0]


def is_allowed(order: list[str], file: Path, included: Path) -> bool:
    if file.parts[0] == "include" and included.parts[0] != "include":
        return False  # src/ is not installed
    if len({"/".join(path.parts[1:3]) for path in (file, included)} & BACKENDS) > 1:
        return False  # each backend is checked against the reference, so they share no code
    return folder_of(included) in order[: order.index(folder_of(file)) + 1]


def faults(root: Path) -> list[str]:
    order, found = folder_order(root), []
    for file in sorted(
        file for top in ("include", "src") for file in (root / top).rglob("*") if file.is_file()
    ):
        name = file.relative_to(root)
        if folder_of(name) not in order:
            found.append(f"{name}: its folder is not listed in CMakeLists.txt")
            continue
        for number, line in enumerate(file.read_text(errors="replace").splitlines(), 1):
            included = (match := INCLUDE.match(line)) and resolve(root, file, match[1])
            if included and not is_allowed(order, name, included):
                found.append(f"{name}:{number}: may not include {included}")
    return found
