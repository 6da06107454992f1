"""Whatever goes wrong while a result is saved, the folder holds all of the old one or all of the new one."""

import itertools
import shutil
import signal

import pytest
from launching import run
from program import command_line, lathe


def result_in(folder):
    """What a loader finds there."""
    found = [
        file for file in folder.glob("*") if file.is_file() and not file.name.startswith((".", "events"))
    ]
    logs = ("metrics.jsonl", "loss.svg")
    return {file.name: file.read_bytes() for file in found if not file.name.startswith(logs)}


def leftovers(folder):
    found = folder.rglob("*")
    return [
        file for file in found if file.name.startswith(".") or file.suffix == ".partial" or file.is_symlink()
    ]


@pytest.fixture(scope="module")
def commands(small_run, small_tuning, tmp_path_factory):
    """By name: the command, and flags for an old and a new result that differ in several files."""
    other = tmp_path_factory.mktemp("other")
    lathe("pretrain", out=other, steps=1, **small_run | {"hidden": 32})
    (other / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    )
    exports = {"model": other}, {"model": small_tuning["model"]}
    tuning, pretraining = small_tuning | {"steps": 2}, small_run | {"steps": 2}
    return {
        "finetune": ("finetune", tuning | {"lora_alpha": 4, "prompt_style": "alpaca"}, tuning),
        "pretrain": ("pretrain", pretraining | {"hidden": 32}, pretraining),
        "checkpoints": (
            "finetune",
            tuning | {"lora_alpha": 4},
            tuning | {"save_every": 1, "keep": 1, "val_split": 0.3},
        ),
        "export": ("export", *exports),
        "gguf": ("export", *exports),
    }


def break_each_operation(name, kind, replaces, commands, with_faults, tmp_path, links=True):
    command, old_flags, new_flags = commands[name]
    out, start = tmp_path / "out", tmp_path / "start"
    target = {"out": out / "x.gguf" if name == "gguf" else out}
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    if replaces:
        lathe(command, **target, **old_flags)
    shutil.copytree(out, start)
    flags = new_flags | target | {"overwrite": replaces or None}
    lathe(command, **flags)
    old, new, best = result_in(start), result_in(out), result_in(out / "best")
    assert sum(old.get(file) != new.get(file) for file in old | new) >= 2
    seen = []
    for number in itertools.count(1):
        shutil.rmtree(out)
        shutil.copytree(start, out)
        faults = {"FAULT_ROOT": out, "FAULT_AT": number, "FAULT_KIND": kind, "NO_LINKS": int(not links)}
        broken = with_faults(faults, command, **flags)
        if "fault injected" not in broken.stderr:
            break
        context = f"operation {number}: {broken.stderr}"
        found = result_in(out)
        has_weights = any(file.endswith(".safetensors") for file in found)
        assert found in (old, new) or not (links or has_weights), context
        assert result_in(out / "best").keys() in (set(), best.keys()), context
        seen.append(found == new)
        if kind == "kill":
            assert broken.returncode == -signal.SIGKILL, context
        elif kind == "once" and command != "export":
            assert broken.returncode == 0, context
        else:
            assert broken.returncode in (0, 1, 2), context
            assert not list(out.rglob("*.partial")), context
        if broken.returncode != 0:
            again = with_faults({"NO_LINKS": int(not links)}, command, **flags)
            assert again.returncode == 0, context + again.stderr
        assert (result_in(out), result_in(out / "best")) == (new, best), context
        assert not leftovers(out), context
    assert len(seen) > 10
    assert kind != "kill" or set(seen) == {False, True}


@pytest.mark.parametrize("kind", ["kill", "full"])
@pytest.mark.parametrize("name", ["finetune", "pretrain", "export", "gguf"])
def test_a_result_is_replaced_whole(name, kind, commands, with_faults, tmp_path):
    break_each_operation(name, kind, True, commands, with_faults, tmp_path)


@pytest.mark.parametrize("name, kind", [("finetune", "kill"), ("finetune", "once"), ("export", "kill")])
def test_a_first_result_appears_whole(name, kind, commands, with_faults, tmp_path):
    break_each_operation(name, kind, False, commands, with_faults, tmp_path)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["kill", "full", "once"])
@pytest.mark.parametrize("replaces", [False, True])
def test_checkpoints_and_the_best_step_survive_too(kind, replaces, commands, with_faults, tmp_path):
    break_each_operation("checkpoints", kind, replaces, commands, with_faults, tmp_path)


def test_without_links_old_and_new_files_never_load_together(commands, with_faults, tmp_path):
    break_each_operation("export", "kill", True, commands, with_faults, tmp_path, links=False)


def test_peft_loads_a_result_in_the_middle_of_its_replacement(commands, with_faults, tmp_path):
    from peft import PeftConfig, load_peft_weights

    _, old_flags, new_flags = commands["finetune"]
    lathe("finetune", out=tmp_path / "start", **old_flags)
    alphas = set()
    for number in itertools.count(1):
        out = shutil.copytree(tmp_path / "start", tmp_path / str(number))
        faults = {"FAULT_ROOT": out, "FAULT_AT": number, "FAULT_KIND": "kill"}
        if with_faults(faults, "finetune", out=out, overwrite=True, **new_flags).returncode == 0:
            break
        if (out / "adapter_config.json").is_symlink():
            alphas.add(PeftConfig.from_pretrained(out).lora_alpha)
            assert len(load_peft_weights(str(out), device="cpu")) == 14
    assert alphas == {4, 16}


def test_out_may_be_the_working_directory_or_a_link_and_hold_links(small_run, tmp_path):
    out = tmp_path / "out"
    lathe("pretrain", out=out, steps=1, **small_run)
    (out / "config.json").rename(tmp_path / "blob")
    (out / "config.json").symlink_to("../blob")
    (tmp_path / "link").symlink_to(out)
    blob = (tmp_path / "blob").read_bytes()
    for steps, name in [(2, "."), (3, "../link")]:
        before = result_in(out)
        line = command_line("pretrain", out=name, overwrite=True, steps=steps, **small_run | {"hidden": 32})
        assert "replacing the earlier" in run(line, cwd=out).stderr
        assert result_in(out) != before
        assert not leftovers(out)
    assert (tmp_path / "blob").read_bytes() == blob


def test_a_name_that_ends_in_gguf_gets_a_gguf_file(small_tuning, tmp_path):
    lathe("export", model=small_tuning["model"], out=tmp_path / "x.gguf")
    assert (tmp_path / "x.gguf").read_bytes().startswith(b"GGUF")
    lathe("export", model=small_tuning["model"], format="hf", out=tmp_path / "y.gguf")
    assert (tmp_path / "y.gguf/config.json").exists()
