"""Preference rows for tiny models, and a way to read the gradient of a later step out of `dpo` and `kto`."""

import random

from gradients import REVEAL_GRADIENT
from program import lathe, write_rows

BATCH = 6
EARLIER_STEPS = 3


def text_pairs(count, seed=0):
    """The two sides favour other letters, so that what a model learns carries over to other rows."""
    chance = random.Random(seed)

    def letters(alphabet, most):
        return "".join(chance.choices(alphabet, k=chance.randint(1, most)))

    rows = []
    for index in range(count):
        sides = [letters("abcdefg", 30), letters("efghijk", 30)]
        # One in three goes against the others.
        chosen, rejected = sides[::-1] if index % 3 == 1 else sides
        rows.append({"prompt": letters("lmnopq", 80) + "?", "chosen": chosen, "rejected": rejected})
    return rows


def labelled(pairs):
    return [
        {"prompt": row["prompt"], "completion": row["chosen"], "label": index % 3 != 2}
        for index, row in enumerate(pairs)
    ]


def begin(command, folder, rows, **flags):
    """Takes the earlier steps, which move the policy away from its reference. Gives the flags of the next."""
    assert len(rows) == BATCH * (EARLIER_STEPS + 1)
    folder.mkdir(exist_ok=True)
    flags |= {"data": write_rows(folder / "rows.jsonl", rows), "batch": BATCH, "no_shuffle": True}
    flags |= {"schedule": "constant", "threads": 1}
    rate = 3e-4 if flags.get("method") == "full" else 3e-3
    lathe(command, out=folder, stop_after=EARLIER_STEPS, lr=rate, status=75, **flags)
    # Without momentum, it changes each weight by minus its gradient.
    return flags | REVEAL_GRADIENT | {"beta1": 0, "resume_from": folder, "allow_changes": True}
