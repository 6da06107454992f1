"""The tiny models and servers that the tests of lathe serve share."""

import pytest
from program import lathe, write_rows
from sampling_models import (
    save_random,
    save_scripted,
)
from serving import Server, adapter_flags
from tool_models import save_caller


@pytest.fixture(scope="module", autouse=True)
def own_matmuls():
    """Lathe's own matmuls, unlike oneDNN's, give the same result in any batch."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LATHE_PRODUCTS", "own")
        yield


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save_random(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def adapters(model, tmp_path_factory):
    """Folders by name. They differ in rank and in the layers they adapt."""
    folder = tmp_path_factory.mktemp("adapters")
    data = write_rows(folder / "rows.jsonl", [{"prompt": "Left?", "completion": "Right."}])
    for name, rank, targets in [("wide", 8, None), ("narrow", 2, "k_proj,v_proj")]:
        lathe(
            "finetune",
            model=model,
            data=data,
            out=folder / name,
            steps=5,
            lr=0.02,
            lora_rank=rank,
            lora_targets=targets,
        )
    return {name: folder / name for name in ["wide", "narrow"]}


@pytest.fixture(scope="module")
def server(model, adapters):
    with Server(*adapter_flags(adapters), model=model, api_key="secret") as running:
        yield running


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    with Server(model=save_scripted(tmp_path_factory.mktemp("scripted"))) as running:
        yield running


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    with Server(model=save_caller(tmp_path_factory.mktemp("caller"))) as running:
        yield running
