"""Time PyTorch on a workload of `lathe bench`, and print its figures as a line of JSON."""

import argparse
import json
import sys
from collections.abc import Iterable
from pathlib import Path

import torch
from lengths import default_lengths, read_lengths
from rival import inference, machine, timing, training
from rival.settings import Settings, native_dtype
from rival.shapes import config_of

BENCHMARKS = {
    "finetune": training.finetune,
    "pretrain": training.pretrain,
    "generate": inference.generate,
    "prefill": inference.prefill,
}


def positive(word: str) -> int:
    if not word.isdecimal() or int(word) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {word}")
    return int(word)


def read_arguments(words: list[str]) -> tuple[argparse.Namespace, Settings]:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("workload", choices=[*BENCHMARKS, "machine"])
    add("--shape", default="llama-135m", help="a preset or a config.json (default: %(default)s)")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--dtype", choices=["f32", "bf16"], help="the compute dtype (default: bf16 where it is native)")
    add("--batch", type=positive, default=4, help="sequences in a step (default: %(default)s)")
    add(
        "--seq",
        type=positive,
        default=256,
        help="their length in pretrain and prefill (default: %(default)s)",
    )
    add("--lengths", type=Path, help="a file of their lengths in finetune (default: those of lengths.py)")
    add("--micro-batch", type=positive, default=4, help="sequences in a backward pass (default: %(default)s)")
    add("--sort", action="store_true", help="put examples of similar lengths in the same micro-batch")
    add("--compile", action="store_true", help="use torch.compile, and a static KV cache in generate")
    add("--no-cudnn-attention", action="store_true", help="avoid cuDNN, which plans anew for every length")
    add("--steps", type=positive, default=3, help="timed steps, after warm-up (default: %(default)s)")
    add(
        "--resident",
        action="store_true",
        help="print a line when warm, then time a step for each line of input",
    )
    args = parser.parse_args(words)

    if args.resident and args.workload == "machine":
        parser.error("machine has no steps, so it does not take --resident")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: PyTorch sees no GPU. Install a build with CUDA, or use --device cpu.")
    try:
        config = config_of(args.shape)
        lengths = read_lengths(args.lengths) if args.lengths else default_lengths()
    except (OSError, ValueError) as error:
        parser.error(str(error))
    return args, Settings(
        config=config,
        device=args.device,
        dtype=args.dtype or native_dtype(args.device),
        batch=args.batch,
        micro_batch=args.micro_batch,
        sequence_length=args.seq,
        lengths=lengths,
        sort=args.sort,
        compile=args.compile,
    )


def run(args: argparse.Namespace, settings: Settings) -> Iterable[timing.Figures]:
    if args.workload == "machine":
        return [machine.limits(settings.device, settings.dtype)]
    benchmark = BENCHMARKS[args.workload](settings)
    if args.resident:
        return timing.serve(benchmark, settings.device, requests=sys.stdin)
    return [timing.measure(benchmark, settings.device, args.steps)]


def main(words: list[str]) -> None:
    args, settings = read_arguments(words)
    torch.manual_seed(0)
    if args.no_cudnn_attention:
        torch.backends.cuda.enable_cudnn_sdp(False)
    labels = {"device": settings.device, "dtype": settings.dtype, "torch": torch.__version__}
    for figures in run(args, settings):
        measured = figures | {"peak_gib": timing.peak_gib(settings.device)}
        print(json.dumps({key: round(value, 4) for key, value in measured.items()} | labels), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
