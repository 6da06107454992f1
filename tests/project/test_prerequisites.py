"""The suite's own rule: a test skips only for a declared prerequisite."""

import pytest


@pytest.fixture
def run(pytester, monkeypatch):
    """Runs a file of tests outside CI, on a machine that has no programs and no reference data."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PATH", str(pytester.path))
    for name in ("CI", "SHARED"):
        monkeypatch.delenv(name, raising=False)

    def run(*lines):
        pytester.makepyfile("\n".join(["import pytest", "from prerequisites import require", *lines]))
        return pytester.runpytest("-p", "prerequisites", "--strict-markers", "-rs")

    return run


@pytest.mark.parametrize(
    "source",
    [
        "def test(): pytest.skip('no network')",
        "def test(): pytest.importorskip('absent')",
        "def test(): import unittest; raise unittest.SkipTest('no network')",
        "@pytest.mark.skip\ndef test(): pass",
        "@pytest.mark.skipif(True, reason='needs mpirun')\ndef test(): pass",
        "@pytest.mark.parametrize('file', [])\ndef test(file): pass",
        "@pytest.fixture\ndef model(): pytest.skip('no network')\ndef test(model): pass",
        "pytest.importorskip('absent')\ndef test(): pass",
    ],
)
def test_an_undeclared_skip_fails(run, source):
    result = run(source)
    assert result.ret != 0
    assert "skipped" not in result.parseoutcomes()
    assert "may skip only for a prerequisite" in result.stdout.str()


def test_a_missing_prerequisite_skips_and_is_named(run):
    result = run(
        "@pytest.fixture(scope='module')\ndef data(): require('shared')",
        "def test_first(data): assert False",
        "def test_second(data): assert False",
        "@pytest.mark.needs('mpirun')\ndef test_marked(): assert False",
    )
    result.assert_outcomes(skipped=3)
    assert all(words in result.stdout.str() for words in ("in SHARED", "needs mpirun"))


def test_a_prerequisite_that_is_there_lets_the_test_run(run, monkeypatch):
    monkeypatch.setenv("SHARED", "anywhere")
    run("@pytest.mark.needs('shared')\ndef test(): pass").assert_outcomes(passed=1)


def test_an_unknown_prerequisite_fails(run):
    run("def test(): require('luck')").assert_outcomes(failed=1)


def test_what_ci_installs_may_not_be_missing_there(run, monkeypatch):
    monkeypatch.setenv("CI", "true")
    result = run("def test_program(): require('mpirun')", "def test_data(): require('shared')")
    result.assert_outcomes(failed=1, skipped=1)
    assert "mpirun is missing, though CI installs it" in result.stdout.str()
