"""What all the Python tests share. Their helpers are in tests/support.

The environment gives LATHE_BUILD (the build folder), LATHE_DEVICE (--device; the references always run on
the CPU) and SHARED (the folder of reference data).
"""

import functools
import os
import sys

import pytest
from program import PROGRAM

pytest_plugins = ["prerequisites", "pytester"]

# `import lathe` finds the package in the build folder, here and in the processes that tests start.
PACKAGES = str(PROGRAM.parent / "python")
sys.path.insert(0, PACKAGES)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [PACKAGES, os.environ.get("PYTHONPATH")]))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(name) is the folder of one of VARIANTS. Tests share it, so they copy it before changing it."""
    from tiny_models import VARIANTS, save_tiny_model  # late, as many tests need no PyTorch

    @functools.cache
    def folder_of(name):
        return save_tiny_model(tmp_path_factory.mktemp(name), **VARIANTS[name])

    return folder_of
