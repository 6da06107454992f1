"""`lathe info --check`, as a user runs it. self_check_test.cpp gives it faulty kernels."""

import json

from program import lathe


def test_every_dtype_agrees_and_the_report_holds_no_secret(monkeypatch):
    monkeypatch.setenv("LATHE_API_KEY", "a-secret")
    done = lathe("info", check=True, json=True, dtype=None)
    report = json.loads(done.stdout)
    names = [row["name"] for row in report["checks"]]
    assert report["passed"] and all(0 < row["error"] <= row["limit"] for row in report["checks"])
    assert {"train in f32", "train in bf16", "train in fp16", "sample in bf16"} <= set(names)
    assert any("int4" in name for name in names)
    assert all(report[key] for key in ("version", "compiler", "system", "cpu", "cuda"))
    assert "a-secret" not in done.stdout and done.stderr == ""


def test_dtype_narrows_it_and_settings_are_shown(monkeypatch):
    monkeypatch.setenv("LATHE_ISA", "portable")
    text = lathe("info", check=True, dtype="fp16").stdout
    assert "LATHE_ISA=portable" in text and text.endswith("All agree.\n")
    assert "train in fp16" in text and "train in f32" not in text
