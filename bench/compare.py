"""Time Lathe, PyTorch and llama.cpp in turn on the same workloads, print tables and draw the README's charts.

Machines are noisy, so the programs take turns round by round, and only ratios within a round mean anything.
"""

import argparse
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import get_args

import charts
import cliffs
import post_training
import resident_peer
import scaling
import serving
import start
from llama_bench import LlamaBench
from report import print_contest
from results import Results, setting_of
from rounds import Contest
from runner import Rival, Runner
from tables import note
from workloads import AVX2, DEFAULT_MODEL, GROUPS, TARGET_SHAPE, WORKLOADS

PARTS = [
    *GROUPS["speed"],
    *GROUPS["avx2"],
    "start",
    "serving",
    "scaling",
    "cliffs",
    "loss",
    *post_training.WORKLOADS,
]
DEFAULT_PARTS = ["speed", "avx2", "start", "serving", "scaling", "loss", "dpo=1", "grpo=1"]
DEFAULT_ROUNDS = 3


def choose_rival(parser: argparse.ArgumentParser, args: argparse.Namespace) -> Rival:
    if args.shared and not args.shared.is_dir():
        parser.error(f"--shared {args.shared}: no such folder")
    has_script = args.shared and (args.shared / "peers/peer.py").is_file()
    rival: Rival = args.rival or ("shared" if has_script else "own" if args.shared else "none")
    if rival == "shared" and not has_script:
        parser.error("--rival shared needs --shared to name a folder that holds peers/peer.py")
    missing = [name for name in ("torch", "transformers", "peft") if rival == "own" and not find_spec(name)]
    if missing and args.parts:
        parser.error(f"this Python lacks {', '.join(missing)}. Run make bench, or pass --rival none.")
    return rival


def read_arguments() -> argparse.Namespace:
    epilog = (
        f"Parts: {', '.join(PARTS)}. 'speed' stands for the first {len(WORKLOADS)}, and 'avx2' for avx2-*."
    )
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog)
    add = parser.add_argument
    add("--lathe", type=Path, default=Path("build/lathe"), help="the program to time")
    add(
        "--rival",
        choices=get_args(Rival),
        help="the script that times PyTorch: the project's own, which make bench asks for; peers/peer.py in "
        "--shared, the default where there is one; or none, the default without --shared",
    )
    add("--shared", type=Path, help="a folder whose peers/lengths.txt replaces the built-in example lengths")
    add("--llama-cpp", type=Path, help="the folder that holds a llama-bench built for this machine")
    add(
        "--workloads",
        nargs="*",
        metavar="PART[=ROUNDS]",
        default=DEFAULT_PARTS,
        help=f"what to run; 0 rounds leave a part out, and no part at all prints the saved figures "
        f"(default: {' '.join(DEFAULT_PARTS)})",
    )
    add("--rounds", type=int, default=DEFAULT_ROUNDS, help=f"for each part (default: {DEFAULT_ROUNDS})")
    add("--steps", type=int, help="timed steps in a turn (default: 1, or 3 for prefill and on a GPU)")
    add("--shape", default=TARGET_SHAPE, help=f"a preset (default: {TARGET_SHAPE})")
    add("--model", default=DEFAULT_MODEL, help=f"real weights of that shape (default: {DEFAULT_MODEL})")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--dtype", choices=["f32", "bf16"], help="default: bf16 where it is native")
    add(
        "--fresh-peer",
        action="store_true",
        help="start PyTorch and warm it up for every turn, as on a GPU and with less than "
        f"{resident_peer.LEAST_MEMORY_GIB} GiB free",
    )
    add("--json", type=Path, help="where the figures are kept (default: bench.json beside the program)")
    add("--charts", type=Path, help="the folder for speed.svg and loss.svg (default: that of --json)")
    args = parser.parse_args()

    args.parts = {}
    for word in args.workloads:
        name, _, count = word.partition("=")
        if name not in [*GROUPS, *PARTS] or not (count or "0").isdecimal():
            parser.error(f"--workloads {word}: expected PART or PART=ROUNDS. {epilog}")
        args.parts |= dict.fromkeys(GROUPS.get(name, [name]), int(count or args.rounds))
    if args.rounds < 1 or (args.steps is not None and args.steps < 1):
        parser.error("--rounds and --steps must be at least 1")
    if not args.lathe.is_file():
        parser.error(f"{args.lathe} does not exist: run make")
    if args.llama_cpp and not (args.llama_cpp / "llama-bench").is_file():
        parser.error(f"{args.llama_cpp} holds no llama-bench")
    args.rival = choose_rival(parser, args)
    args.json = args.json or args.lathe.with_name("bench.json")
    args.charts = args.charts or args.json.parent
    for folder in (args.json.parent, args.charts):
        folder.mkdir(parents=True, exist_ok=True)
    return args


def llama_bench_of(args: argparse.Namespace, runner: Runner, folder: Path) -> LlamaBench | None:
    if not args.llama_cpp:
        note("Without a native build of llama.cpp (make bench LLAMA_CPP=DIR), its rows are skipped.")
    elif args.device != "cpu":
        note("llama.cpp is timed on the CPU only, so its rows are skipped.")
    elif args.shape != TARGET_SHAPE and args.model == DEFAULT_MODEL:
        note(f"llama.cpp needs a --model of the shape {args.shape}, so its rows are skipped.")
    else:
        return LlamaBench(runner, args.llama_cpp.resolve(), args.model, folder)
    return None


def why_not_avx2(args: argparse.Namespace, runner: Runner) -> str | None:
    sets = runner.lathe("info", "--json")["instruction_sets"]
    if args.device != "cpu" or "avx2" not in sets:
        return "This device has no AVX2"
    if args.workloads is DEFAULT_PARTS and not args.dtype and not any("avx512" in name for name in sets):
        return "This CPU has nothing wider than AVX2 and the main table measures that"
    return None


def play_contest(
    args: argparse.Namespace, runner: Runner, results: Results, folder: Path, prefix: str
) -> None:
    rounds = {name: count for name in WORKLOADS if (count := args.parts.get(prefix + name))}
    if not rounds:
        return
    if prefix and (reason := why_not_avx2(args, runner)):
        note(f"{reason}, so the table for AVX2 is skipped.")
        return
    if "machine" in rounds:
        rounds["machine"] = max(rounds.values())  # every round needs its own limits
    keeps_peers = not args.fresh_peer and args.device == "cpu" and resident_peer.has_room()
    if runner.has_pytorch and not keeps_peers:
        note("PyTorch starts and warms up anew for every turn, which takes longer.")
    llama_bench = None if prefix else llama_bench_of(args, runner, folder)
    contest = Contest(
        runner.held_to_avx2() if prefix else runner, rounds, args.steps, keeps_peers, llama_bench
    )
    for name, one in contest.play():
        results.add(prefix + name, one)


def measure(args: argparse.Namespace, runner: Runner, results: Results, folder: Path) -> None:
    for prefix in ("", AVX2):
        play_contest(args, runner, results, folder, prefix)
    others = {
        "start": start.measure(runner, args.model, args.parts.get("start", 0)),
        "serving": serving.measure(runner, args.model, args.llama_cpp, folder, args.parts.get("serving", 0)),
        "scaling": scaling.measure(runner, folder, args.parts.get("scaling", 0)),
        "cliffs": cliffs.measure(runner, args.parts.get("cliffs", 0)),
    }
    for name in post_training.WORKLOADS:
        others[name] = post_training.measure(
            runner, name, args.model, args.parts.get(name, 0), args.steps or 1
        )
    for name, rounds in others.items():
        for one in rounds if args.parts.get(name) else ():
            results.add(name, one)
    if args.parts.get("loss"):
        charts.draw_loss(runner, args.model, folder, args.charts / "loss.svg")


def report(args: argparse.Namespace, results: Results) -> None:
    parts = {
        name: rounds for name, rounds in results.parts.items() if name in results.measured or not args.parts
    }
    counted = args.shape == TARGET_SHAPE
    title = "{shape} in {dtype} on {device}".format(**results.setting)
    print_contest(title, parts, counted, judged=counted and args.device == "cpu")
    held = {name.removeprefix(AVX2): rounds for name, rounds in parts.items() if name.startswith(AVX2)}
    print_contest(f"{args.shape} in f32 with AVX2", held, counted, judged=counted)
    for name, part in (("start", start), ("serving", serving), ("scaling", scaling), ("cliffs", cliffs)):
        if name in parts:
            part.print_results(parts[name])
    post_training.print_results(parts)
    print(
        f"\nFigures are medians over the rounds, ± half their range. {args.json} holds each round's.",
        flush=True,
    )
    if args.device == "cpu":
        title = "{shape} in {dtype}, on {threads} threads of {processor}".format(**results.setting)
    charts.draw_speed(results.parts, title, args.charts / "speed.svg")


def main() -> None:
    args = read_arguments()
    peers = args.shared and args.shared / "peers"
    runner = Runner(args.lathe.resolve(), peers, args.device, args.shape, args.dtype, rival=args.rival)
    if args.parts and not runner.has_pytorch:
        note("Without --rival own, which make bench passes, PyTorch is skipped.")
    if args.parts and args.rival == "shared":
        note(f"PyTorch is timed with {peers / 'peer.py'}. Pass --rival own for the project's own script.")
    if args.parts and peers and not runner.lengths_file():
        note(f"{peers} holds no lengths.txt, so the examples have the built-in lengths.")
    results = Results(args.json, setting_of(runner, args.model))
    with tempfile.TemporaryDirectory() as folder:
        measure(args, runner, results, Path(folder))
    report(args, results)


if __name__ == "__main__":
    main()
