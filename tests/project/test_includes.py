"""The check of `make lint` that folders include only downward."""

import itertools
import shutil

import includes
import pytest
from program import ROOT

# The design, highest first. A folder may include those after it.
DESIGN = ["cli", "server", "api", "check", "bench", "train", "generate", "export", "checkpoints", "adapters"]
DESIGN += ["models", "runtime", "graph", "backends", "ops", "dist", "data", "chat", "text", "hub", "formats"]
DESIGN += ["quant", "core"]


@pytest.fixture
def tree(tmp_path):
    shutil.copy(ROOT / "CMakeLists.txt", tmp_path)
    headers = [f"src/{folder}/own.h" for folder in [*DESIGN, *includes.BACKENDS]]
    for name in [*headers, "include/lathe/model.h", "include/lathe/error.h"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    return tmp_path


def test_the_checkout_passes():
    assert includes.faults(ROOT) == []


def test_every_upward_include_is_caught_and_no_other(tree):
    for folder in DESIGN:
        (tree / "src" / folder / "all.cpp").write_text(
            "".join(f'#include "{other}/own.h"\n' for other in DESIGN)
        )
    assert set(includes.faults(tree)) == {
        f"src/{low}/all.cpp:{DESIGN.index(high) + 1}: may not include src/{high}/own.h"
        for high, low in itertools.combinations(DESIGN, 2)
    }


@pytest.mark.parametrize(
    ("file", "line"),
    [
        ("src/core/a.h", "  #  include <cli/own.h>"),
        ("src/core/a.h", '#include "../cli/own.h"'),
        ("src/core/a.inc", '#include "core/../cli/own.h"'),
        ("src/train/a.cpp", '#include "lathe/model.h"'),
        ("src/backends/cpu/a.cpp", '#include "backends/reference/own.h"'),
        ("include/lathe/model.h", '#include "core/own.h"'),
        ("src/unlisted/a.h", ""),
    ],
)
def test_other_ways_up_are_caught(tree, file, line):
    (tree / file).parent.mkdir(exist_ok=True)
    (tree / file).write_text(f'#include <vector>\n#include "lathe/error.h"\n{line}\n')
    [fault] = includes.faults(tree)
    assert fault.startswith(file)
