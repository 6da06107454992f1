"""How the build chooses an nvcc and the GPUs to compile for, with scripts in place of NVIDIA's programs."""

import os
import subprocess

import pytest
from program import ROOT

CODES = "sm_75 sm_80 sm_86 sm_87 sm_89 sm_90"
UNSUPPORTED = "host_config.h:143:2: error: #error -- unsupported GNU version!"
FAULTS = {
    "old": ({"release": "12.0"}, "is from CUDA 12.0, and Lathe needs 12.3 or later"),
    "broken": ({"release": None}, "does not run"),
    "host": ({"compiling": f"echo 'In file\n{UNSUPPORTED}' >&2; exit 1"}, "unsupported GNU version!"),
    "silent": ({"compiling": "exit 7"}, "cannot compile with c++ (status 7)"),
}
BACKEND = f'include("{ROOT}/cmake/Cuda.cmake")\nif(NOT LATHE_CUDA)\nmessage(STATUS "left out")\nendif()'
CHOICE = f"""include("{ROOT}/cmake/Nvcc.cmake")
option(LATHE_LOCAL_GPU "" ON)
lathe_choose_nvcc(fault)
lathe_choose_architectures()
message(STATUS "chose ${{CMAKE_CUDA_COMPILER}} for ${{CMAKE_CUDA_ARCHITECTURES}}.")"""


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def nvcc(folder, release="12.4", codes=CODES, compiling="exit 0"):
    banner = f"echo 'Cuda compilation tools, release {release}, V{release}.1'" if release else "exit 127"
    cases = f"--version) {banner};;\n--list-gpu-code) printf '%s\\n' {codes};;\n*) {compiling};;"
    return script(folder / "bin/nvcc", f"case $1 in\n{cases}\nesac")


@pytest.fixture
def configure(tmp_path):
    """Configures a project of those lines. The programs in tmp_path/bin come first."""

    def configure(lines, *flags, status=0, **variables):
        (tmp_path / "CMakeLists.txt").write_text(
            f"cmake_minimum_required(VERSION 3.22)\nproject(X NONE)\nset(CMAKE_CXX_COMPILER c++)\n{lines}\n"
        )
        environment = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"} | variables
        command = ["cmake", "-S", tmp_path, "-B", tmp_path / "build", *flags]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + " ".join(done.stderr.split())

    return configure


@pytest.mark.parametrize("fault", FAULTS)
def test_an_unusable_nvcc_leaves_cuda_out_unless_it_was_asked_for(configure, tmp_path, fault):
    options, cause = FAULTS[fault]
    compiler = nvcc(tmp_path, **options)
    output = configure(BACKEND, CUDACXX=compiler)
    (line,) = [line for line in output.splitlines() if "CUDA" in line]
    assert line.startswith(f"-- Building without the CUDA backend: {compiler} ") and cause in line
    assert "left out" in output
    assert cause in configure(BACKEND, "-DLATHE_CUDA=ON", status=1, CUDACXX=compiler)


def test_a_newer_nvcc_is_found_behind_an_old_one(configure, tmp_path):
    nvcc(tmp_path / "old", release="11.8")
    newer = nvcc(tmp_path / "new", release="12.3")
    path = f"{tmp_path}/old/bin:{tmp_path}/new/bin:{os.environ['PATH']}"
    assert f"chose {newer} " in configure(CHOICE, PATH=path)


@pytest.mark.parametrize(
    ("gpus", "codes", "expected"),
    [
        ("exit 9", CODES, "80-real;89-real;90"),
        ("exit 9", f"{CODES} sm_100 sm_120", "80-real;89-real;90;120-real"),
        ("echo 8.6; echo 8.6", CODES, "86"),
        ("echo 7.5; echo 8.0; echo 12.0", f"{CODES} sm_120 sm_100", "80;120"),
        ("echo 12.0", CODES, "90"),
        ("echo 7.5", CODES, "80-real;89-real;90"),
        ("echo 'NVML library version: 535.8'; exit 18", CODES, "80-real;89-real;90"),
    ],
)
def test_the_default_architectures_follow_the_local_gpus(configure, tmp_path, gpus, codes, expected):
    nvcc(tmp_path, codes=codes)
    script(tmp_path / "bin/nvidia-smi", gpus)
    assert f" for {expected}." in configure(CHOICE)


def test_a_package_ignores_the_local_gpu_and_the_user_overrides_both(configure, tmp_path):
    nvcc(tmp_path)
    script(tmp_path / "bin/nvidia-smi", "echo 8.6")
    assert " for 86." in configure(CHOICE)
    assert " for 80-real;89-real;90." in configure(CHOICE, "-DLATHE_LOCAL_GPU=OFF")
    assert " for 90." in configure(CHOICE, CUDAARCHS="90")
    assert " for 80;89." in configure(CHOICE, "-DCMAKE_CUDA_ARCHITECTURES=80;89", CUDAARCHS="90")
