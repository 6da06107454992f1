"""Time generation with and without drafts, on editing a given text and on free text.

Each kind of draft has a model of its own in one process, and they take turns on every prompt. A prompt is
used once, so the prefix cache spares at most a page of it. The targets are for whole calls. Drafts cannot
speed up the prefill, so one more model times that, for the speed-up of decoding alone. It needs the Python
package: run it with PYTHONPATH=build/python.
"""

import argparse
import statistics
import time
from dataclasses import dataclass, field

import lathe
from tables import note, print_table, summary, verdict

# The texts are model-written. Each holds a few of the mistakes that its instruction asks to mend.
FIX_SPELLING = "Fix the spelling mistakes in this text. Reply with the whole corrected text and nothing else."
FERRY = """\
The ferry leaves the harbour at seven every morning, and it reaches the island a little before nine. Most of
the passengers are farmers who bring vegtables and cheese to the market. In winter the sea is often rough,
and the captain may decide to stay in port. The children who live on the island then have there lessons in
the old lighthouse, where a retired teacher keeps a small library. She has collected more than two thousand
books, and she knows exactly where each of them belongs. When the wind drops, the ferry sails again, and the
whole village comes down to the pier to recieve the post."""
BREAD = """\
To make the bread, mix the flour with the salt in a large bowl, and dissolve the yeast in warm water. Pour
the water into the flour and stir untill no dry lumps are left. Cover the bowl with a damp cloth and leave
it in a warm place for two hours. Then fold the dough several times, shape it into a round loaf, and let it
rest for another hour. Heat the oven with a heavy pot inside it. Bake the loaf in the covered pot for thirty
minutes, and then without the lid for fifteen more. Let it cool completly on a rack before you cut it, or
the crumb will be sticky."""
RENAME = '''\
Rename the function `avg` to `moving_average` in this code. Reply with the whole code and nothing else.

def avg(values, width):
    """Return the mean of each window of the given width."""
    if width < 1:
        raise ValueError("the width must be positive")
    total = sum(values[:width])
    means = [total / width]
    for index in range(width, len(values)):
        total += values[index] - values[index - width]
        means.append(total / width)
    return means

readings = [12.5, 13.0, 12.8, 14.1, 15.2, 14.9]
print(avg(readings, 3))'''
EDITS = [f"{FIX_SPELLING}\n\n{' '.join(text.split())}" for text in (FERRY, BREAD)] + [RENAME]
# The model also joins the lines, so it makes a change about every 15 tokens and not every 50.
DENSE_EDITS = [f"{FIX_SPELLING}\n\n{FERRY}"]
FREE_TEXTS = [
    "Write a short story about a clockmaker who is afraid of the dark.",
    "Explain why the sky is blue at noon and red at sunset.",
    "What should I think about before I adopt a dog?",
    "Describe a market in a small mountain town.",
]
# The least speed-up of n-gram drafts.
TARGETS = {"editing": 2.5, "dense editing": None, "free text": 0.97}


@dataclass
class Contestant:
    name: str
    draft: str
    model: lathe.Model
    seconds: dict[str, list[float]] = field(default_factory=lambda: {task: [] for task in TARGETS})

    def turn(self, task: str, prompt: str, tokens: int, temperature: float) -> list[int]:
        start = time.perf_counter()
        [sample] = self.model.generate(
            prompt, max_new_tokens=tokens, temperature=temperature, draft=self.draft
        )
        self.seconds[task].append(time.perf_counter() - start)
        note(f"{task}, {self.name}: {len(sample.ids)} tokens in {self.seconds[task][-1]:.2f} s")
        return list(sample.ids)

    def warm_up(self) -> None:
        """Plans for the longest sequence, so that no turn plans again or loads the draft model."""
        self.model.generate("Count from 1 to 5.", max_new_tokens=512, stop=["3", "."], draft=self.draft)


def report(contestants: list[Contestant], prefill: Contestant, tokens: dict[str, int]) -> None:
    rows = []
    for task, target in TARGETS.items():
        for contestant in contestants:
            own = contestant.seconds[task]
            times = list(zip(contestants[0].seconds[task], own, prefill.seconds[task], strict=True))
            whole = [plain / drafted for plain, drafted, _ in times]
            decoding = [(plain - first) / (drafted - first) for plain, drafted, first in times]
            met = ""
            if target and contestant.name == "ngram":
                met = f"{target}x: {verdict(statistics.median(whole) >= target)}"
            ratios = [summary(values, "{:.2f}x") for values in (whole, decoding)]
            rows.append([task, contestant.name, f"{tokens[task] / sum(own):.1f}", *ratios, met])
    print_table(["Task", "Draft", "Tokens/s", "Speed-up", "Of decoding", "Target"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    add("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="empty for none")
    add(
        "--quantize",
        choices=["off", "int8", "int4"],
        default="off",
        help="of the model, but not of the draft model",
    )
    add("--temperature", type=float, default=0)
    add("--edit-tokens", type=int, default=160, help="the most in an answer (default: %(default)s)")
    add("--free-tokens", type=int, default=72, help="(default: %(default)s)")
    args = parser.parse_args()

    drafts = {"none": "", "ngram": "ngram"} | ({"model": args.draft_model} if args.draft_model else {})
    prefill, *contestants = (
        Contestant(name, draft, lathe.Model(args.model, quantize=args.quantize))
        for name, draft in ({"prefill": ""} | drafts).items()
    )
    for contestant in (prefill, *contestants):
        contestant.warm_up()
    turns = [("editing", prompt, args.edit_tokens) for prompt in EDITS]
    turns += [("dense editing", prompt, args.edit_tokens) for prompt in DENSE_EDITS]
    turns += [("free text", prompt, args.free_tokens) for prompt in FREE_TEXTS]
    tokens = dict.fromkeys(TARGETS, 0)
    for number, (task, prompt, most) in enumerate(turns):
        prefill.turn(task, prompt, 1, args.temperature)
        first = number % len(contestants)
        order = contestants[first:] + contestants[:first]
        answers = [contestant.turn(task, prompt, most, args.temperature) for contestant in order]
        if any(answer != answers[0] for answer in answers):
            raise SystemExit(f"drafts changed the answer to: {prompt}")
        tokens[task] += len(answers[0])
    report(contestants, prefill, tokens)


if __name__ == "__main__":
    main()
