"""The lengths of the examples that Lathe and PyTorch fine-tune on."""

import math
import random
from pathlib import Path
from statistics import NormalDist

# A log-normal distribution with a mean of 119 tokens, like instruction data.
MEDIAN, SIGMA = 100, 0.6
SHORTEST, LONGEST = 16, 512
COUNT = 2048


def default_lengths() -> list[int]:
    """Evenly spaced quantiles of the distribution, in a random order that is the same on every machine."""
    logarithm = NormalDist(math.log(MEDIAN), SIGMA)
    quantiles = (round(math.exp(logarithm.inv_cdf((i + 0.5) / COUNT))) for i in range(COUNT))
    # Python keeps the sequence of random() from version to version, and does not promise that of shuffle().
    generator = random.Random(0)
    return sorted((min(max(n, SHORTEST), LONGEST) for n in quantiles), key=lambda _: generator.random())


def read_lengths(file: Path) -> list[int]:
    """Reads the format of `lathe bench finetune --lengths`."""
    words = file.read_text(encoding="utf-8-sig").split()
    if not words or not all(word.isdecimal() and int(word) > 0 for word in words):
        raise ValueError(f"{file}: expected whole numbers above 0, separated by white space")
    return [int(word) for word in words]


def starting_at(lengths: list[int], example: int) -> list[int]:
    """The same lengths, rotated so that this example comes first."""
    first = example % len(lengths)
    return lengths[first:] + lengths[:first]
