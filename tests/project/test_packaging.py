"""What `make install` and `make deb` give a user, tried outside the checkout.

The package is unpacked into a folder. With LATHE_INSTALL_DEB=1, as root, apt installs it and then removes it.
"""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pyarrow.json
import pyarrow.parquet
import pytest
from program import PROGRAM, ROOT, metrics_of
from serving import Server

pytestmark = pytest.mark.long


def run(*words, status=0, **options):
    done = subprocess.run([str(word) for word in words], capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def make(*words):
    run("make", "-C", ROOT, f"BUILD={PROGRAM.parent}", *words)


@pytest.fixture(scope="module")
def deb():
    make("deb")
    return max(PROGRAM.parent.glob("lathe_*.deb"), key=os.path.getmtime)


@pytest.fixture(scope="module", params=["install", "deb"])
def prefix(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    if request.param == "install":
        make("install", f"PREFIX={folder / 'first place'}")
        yield (folder / "first place").rename(folder / "moved")
    elif os.environ.get("LATHE_INSTALL_DEB") == "1":
        assert not Path("/usr/bin/lathe").exists(), "remove the installed lathe first"
        run("apt-get", "install", "--yes", "--no-install-recommends", request.getfixturevalue("deb"))
        yield Path("/usr")
        run("apt-get", "purge", "--yes", "lathe")
        assert not list(Path("/usr/lib").glob("*lathe*"))
    else:
        run("dpkg-deb", "--extract", request.getfixturevalue("deb"), folder)
        yield folder / "usr"


@pytest.fixture(scope="module")
def work(prefix, tmp_path_factory):
    """Holds the examples, and a model that the installed program pretrained."""
    folder = tmp_path_factory.mktemp("work")
    shutil.copytree(ROOT / "examples", folder, dirs_exist_ok=True)
    pyarrow.parquet.write_table(
        pyarrow.json.read_json(folder / "questions.jsonl"), folder / "questions.parquet"
    )
    flags = "--data island.txt --layers 2 --hidden 128 --heads 4 --seq 64 --steps 150 --lr 3e-3 --out model"
    run(prefix / "bin/lathe", "pretrain", *flags.split(), cwd=folder)
    return folder


def test_the_program_tunes_and_serves(prefix, work, monkeypatch):
    flags = "--model model --data questions.jsonl --steps 60 --lr 5e-3 --out tuned"
    run(prefix / "bin/lathe", "finetune", *flags.split(), cwd=work)
    losses = [row["loss"] for row in metrics_of(work / "tuned")]
    assert losses[-1] < losses[0] / 2
    monkeypatch.setattr("program.PROGRAM", prefix / "bin/lathe")
    monkeypatch.chdir(work)
    with Server(model=work / "model") as server:
        assert server.complete("The otter", max_tokens=5).usage.completion_tokens == 5
        mapped = Path(f"/proc/{server.process.pid}/maps").read_text()
        assert re.search(rf"{re.escape(str(prefix))}/lib.*/lathe/liblathe_http.so", mapped)


def test_the_program_reads_parquet_with_the_libraries_that_were_installed(prefix, work):
    line = [prefix / "bin/lathe", "score", "--model", "model", "--input"]
    scores = [
        subprocess.check_output([*line, f"questions.{kind}"], cwd=work) for kind in ("parquet", "jsonl")
    ]
    assert scores[0] == scores[1]
    module = next(prefix.glob("lib*/lathe/liblathe_arrow.so"))
    assert str(PROGRAM.parent) not in run("ldd", module) + run("objdump", "--private-headers", module)
    if list(module.parent.glob("libarrow.so.*")):
        assert (prefix / "share/doc/lathe/arrow/NOTICE.txt").exists()


def test_a_program_built_with_find_package_trains_and_samples(prefix, work):
    run("cmake", "-S", work, "-B", work / "build", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", work / "build")
    linked = set(re.findall(r"NEEDED +lib([\w+]+)", run("objdump", "--private-headers", work / "build/tune")))
    assert linked <= {"lathe", "stdc++", "m", "gcc_s", "c"}
    tune = ["build/tune", "model", "questions.jsonl", "adapter", "What does the otter do?"]
    assert re.search(r"^ The \w+ \w+ the \w+\.$", run(*tune, cwd=work), re.MULTILINE)
    run(*tune[:2], "questions.parquet", "from-parquet", "Why?", cwd=work)
    assert (work / "from-parquet/adapter_model.safetensors").exists()
    # The library's exceptions are caught as their own types.
    assert "absent.jsonl" in run(*tune[:2], "absent.jsonl", "other", "Why?", cwd=work, status=1)


def test_another_minor_version_is_refused(prefix, tmp_path):
    lines = "cmake_minimum_required(VERSION 3.22)\nproject(X NONE)\nfind_package(Lathe 0.0 REQUIRED)\n"
    (tmp_path / "CMakeLists.txt").write_text(lines)
    message = run("cmake", "-S", tmp_path, "-B", tmp_path / "b", f"-DCMAKE_PREFIX_PATH={prefix}", status=1)
    assert "LatheConfig.cmake, version:" in message


def test_the_library_exports_only_what_the_headers_declare(prefix):
    library = next(prefix.glob("lib*/liblathe.so"))
    declared = set(re.findall(r"\w+", "".join(file.read_text() for file in prefix.glob("include/lathe/*.h"))))
    symbols = run("nm", "--dynamic", "--demangle", "--defined-only", "--just-symbols", library).splitlines()
    assert "lathe::version()" in symbols
    for symbol in symbols:
        assert set(re.findall(r"\w+", re.split(r"[([]", symbol)[0])) <= declared, symbol


def test_the_package_names_its_needs_and_holds_the_manual(deb):
    needs = run("dpkg-deb", "--field", deb, "Depends")
    assert all(name in needs for name in ("libcurl4", "libmicrohttpd", "libsentencepiece", "libstdc++6"))
    assert "-dev" not in needs
    files = run("dpkg-deb", "--contents", deb)
    for name in ("LICENSE", "docs/install.md", "examples/questions.jsonl"):
        assert f"./usr/share/doc/lathe/{name}\n" in files
    for name in ("bash-completion/completions/lathe", "zsh/vendor-completions/_lathe", "lathe.fish"):
        assert f"/{name}\n" in files
