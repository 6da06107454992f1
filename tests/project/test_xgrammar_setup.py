"""What the build does where it cannot have XGrammar."""

import io
import os
import re
import subprocess
import tarfile

import pytest
from program import ROOT

PROJECT = f"""cmake_minimum_required(VERSION 3.22)
project(Probe NONE)
include("{ROOT}/cmake/XGrammar.cmake")
if(TARGET lathe_xgrammar)
  message(FATAL_ERROR "XGrammar is used")
endif()
"""


@pytest.mark.parametrize("index", ["offline", "another archive"])
def test_the_build_goes_on_without_it_and_says_how_to_get_it(tmp_path, index):
    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    if index == "another archive":
        version = re.search(r"set\(xgrammar_version (\S+)\)", (ROOT / "cmake/XGrammar.cmake").read_text())[1]
        with tarfile.open(tmp_path / f"xgrammar-{version}.tar.gz", "w:gz") as archive:
            for name in ("NOTICE", "PKG-INFO"):
                archive.addfile(tarfile.TarInfo(f"xgrammar-{version}/{name}"), io.BytesIO())
    environment = os.environ | {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}
    done = subprocess.run(
        ["cmake", "-B", "build"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "Building without XGrammar" in done.stdout and "install pip" in done.stdout
    assert ("No matching distribution" if index == "offline" else "DO NOT MATCH THE HASHES") in done.stdout
    assert not list(tmp_path.glob("build/xgrammar-*"))
