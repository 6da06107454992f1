"""Multiple choice on SmolLM2, against lm-evaluation-harness running transformers."""

import csv
import json
import random

import pytest
from program import ROOT, lathe, rows_of, write_rows
from published import SMOLLM2, hub_model

pytestmark = pytest.mark.long

WISHES = {
    "track_order": "know where a parcel is",
    "cancel_order": "cancel an order",
    "return_item": "return an item",
    "billing": "sort out a payment",
    "account": "get help with their account",
    "product_info": "learn more about a product",
}


def questions():
    shuffler = random.Random(0)
    for row in csv.DictReader((ROOT / "examples/intents-test.csv").read_text().splitlines()):
        right = WISHES[row["intent"]]
        choices = [right, *shuffler.sample([wish for wish in WISHES.values() if wish != right], 3)]
        shuffler.shuffle(choices)
        question = f"A customer writes: {row['message']}\nThe customer wants to"
        yield {"question": question, "choices": choices, "answer": choices.index(right)}


@pytest.mark.parametrize("style", ["plain", "letters", "chat"])
def test_accuracy_is_that_of_the_harness(tmp_path, style):
    import datasets  # late, as only the long tests have these
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    rows, model, out = list(questions()), hub_model(SMOLLM2), tmp_path / "results.jsonl"
    task = {
        "task": "intents",
        "custom_dataset": lambda **_: datasets.DatasetDict(test=datasets.Dataset.from_list(rows)),
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    if style == "letters":  # the prompt of its MMLU tasks
        listed = "".join(f"\n{letter}. {{{{choices[{i}]}}}}" for i, letter in enumerate("ABCD"))
        task |= {"doc_to_text": "{{question.strip()}}" + listed + "\nAnswer:", "doc_to_choice": list("ABCD")}
    theirs = lm_eval.simple_evaluate(
        HFLM(str(model), dtype="float32", device="cpu", batch_size=8),
        tasks=[task],
        task_manager=TaskManager(include_defaults=False),
        apply_chat_template=style == "chat",
        bootstrap_iters=0,
    )

    flags = {"raw": style != "chat" or None, "letters": style == "letters" or None}
    data = write_rows(tmp_path / "rows.jsonl", rows)
    ours = json.loads(
        lathe("eval", model=model, data=data, metric="choice", out=out, json=True, **flags).stdout
    )
    samples, results = (
        sorted(theirs["samples"]["intents"], key=lambda row: row["doc_id"]),
        rows_of(out.read_text()),
    )
    gap = max(
        abs(value - response[0])
        for sample, result in zip(samples, results, strict=True)
        for response, (_, value) in zip(sample["filtered_resps"], result["logprobs"], strict=True)
    )
    accuracy = theirs["results"]["intents"]
    print(f"\n{style}: ours {ours}; the harness's {accuracy}; log-probabilities within {gap:.1e}")
    assert [row["correct"] for row in results] == [sample["acc"] == 1 for sample in samples]
    assert [row["correct_norm"] for row in results] == [sample["acc_norm"] == 1 for sample in samples]
    assert (ours["choice"], ours["choice_norm"]) == (accuracy["acc,none"], accuracy["acc_norm,none"])
    assert gap < 1e-3
