"""What the build does where it cannot have Apache Arrow."""

import os
import platform
import re
import subprocess
import zipfile

import pytest
from program import ROOT

PROJECT = f"""cmake_minimum_required(VERSION 3.22)
project(Probe NONE)
set(CMAKE_DISABLE_FIND_PACKAGE_Parquet ON)
include("{ROOT}/cmake/Arrow.cmake")
if(TARGET lathe_apache_arrow)
  message(FATAL_ERROR "Arrow is used")
endif()
"""


@pytest.mark.parametrize("index", ["offline", "another wheel"])
def test_the_build_goes_on_without_it_and_says_how_to_get_it(tmp_path, index):
    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    if index == "another wheel":
        version = re.search(r"set\(arrow_version (\S+)\)", (ROOT / "cmake/Arrow.cmake").read_text())[1]
        name, tag = f"pyarrow-{version}", f"cp311-cp311-manylinux_2_28_{platform.machine()}"
        with zipfile.ZipFile(tmp_path / f"{name}-{tag}.whl", "w") as wheel:
            wheel.writestr(
                f"{name}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: pyarrow\nVersion: {version}\n"
            )
            wheel.writestr(f"{name}.dist-info/WHEEL", f"Wheel-Version: 1.0\nTag: {tag}\n")
            wheel.writestr(f"{name}.dist-info/licenses/NOTICE.txt", "Not the pinned file")
    environment = os.environ | {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}
    done = subprocess.run(
        ["cmake", "-B", "build"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "Building without Apache Arrow" in done.stdout and "install pip" in done.stdout
    assert not list(tmp_path.glob("build/arrow-*/*.dist-info"))
