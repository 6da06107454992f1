"""The project's PyTorch rival, and bench/against.py. No test here judges a time."""

import json
import statistics
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from program import PROGRAM, ROOT, lathe

sys.path.insert(0, str(ROOT / "bench"))

import family_speed  # noqa: E402
import torch_bench  # noqa: E402
from lengths import default_lengths, starting_at  # noqa: E402
from rival import inference, machine, timing, training  # noqa: E402
from rival.models import active_weights, random_model  # noqa: E402
from rival.settings import Settings  # noqa: E402
from rival.shapes import PRESETS, gpt, llama  # noqa: E402
from rounds import limits_of  # noqa: E402
from runner import OWN_RIVAL, Runner  # noqa: E402
from workloads import TORCH, WORKLOADS  # noqa: E402

SMALL = Settings(llama(1, 16, 2, 1, 32, 64, 256), batch=3, micro_batch=2, sequence_length=8, sort=True)
SMALL_GPT = replace(SMALL, config=gpt(1, 16, 2, 256))

# Logs its name, its workload and its first example's length, and reports the next of its speeds.
STAND_IN = """#!{python} -S
import json, pathlib, sys
name, log = pathlib.Path(sys.argv[0]).name, pathlib.Path(sys.argv[0]).with_name("calls")
first = open(sys.argv[sys.argv.index("--lengths") + 1]).read().split()[0] if "--lengths" in sys.argv else "-"
with log.open("a") as file:
    print(name, sys.argv[2], first, file=file)
speeds = {speeds}
speed = speeds[(log.read_text().count(name + " " + sys.argv[2]) - 1) % len(speeds)]
print(json.dumps(dict.fromkeys(["tokens_per_s", "matmul_gflops", "read_gb_per_s", "peak_gib"], speed)))
"""


@pytest.fixture(autouse=True)
def one_thread():
    """On tensors this small, threads would spend their time waiting for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def run_script(name, *words, status=0):
    done = subprocess.run([sys.executable, ROOT / "bench" / name, *words], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


def stand_in(path, speeds):
    path.write_text(STAND_IN.format(python=sys.executable, speeds=speeds))
    path.chmod(0o755)
    return path


def table_of(text):
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]
    return {row[0]: row[1:] for row in rows[3:] if row}


def test_the_default_lengths_have_the_documented_distribution():
    lengths = default_lengths()
    assert (min(lengths), statistics.median(lengths), max(lengths)) == (16, 100, 512)
    assert round(statistics.mean(lengths)) == 119
    assert lengths == default_lengths() != sorted(lengths)
    assert starting_at([1, 2, 3], 4) == [2, 3, 1]


@pytest.mark.parametrize("shape", PRESETS)
def test_a_preset_has_as_many_parameters_as_lathes(shape):
    ours = json.loads(lathe("explain", shape=shape, json=True).stdout)["parameters"]
    model = random_model(Settings(PRESETS[shape], device="meta"), "f32")
    # transformers keeps Gemma 4's scale of each layer as a buffer.
    scales = sum(name.endswith("layer_scalar") for name, _ in model.named_buffers())
    assert model.num_parameters() + scales == ours


@pytest.mark.parametrize("shape", family_speed.TARGETS)
def test_a_familys_preset_has_about_300m_active_weights(shape):
    assert 280e6 < active_weights(PRESETS[shape]) < 320e6


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_each_workload_counts_the_tokens_that_lathe_counts(dtype):
    settings = replace(SMALL, dtype=dtype, lengths=[1, 2, 30, 40])
    finetune = training.finetune(settings)
    assert [finetune.step(), finetune.step()] == [1 + 2 + 30, 40 + 1 + 2]
    assert training.pretrain(settings).step() == inference.prefill(settings).step() == 3 * 8
    assert inference.generate(settings).step() == 3 * 128


def test_an_end_of_sequence_token_does_not_shorten_decoding():
    config = SMALL.config | {"eos_token_id": list(range(64))}
    assert inference.generate(replace(SMALL, config=config)).step() == 3 * 128


@pytest.mark.parametrize("settings", [SMALL, SMALL_GPT], ids=["llama", "gpt"])
def test_padding_changes_no_loss_and_every_real_token_has_one(settings):
    model, lengths = random_model(settings, "f32"), [5, 1]
    with torch.random.fork_rng():
        tokens, targets = training.random_examples(model, lengths)
    padded = training.Trainer(model, settings).mean_loss(lengths)
    logits = torch.cat([model(tokens[row, None, :n]).logits[0] for row, n in enumerate(lengths)])
    unpadded = torch.nn.functional.cross_entropy(logits, torch.cat([targets[0], targets[1, :1]]))
    torch.testing.assert_close(padded, unpadded)


def test_micro_batches_group_similar_lengths():
    assert training.micro_batches([1, 9, 2, 8, 3], 2, sort=True) == [[9, 8], [3, 2], [1]]
    assert training.micro_batches([1, 9, 2], 2, sort=False) == [[1, 9], [2]]


def test_lora_updates_an_f32_adapter_on_each_linear_layer_and_nothing_else():
    settings = replace(SMALL, dtype="bf16")
    model = training.lora_model(settings)
    before = {name: parameter.clone() for name, parameter in model.named_parameters()}
    training.Trainer(model, settings).step([4, 3, 2])
    changed = {name: p for name, p in model.named_parameters() if not torch.equal(p, before[name])}
    assert all("lora_" in name and p.dtype == torch.float32 and 8 in p.shape for name, p in changed.items())
    assert sum("lora_B" in name for name in changed) == 7


def test_warm_up_is_not_timed(monkeypatch):
    monkeypatch.setattr(timing, "stopwatch", lambda work, device: (work(), 2.0))

    def benchmark():
        return timing.Benchmark(iter([1, 1, 10, 60, 20]).__next__, warmup_steps=2)

    assert timing.measure(benchmark(), "cpu", steps=3) == {"first_step_s": 2, "tokens_per_s": 10}
    answers = timing.serve(benchmark(), "cpu", requests=["\n", "\n"])
    assert [answer.get("tokens_per_s") for answer in answers] == [None, 5, 30]


def test_machine_prints_both_limits_and_the_higher_of_each_counts(monkeypatch, capsys):
    monkeypatch.setattr(machine, "MATMUL_SIDE", {"cpu": 64})
    monkeypatch.setattr(machine, "READ_BYTES", 2**16)
    torch_bench.main(["machine", "--dtype", "f32"])
    theirs = json.loads(capsys.readouterr().out)
    assert theirs["device"] == "cpu" and theirs["peak_gib"] > 0
    limits = limits_of({"Lathe": {"matmul_gflops": 1e9, "read_gb_per_s": 0}, TORCH: theirs})
    assert limits == {"matmul_gflops": 1e9, "read_gb_per_s": theirs["read_gb_per_s"]}


def test_the_rival_takes_every_workloads_flags_and_the_shared_lengths(tmp_path):
    (tmp_path / "lengths.txt").write_text("7\n9\n")
    for peers, lengths in ((None, default_lengths()), (tmp_path, [7, 9])):
        runner = Runner(PROGRAM, peers, "cpu", "gpt-124m", rival="own")
        for workload in (workload for workload in WORKLOADS.values() if TORCH in workload.rivals):
            for device in ("cpu", "cuda"):
                script, *words = runner.torch_line(
                    workload.command, " ".join(workload.flags(device, runner.shape))
                )
                assert script == str(OWN_RIVAL)
                assert torch_bench.read_arguments(words)[1].lengths == runner.lengths() == lengths


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("prefill --shape llama-2b", "no such preset or file"),
        ("prefill --batch 0", "above 0"),
        ("finetune --lengths {folder}/lengths.txt", "whole numbers above 0"),
        ("finetune --lengths {folder}/absent.txt", "absent.txt"),
        ("machine --resident", "no steps"),
    ],
)
def test_bad_flags_are_refused(tmp_path, capsys, words, message):
    (tmp_path / "lengths.txt").write_text("12 twelve")
    with pytest.raises(SystemExit, match="2"):
        torch_bench.main(words.format(folder=tmp_path).split())
    assert message in capsys.readouterr().err


@pytest.mark.long
def test_compare_times_the_rival_without_a_shared_folder(tmp_path):
    """Each of its five PyTorch processes takes seconds to import."""
    names = ["machine", "generate", "prefill", "finetune", "pretrain"]
    flags = ["--lathe", PROGRAM, "--shape", "llama-tiny", "--rounds", "2", "--json", tmp_path / "bench.json"]
    run_script("compare.py", *flags, "--rival", "own", "--workloads", "machine=1", *names[1:])
    parts = json.loads((tmp_path / "bench.json").read_text())["parts"]
    assert all(one[TORCH]["peak_gib"] > 0 for name in names for one in parts[name])
    assert (tmp_path / "speed.svg").exists()


def test_against_swaps_the_programs_and_takes_ratios_within_each_round(tmp_path):
    new, old = stand_in(tmp_path / "new", [100, 300]), stand_in(tmp_path / "old", [100, 100])
    done = run_script("against.py", old, "--lathe", new, "--workloads", "finetune", "--rounds", "2")
    row = ["200.0 ±50%", "100.0 ±0%", "2.00x ±50%", "1.00 to 3.00", "300.00 / 100.00"]
    assert table_of(done.stdout) == {"finetune, tokens/s": row}
    first, second = default_lengths()[0], default_lengths()[16]
    turns = [("new", first), ("old", first), ("old", second), ("new", second)]
    assert (tmp_path / "calls").read_text().splitlines() == [f"{who} finetune {n}" for who, n in turns]


def test_against_runs_the_main_table_by_default(tmp_path):
    program = stand_in(tmp_path / "lathe", [1])
    table = table_of(run_script("against.py", program, "--lathe", program, "--rounds", "1").stdout)
    assert [name.split(",")[0] for name in table] == ["machine", *WORKLOADS]
    assert "is not a file" in run_script("against.py", tmp_path, "--lathe", program, status=2).stderr
