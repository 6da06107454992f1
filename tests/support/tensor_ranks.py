"""Runs commands on tensor ranks, and compares them with one process."""

import pytest
from launching import mpirun, run
from program import command_line, lathe, rows_of

GREEDY = {"temperature": 0, "max_new_tokens": 12, "json": True}


def split(command, tensor, replicas=1, **flags):
    return mpirun(tensor * replicas) + command_line(command, tensor_parallel=tensor, threads=1, **flags)


def assert_same_samples(tensor, replicas=1, tolerance=1e-4, **flags):
    one, many = lathe("generate", **flags), run(split("generate", tensor, replicas, **flags))
    expected, found = rows_of(one.stdout), rows_of(many.stdout)
    assert [row["ids"] for row in found] == [row["ids"] for row in expected] != []
    for row, wanted in zip(found, expected, strict=True):
        assert row["logprobs"] == pytest.approx(wanted["logprobs"], abs=tolerance)
    return one, many
