"""Installs the committed package into new environments, as a user would. Each case compiles Lathe.

CMAKE_ARGS=-DLATHE_CUDA=OFF shortens that.
"""

import os
import shutil
import subprocess
import sys

import pyarrow.json
import pyarrow.parquet
import pytest
from program import ROOT

pytestmark = pytest.mark.long

TUNE = """
import importlib.metadata, pathlib, sys, lathe
package = pathlib.Path(lathe.__file__).parent
assert package.is_relative_to(sys.prefix)
assert (package / "py.typed").exists() and (package / "_native/__init__.pyi").exists()
assert importlib.metadata.version("lathe") == lathe.__version__

lathe.finetune("model", "questions.parquet", "adapter", steps=40, lr=1e-2)
text = "What does the otter do? The otter rows the ferry."
before, after = (sum(m.score(text)[0][23:]) for m in (lathe.Model("model"), lathe.Model(adapter="adapter")))
assert after > before, (before, after)
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_package_installs_and_tunes_a_model(source, tmp_path):
    (tmp_path / "tmp").mkdir()
    # With the same relative paths as in a checkout's build folder, ccache finds what it compiled there.
    cache = {"SKBUILD_BUILD_DIR": "build", "CCACHE_BASEDIR": str(tmp_path), "CCACHE_NOHASHDIR": "1"}
    environment = {"CXX": "c++"} | os.environ | cache | {"TMPDIR": str(tmp_path / "tmp")}
    del environment["PYTHONPATH"]

    def run(*words):
        subprocess.run([str(word) for word in words], cwd=tmp_path, env=environment, check=True)

    programs = tmp_path / "venv/bin"
    run(sys.executable, "-m", "venv", "venv")
    if source == "wheel":
        run("git", "clone", "--quiet", ROOT, "checkout")
        run(programs / "pip", "wheel", "./checkout", "--wheel-dir", "wheels")
        shutil.rmtree(tmp_path / "checkout")
        run(programs / "pip", "install", "--no-index", *tmp_path.glob("wheels/lathe-*.whl"))
    else:
        run(programs / "pip", "install", f"git+{ROOT.as_uri()}")

    for name in ["island.txt", "questions.jsonl"]:
        shutil.copy(ROOT / "examples" / name, tmp_path)
    rows = pyarrow.json.read_json(tmp_path / "questions.jsonl")
    pyarrow.parquet.write_table(rows, tmp_path / "questions.parquet")
    shape = ["--layers", 2, "--hidden", 64, "--seq", 64]
    run(programs / "lathe", "pretrain", "--data", "island.txt", "--out", "model", "--steps", 20, *shape)
    assert (tmp_path / "venv/lib/lathe/liblathe_http.so").exists()
    run(programs / "python", "-c", TUNE)
    run(programs / "lathe", "finetune", "--model", "model", "--data", "questions.parquet", "--dry-run")
    run(programs / "lathe", "generate", "--adapter", "adapter", "--prompt", "The", "--max-new-tokens", 4)
