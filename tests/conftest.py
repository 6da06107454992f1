"""Makes `import lathe` find the package in the build folder, here and in the processes that tests start."""

import functools
import os
import sys
from pathlib import Path

import pytest
from program import PROGRAM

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


@pytest.fixture(scope="session")
def hub_model():
    """hub_model(name) is a published model's folder in the standard cache."""
    from huggingface_hub import snapshot_download

    def folder_of(name):
        try:
            folder = Path(
                snapshot_download(
                    name,
                    allow_patterns=["*config.json", "tokenizer*", "model.safetensors"],
                    ignore_patterns=["*/*"],
                )
            )
        except Exception as error:  # each HTTP library under the hub client has its own errors
            pytest.skip(f"{name} cannot be downloaded: {error}")
        if not (folder / "model.safetensors").exists():
            pytest.skip(f"{name} cannot be downloaded, and the cache lacks its weights")
        return folder

    return folder_of
