"""The README and docs/ as a new user meets them: their links lead somewhere, and their code runs as written.

The long test follows the README in a clean clone of the last commit, and then each page from where the README
ends. With `-s` it prints what it ran, and what it skipped and why.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import manual
import pytest
from program import ROOT

SKIPPED = {
    r"gpu-check|--device cuda": "needs a GPU",
    r"^(srun|sbatch) ": "needs Slurm",
    r"checkpoints/(lit-)?llama/": "needs Meta's weights",
    r"^ollama ": "needs Ollama's server; test_llama_cpp.py starts one",
    r"^sudo ": "changes the system; test_packaging.py does it on request",
    r"^make (test|parity|check-long|sanitize|tsan|lint|fuzz|kernel-check)": "is a suite of its own",
    r"^make bench|^python bench/": "is a benchmark that takes minutes",
    r"^pip install \.": "compiles all of Lathe again; test_install.py does it",
}
# What `mpirun` needs to start two ranks on any one machine, as root too.
LOCAL_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
}
# The first line of a block that belongs in a source file.
SOURCE_PATH = r"// (\S+\.(?:h|cpp))\n"
# It changes the sources, so it comes last.
PAGES = sorted(manual.pages(ROOT), key=lambda page: page == "docs/extending.md")


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    faults = []
    for page in [*PAGES, "examples/README.md"]:
        for path, anchor in manual.links((ROOT / page).read_text()):
            target = (ROOT / page).parent / path if path else ROOT / page
            if not target.exists() or (anchor and anchor not in manual.anchors(target.read_text())):
                faults.append(f"{page}: {path}#{anchor}")
    listed = {path for path, _ in manual.links((ROOT / "README.md").read_text())}
    assert faults + [f"README.md lacks {page}" for page in PAGES[1:] if page not in listed] == []


def quotes(code, source):
    return " ".join(code.split()) in " ".join(source.split())


def test_quoted_sources_are_current():
    quoted = [
        (ROOT / placed[1], code[placed.end() :])
        for page in PAGES
        for _, code in manual.blocks((ROOT / page).read_text())
        if (placed := re.match(SOURCE_PATH, code)) and (ROOT / placed[1]).exists()
    ]
    assert quoted and [file for file, code in quoted if not quotes(code, file.read_text())] == []


class Reader:
    """Follows pages in a clone, with a home folder of its own but the usual caches."""

    def __init__(self, folder):
        self.clone, self.home, self.made_by_readme = folder / "lathe", folder / "home", None
        self.home.mkdir()
        subprocess.run(["git", "clone", "--quiet", ROOT, self.clone], check=True)
        programs = [self.clone / "build", Path(sys.executable).parent, os.environ["PATH"]]
        self.environment = {"XDG_CACHE_HOME": str(Path.home() / ".cache")} | os.environ | LOCAL_MPI
        self.environment |= {"HOME": str(self.home), "PATH": os.pathsep.join(map(str, programs))}
        self.environment |= {"PYTHONPATH": str(self.clone / "build/python"), "NO_PROXY": "127.0.0.1"}
        # So that ccache finds what it compiled for the checkout.
        self.environment |= {"CCACHE_BASEDIR": str(self.clone), "CCACHE_NOHASHDIR": "1"}
        for name in ("MAKEFLAGS", "BUILD"):  # those of the make that started the tests
            self.environment.pop(name, None)
        self.servers = contextlib.ExitStack()

    def start(self, command, **options):
        line = ["bash", "-e", "-o", "pipefail", "-c", command]
        options |= {"cwd": self.clone, "env": self.environment, "stdout": subprocess.PIPE}
        return subprocess.Popen(line, text=True, errors="replace", **options)

    def run(self, command, typed=""):
        started = time.monotonic()
        process = self.start(command, stdin=subprocess.PIPE, stderr=subprocess.STDOUT)
        output = process.communicate(typed)[0]
        assert process.returncode == 0, f"{command}\n{output[-3000:]}"
        print(f"  ran in {time.monotonic() - started:.1f} s: {command.splitlines()[0]}")
        return output

    def serve(self, command):
        """As in a second terminal. The page ends here unless the port is this server's."""
        self.servers.close()
        process = self.start(command.removesuffix("&"), stdin=subprocess.DEVNULL, start_new_session=True)
        self.servers.enter_context(process)
        self.servers.callback(os.killpg, process.pid, signal.SIGTERM)
        assert process.stdout.readline().startswith("listening on "), command
        print(f"  started: {command}")

    def shell(self, script):
        for command in manual.commands(script):
            if reason := next((why for pattern, why in SKIPPED.items() if re.search(pattern, command)), None):
                print(f"  skipped, as it {reason}: {command.splitlines()[0]}")
            elif re.match(r"\S*lathe serve", command):
                self.serve(command)
            else:
                self.run(command, "What does the otter do?\n" if "lathe chat" in command else "")

    def source(self, path, code):
        """A block under a path is that file if it is new, and otherwise quotes it."""
        file = self.clone / path
        if file.exists():
            assert quotes(code, file.read_text()), f"{path} has changed"
        else:
            file.write_text(code)

    def python(self, code):
        if re.search(r"^(import|from) lathe", code, re.MULTILINE):
            self.run("cmake --build build --target lathe_python")  # in place of `pip install .`
        (self.home / "page.py").write_text(code)
        self.run('python "$HOME/page.py"')

    def program(self, cmake, statements):
        """Built against what the page installed."""
        project = "cmake_minimum_required(VERSION 3.22)\nproject(Page LANGUAGES CXX)\n"
        (self.home / "CMakeLists.txt").write_text(project + cmake)
        headers = "#include <lathe/lathe.h>\n#include <cstdio>\n"
        (self.home / "main.cpp").write_text(f"{headers}int main() {{\n{statements}}}\n")
        self.run('cd && cmake -B build -DCMAKE_PREFIX_PATH="$HOME/.local" && make -C build')
        self.run('"$HOME/build/my_program"')

    def follow(self, page):
        """A page's Python is one script, and its C++ statements one program. Both run at its end."""
        print(f"\n{page}")
        joined = {"python": "", "cpp": "", "cmake": ""}
        with self.servers:
            for language, code in manual.blocks((self.clone / page).read_text()):
                if placed := re.match(SOURCE_PATH, code):
                    self.source(placed[1], code[placed.end() :])
                elif language in joined:
                    joined[language] += code
                elif language in ("sh", "bash"):
                    self.shell(code)
                elif language == "diff":
                    self.run("patch -p1", code)
                elif language == "yaml":
                    self.run("lathe finetune --config /dev/stdin --dry-run", code)
            if joined["python"]:
                self.python(joined["python"])
            if joined["cpp"]:
                self.program(joined["cmake"], joined["cpp"])

    def untracked(self):
        status = subprocess.check_output(["git", "status", "--porcelain"], cwd=self.clone, text=True)
        return [line[3:] for line in status.splitlines() if line.startswith("??")]


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    reader = Reader(tmp_path_factory.mktemp("manual"))
    reader.follow("README.md")
    reader.made_by_readme = reader.untracked()
    return reader


@pytest.mark.long
@pytest.mark.parametrize("page", PAGES[1:])
def test_a_page_runs_as_written(reader, page):
    kept = [f"--exclude=/{name}" for name in reader.made_by_readme]
    subprocess.run(["git", "clean", "--quiet", "--force", "-d", *kept], cwd=reader.clone, check=True)
    reader.follow(page)
