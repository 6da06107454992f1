"""The command line, Python and C++ take the same options, and mean the same by them."""

import inspect
import itertools
import json
import re
import subprocess

import lathe
import pytest
import python_types
from program import DEVICE, PROGRAM, ROOT, command_line, metrics_of, rows_of

HARDWARE = {"device": DEVICE, "dtype": "f32"}
QUESTIONS, ISLAND = ROOT / "examples/questions.jsonl", ROOT / "examples/island.txt"

COMMAND_ONLY = {
    "help": "is for a terminal",
    "config": "reads flags from a file, where a program has its own variables",
    "trace": "is written when the command ends",
    "rank_timeout": "needs several ranks",
    "tensor_parallel": "needs several ranks",
}
ROW_FLAGS = {"prompt_key", "input_key", "system_key", "history_key", "encoding"}
# It needs several ranks too, but only training has it.
PIPELINE = "pipeline_parallel"
# The library takes these as arguments, or returns what they print.
ARGUMENTS = {
    "finetune": {"model"},
    "pretrain": set(),
    "generate": {"model", "prompt", "input", "json", *ROW_FLAGS},
}
# C++ takes token ids, so encode_chat() and encode() do this.
PYTHON_ONLY = {"system", "raw"}


def command(name, status=0, **options):
    line = command_line(name, **{key: value for key, value in options.items() if not isinstance(value, list)})
    for key, value in options.items():
        if isinstance(value, list):
            line += ["--" + key.replace("_", "-"), *map(str, value)]
    done = subprocess.run(line, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


def cpp(call, model="", **structs):
    """Runs tests/api/probe. `structs` are `hardware`, `loading` and `options`, which is the call's own."""
    line = [PROGRAM.parent / "tests/options_probe", call, model]
    for struct, options in ({"hardware": HARDWARE} | structs).items():
        for name, value in options.items():
            text = "\n".join(map(str, value)) if isinstance(value, list) else str(value)
            line += ["call" if struct == "options" else struct, name, type(value).__name__, text]
    return subprocess.run(line, capture_output=True, text=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("model")
    command("pretrain", data=ISLAND, out=out, seq=64, steps=30, lr=1e-2, layers=2, hidden=32, heads=2)
    return out


def flags_of(name):
    """Spelt as keywords."""
    text = subprocess.run([PROGRAM, name, "--help"], capture_output=True, text=True, check=True).stdout
    return {flag.replace("-", "_") for flag in re.findall(r"^  (?:-\w,)?--?([\w-]+)", text, re.MULTILINE)}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_python_and_cpp_take_every_flag(name, folder, tmp_path):
    """A value of the wrong type is refused in other words than an unknown name is."""
    flags = flags_of(name)
    assert len(flags) > 25
    assert COMMAND_ONLY.keys() | ARGUMENTS[name] <= flags
    model = lathe.Model(folder, **HARDWARE)
    calls = {
        "finetune": [lambda data="x", out=tmp_path, **given: lathe.finetune(folder, data, out, **given)],
        "pretrain": [lambda data="x", out=tmp_path, **given: lathe.pretrain(data, out, **given)],
        "generate": [
            lambda **given: model.generate("a", **given),
            lambda **given: lathe.Model(folder, **given),
        ],
    }

    def python_refusals(keyword):
        for call in calls[name]:
            with pytest.raises(TypeError) as refusal:
                call(**{keyword: object()})
            yield str(refusal.value)

    def cpp_refusals(keyword):
        needed = {} if name == "generate" else {"options": {"data": "x"}}
        # One of the two values is wrong for any option.
        for wrong, struct in itertools.product((["a"], 1.5), ("options", "hardware", "loading")):
            yield cpp(name, folder, **needed | {struct: {keyword.replace("_", "-"): wrong}}).stderr

    for keyword in flags - COMMAND_ONLY.keys() - {PIPELINE} - ARGUMENTS[name]:
        if name == "generate" and keyword in PYTHON_ONLY:
            assert keyword in inspect.signature(lathe.Model.generate).parameters
            continue
        for refusals in (python_refusals, cpp_refusals):
            assert any(text.startswith(f"{keyword} cannot be") for text in refusals(keyword)), keyword


def test_the_typed_dicts_are_current():
    assert python_types.FILE.read_text() == python_types.current_text(), "run scripts/python_types.py"


RUN = {"batch": 4, "batch_ramp": [2, 1, 8], "steps": 8, "lr": 0.01, "min_lr": 1e-3, "warmup_fraction": 0.25}
RUN |= {"schedule": "wsd", "wsd_steps": 3, "wsd_decay": "minus-sqrt", "recompute": True, "max_tokens": 96}
RUN |= {"beta1": 0.8, "beta2": 0.9, "adam_eps": 1e-6, "clip": 0.3, "weight_decay": 0.2, "seed": 2**63 - 1}
RUN |= {"val_split": 0.2, "val_every": 3}
TUNING = {"data": [QUESTIONS, QUESTIONS], "max_length": 80, "no_shuffle": True, "lora_rank": 2}
TUNING |= {"lora_dropout": 0.1, "lora_targets": ["q_proj", "up_proj"]}
PRETRAINING = {"data": [0.7, ISLAND, 0.3, ROOT / "LICENSE"], "seq": 24, "val_sequences": 4, "arch": "gpt"}
PRETRAINING |= {"layers": 1, "hidden": 32, "heads": 4, "kv_heads": 2, "activation": "geglu", "biases": "no"}
PRETRAINING |= {"positions": "rope", "rope_share": 0.5, "dropout": 0.1, "init_std": 0.05}


@pytest.mark.parametrize("name", ["finetune", "pretrain"])
def test_training_gives_the_losses_of_the_command(name, folder, tmp_path):
    options = RUN | (TUNING if name == "finetune" else PRETRAINING)
    model = {"model": folder} if name == "finetune" else {}
    command(name, out=tmp_path / "command", deterministic=True, **model, **options)
    hardware = HARDWARE | {"deterministic": True}
    done = getattr(lathe, name)(out=tmp_path / "python", **model, **options, **hardware)
    probed = cpp(name, folder, options=options | {"out": tmp_path / "cpp"}, hardware=hardware)
    assert probed.returncode == 0, probed.stderr

    def history(run):
        rows = rows_of((tmp_path / run / "metrics.jsonl").read_text())
        return [[row.get(key) for key in ("step", "loss", "val_loss", "lr", "tokens")] for row in rows]

    assert history("python") == history("cpp") == history("command")
    assert (done.steps, done.loss) == (8, metrics_of(tmp_path / "command")[-1]["loss"])


def test_sampling_gives_the_samples_of_the_command(folder):
    options = {"n": 3, "max_new_tokens": 20, "temperature": 1.3, "top_k": 30, "min_p": 0.01, "seed": 4}
    options |= {"frequency_penalty": 0.3, "stop": "r", "batch": 2}
    rows = rows_of(command("generate", model=folder, prompt="The", json=True, **options).stdout)
    expected = [row["ids"] for row in rows]
    assert [sample.ids for sample in lathe.Model(folder, **HARDWARE).generate("The", **options)] == expected
    lines = cpp("generate", folder, options=options).stdout.splitlines()
    assert [list(map(int, line.split())) for line in lines] == expected


@pytest.mark.parametrize("options", [{"system": "Be brief."}, {"raw": True}])
def test_prompts_are_formatted_as_the_command_does(folder, tmp_path, options):
    for file in folder.iterdir():
        (tmp_path / file.name).symlink_to(file)
    (tmp_path / "chat_template.jinja").write_text("{% for m in messages %}<{{ m.content }}>{% endfor %}")
    options = options | {"max_new_tokens": 1}
    [row] = rows_of(command("generate", model=tmp_path, prompt="Hi", json=True, **options).stdout)
    assert lathe.Model(tmp_path, **HARDWARE).generate("Hi", **options)[0].prompt_ids == row["prompt_ids"]


def test_a_trainer_uses_its_options_and_refuses_those_of_a_run(folder):
    def losses(**options):
        trainer = lathe.Trainer(folder, **HARDWARE, **options)
        return [trainer.step([lathe.Example([1, 2], [3, 4, 5])]).loss for _ in range(3)]

    options = {"lr": 0.01, "seed": 1, "beta1": 0.5, "beta2": 0.5, "adam_eps": 1e-3}
    expected = losses(**options)
    assert list(map(float, cpp("trainer", folder, options=options).stdout.split())) == pytest.approx(expected)
    for name in options:
        assert losses(**options | {name: None}) != expected, name
    with pytest.raises(TypeError, match="'schedule'. Only finetune takes it"):
        losses(schedule="linear")
    assert "no option warmup here. Only finetune" in cpp("trainer", folder, options={"warmup": 1}).stderr


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"min_loss_scale": 8, "initial_loss_scale": 4}, "--min-loss-scale is above --initial-loss-scale"),
        ({"wsd_steps": 2}, "--wsd-steps has no effect without --schedule wsd"),
        ({"steps": 2, "samples": 9}, "--steps and --samples both set the length of the run"),
        ({"arch": "lstm", "heads": 2}, "--heads has no effect with --arch lstm"),
        ({"shape": "llama-tiny", "layers": 4}, "--shape says what it is, so leave out --layers"),
        ({"batch_ramp": [1, 2]}, "--batch-ramp takes three numbers"),
    ],
)
def test_checks_across_options_hold_in_every_front_end(tmp_path, options, words):
    options = options | {"data": ISLAND, "out": tmp_path}
    assert words in command("pretrain", status=2, **options).stderr
    assert words in cpp("pretrain", options=options).stderr
    with pytest.raises(lathe.InputError, match=words):
        lathe.pretrain(**options)


def test_one_string_may_list_several_lora_targets(folder, tmp_path):
    lathe.Trainer(folder, lora_targets="q_proj,v_proj", **HARDWARE).save(tmp_path)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["target_modules"] == [
        "q_proj",
        "v_proj",
    ]


def test_a_misspelt_option_gets_a_suggestion(folder):
    with pytest.raises(TypeError, match="'lora_rnak'. Did you mean lora_rank"):
        lathe.Trainer(folder, lora_rnak=4)
    assert "Did you mean top_k?" in cpp("generate", folder, options={"top-kk": 4}).stderr


def test_what_version_0_1_accepted_is_still_accepted(folder, capfd):
    defaults = {"threads": 0, "dtype": "auto", "quantize": "", "max_length": 0, "lora_targets": []}
    lathe.Trainer(folder, device=DEVICE, **defaults)
    lathe.Trainer(folder, method="full", lora_rank=4, **HARDWARE)
    assert "--lora-rank has no effect without --method lora" in capfd.readouterr().err


def test_python_stops_a_run_that_the_command_resumes(folder, tmp_path):
    options = {"data": QUESTIONS, "out": tmp_path, "steps": 4, "batch_ramp": [4, 4, 8], "no_shuffle": True}
    assert "of memory" in lathe.finetune(folder, dry_run=True, **options, **HARDWARE).report
    done = lathe.finetune(folder, stop_after=2, **options, **HARDWARE)
    assert (done.steps, done.stopped_early) == (2, True)

    # Checkpoints of earlier versions have these names and spellings.
    [manifest] = tmp_path.glob("checkpoints/*/checkpoint.json")
    stored = json.loads(manifest.read_text())["settings"]
    expected = {"--method": "lora", "--quantize": "off", "--lora-alpha": "16", "--lr": "0.0002"}
    expected |= {"--batch-ramp": "4 4 8", "--no-shuffle": "true", "--epochs": "unset", "--adam-eps": "1e-08"}
    assert expected.items() <= stored.items()
    assert not {"--max-tokens", "--save-every", "--keep"} & stored.keys()

    reordered = options | {"batch_ramp": [4, 2, 8], "allow_changes": True}
    assert "--batch-ramp was 4 4 8" in command("finetune", status=2, model=folder, **reordered).stderr
    assert "Trained 4 steps" in command("finetune", model=folder, **options).stdout
