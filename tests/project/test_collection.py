"""A test that is never collected fails nowhere, and pytest passes over some folders by their names alone."""

from program import ROOT


def test_every_file_with_tests_is_collected(pytestconfig):
    tests = ROOT / "tests"
    files = [file for file in tests.rglob("*.py") if "\ndef test_" in file.read_text()]
    assert tests / "dist/test_ranks.py" in files
    assert [file for file in files if not file.name.startswith("test_")] == []
    paths = {path for file in files for path in (file, *file.parents) if path.is_relative_to(tests)}
    is_ignored = pytestconfig.hook.pytest_ignore_collect
    assert [path for path in paths if is_ignored(collection_path=path, config=pytestconfig)] == []
