"""What all the Python tests share. Their helpers are in tests/support.

The environment gives LATHE_BUILD (the build folder), LATHE_DEVICE (--device; the references always run on
the CPU) and SHARED (the folder of reference data).
"""

import functools
import os
import sys

import pytest
from program import PROGRAM

pytest_plugins = ["prerequisites", "pytester", "rewards"]

# `import lathe` finds the package in the build folder, here and in the processes that tests start.
PACKAGES = str(PROGRAM.parent / "python")
sys.path.insert(0, PACKAGES)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [PACKAGES, os.environ.get("PYTHONPATH")]))

# The packages are installed without bytecode. Unless it is kept, each process compiles PyTorch's sources.
sys.dont_write_bytecode = False
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

if "PYTEST_XDIST_WORKER" in os.environ:
    # The other workers need the other cores, so no library may fill them or spin on them.
    os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1"}
    os.environ |= {"OMP_WAIT_POLICY": "passive", "OMPI_MCA_mpi_yield_when_idle": "1"}


@pytest.fixture(scope="session", autouse=True)
def own_mpi_session_folder(tmp_path_factory):
    """Launchers that share one fail now and then, when one removes it as another starts."""
    os.environ.update(OMPI_MCA_orte_tmpdir_base=str(tmp_path_factory.mktemp("mpi")))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(name) is the folder of one of VARIANTS. Tests share it, so they copy it before changing it."""
    from tiny_models import VARIANTS, save_tiny_model  # late, as many tests need no PyTorch

    @functools.cache
    def folder_of(name):
        return save_tiny_model(tmp_path_factory.mktemp(name), **VARIANTS[name])

    return folder_of
