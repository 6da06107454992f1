"""The README's two charts. Both have a white ground of their own, so they read on light and dark pages."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from xml.sax.saxutils import escape

import start
from report import speed_ratios, values
from rounds import Round
from runner import Runner, run
from tables import note
from workloads import LATHE, LLAMA_CPP, TORCH, WORKLOADS

EXAMPLES = Path(__file__).resolve().parents[1] / "examples/questions.jsonl"
FIRST = ["finetune", "pretrain", "generate-64"]
TORCH_LIBRARY = {"finetune": "PEFT", "generate": "transformers", "prefill": "transformers"}

WIDTH, TOP, ROW, BAR, LEFT, LONGEST = 800, 62, 40, 14, 150, 360
BLUE, GREY, INK = "#1f6fb4", "#a6a6a6", "#333333"


@dataclass(frozen=True)
class Pair:
    title: str
    ours: str
    theirs: str
    ratio: float  # of Lathe's speed to the rival's


def pairs_of(results: dict[str, list[Round]]) -> list[Pair]:
    pairs = []
    for name in dict.fromkeys([*FIRST, *WORKLOADS]):
        workload, rounds = WORKLOADS[name], results.get(name)
        for rival in (TORCH, LLAMA_CPP):
            if name == "machine" or not rounds or rival not in rounds[0]:
                continue
            ours, theirs = (median(values(rounds, who)) for who in (LATHE, rival))
            label = TORCH_LIBRARY.get(workload.command, rival) if rival == TORCH else rival
            ratio = median(speed_ratios(rounds, rival))
            pairs.append(Pair(workload.title, f"{ours:,.0f} tokens/s", f"{label} {theirs:,.0f}", ratio))
    if ratios := start.time_ratios(results.get("start", [])):
        ours, theirs = (
            median(values(results["start"], who, "seconds")) for who in (LATHE, start.TRANSFORMERS)
        )
        pairs.append(
            Pair("Start to first token", f"{ours:.2f} s", f"transformers {theirs:.1f} s", 1 / median(ratios))
        )
    return pairs


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f"<text x='{x:.0f}' y='{y:.0f}' {style}>{escape(words)}</text>"


def speed_svg(pairs: list[Pair], title: str) -> str:
    height = TOP + ROW * len(pairs) + 4
    parts = [
        f"<svg xmlns='http://www.w3.org/2000/svg' width='{WIDTH}' height='{height}' "
        f"viewBox='0 0 {WIDTH} {height}' font-family='sans-serif' font-size='13' fill='{INK}'>",
        f"<rect width='{WIDTH}' height='{height}' fill='white'/>",
        text(16, 26, title, "font-weight='bold'"),
        text(
            16,
            44,
            "Longer is faster. Each pair has its own scale. Ratios are medians over interleaved rounds.",
        ),
    ]
    for index, pair in enumerate(pairs):
        top = TOP + index * ROW
        parts.append(text(LEFT - 10, top + BAR + 4, pair.title, "text-anchor='end'"))
        bars = [(pair.ratio, BLUE, f"Lathe {pair.ours}"), (1, GREY, pair.theirs)]
        for y, (speed, colour, label) in zip((top, top + BAR + 1), bars, strict=True):
            length = LONGEST * speed / max(pair.ratio, 1)
            parts.append(f"<rect x='{LEFT}' y='{y}' width='{length:.1f}' height='{BAR}' fill='{colour}'/>")
            parts.append(text(LEFT + length + 6, y + BAR - 3, label, "font-size='12'"))
        style = f"text-anchor='end' font-size='18' font-weight='bold' fill='{BLUE}'"
        parts.append(text(WIDTH - 20, top + BAR + 6, f"{pair.ratio:.{2 if pair.ratio < 10 else 0}f}×", style))
    return "\n".join([*parts, "</svg>\n"])


def draw_speed(results: dict[str, list[Round]], title: str, file: Path) -> None:
    """Start-up alone makes no chart, so a run without the rivals leaves an earlier one as it is."""
    if pairs_of({name: rounds for name, rounds in results.items() if name != "start"}):
        file.write_text(speed_svg(pairs_of(results), title), encoding="utf-8")
        note(f"Drew {file}")


def draw_loss(runner: Runner, model: str, folder: Path, file: Path) -> None:
    """Runs the README's fine-tune, and keeps the curve that it writes."""
    note(f"loss: tuning {model} on {EXAMPLES.name}")
    flags = ["--epochs", "2", "--lr", "1e-3", "--val-split", "0.1", "--val-every", "4"]
    files = ["--model", model, "--data", EXAMPLES, "--out", folder / "adapter"]
    run(*runner.lathe_line("finetune", *files, *flags))
    shutil.copy(folder / "adapter/loss.svg", file)
    note(f"Drew {file}")
