"""What a JSON schema costs in decoding speed, and how long a new one takes to compile.

Usage: PYTHONPATH=build/python python bench/structured.py [--model NAME] [--rounds N]

Each round samples under the schema, and then as many tokens without it. The free turn ignores the EOS token
and the schema asks for more items than fit, so both turns run the same steps.
"""

import argparse
import statistics
import sys
import time
from typing import Any

import lathe
from tables import note, print_table, summary, verdict

MOST_COST = 0.05
PROMPT = "List the people in a small town as JSON."
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["baker", "teacher", "doctor", "farmer"]},
        "born": {"type": "string", "format": "date"},
        "hobbies": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
        "story": {"type": "string"},
    },
    "required": ["name", "age", "role", "hobbies", "story"],
}
SCHEMA = {"type": "array", "items": PERSON, "minItems": 30}


def seconds_of(model: lathe.Model, tokens: int, **options: Any) -> float:
    start = time.perf_counter()
    samples = model.generate(PROMPT, max_new_tokens=tokens, temperature=0.7, **options)
    seconds = time.perf_counter() - start
    assert all(len(sample.ids) == tokens for sample in samples)
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--samples", type=int, nargs="+", default=[1, 16], help="how many run at a time")
    given = parser.parse_args()
    model = lathe.Model(given.model)

    seconds_of(model, 1)
    plain = seconds_of(model, 1)
    first = seconds_of(model, 1, json_schema=SCHEMA) - plain
    later = seconds_of(model, 1, json_schema=PERSON) - plain
    note(f"compiling: {first:.2f} s for the first schema, with the vocabulary, and {later:.2f} s for another")

    rows, is_met = [], True
    for n in given.samples:
        seconds_of(model, 2, n=n)
        free, bound = [], []
        for seed in range(given.rounds):
            bound.append(
                n * given.tokens / seconds_of(model, given.tokens, n=n, seed=seed, json_schema=SCHEMA)
            )
            free.append(n * given.tokens / seconds_of(model, given.tokens, n=n, seed=seed, ignore_eos=True))
        ratios = [ours / theirs for ours, theirs in zip(bound, free, strict=True)]
        met = statistics.median(ratios) > 1 - MOST_COST
        rows.append([str(n), summary(free), summary(bound), summary(ratios, "{:.3f}"), verdict(met)])
        is_met &= met
    print_table(["Samples", "Free, tokens/s", "With a schema", "Ratio", f"Above {1 - MOST_COST}"], rows)
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
