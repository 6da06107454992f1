"""`lathe eval` and --val-metric on tiny models, against transformers and PEFT."""

import csv
import json
import math
import random
import shutil

import lathe as package
import pytest
import torch
from launching import mpirun, run
from lora import save_peft_adapter
from program import DEVICE, command_line, lathe, metrics_of, refusal, rows_of, write_rows
from sampling_models import save_scripted
from tiny_models import END, byte_tokenizer, load

TEMPLATE = (
    "{% for message in messages %}[{{ message.role }}]{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
TOKENIZER = byte_tokenizer()


def words(seed, length):
    return "".join(random.Random(seed).choices("abcdefgh", k=length))


# Prompts end before, on and after the edge of a cache page. The longer ones share their first page.
QUESTIONS = [
    {
        "question": words(0, length - 1) + "?",
        "choices": [words(length + size, size) for size in (2, 1, 3, 70)] + ["éé"],
        "answer": length % 5,
    }
    for length in (1, 20, 63, 64, 65, 128, 150)
]
PAIRS = [
    {"id": i, "prompt": f"{words(i, 3 + 5 * i)} {'xyz'[i % 3]}", "completion": ["a", "ab", "c"][i % 3]}
    for i in range(13)
]


def evaluate(tmp_path, rows, ranks=1, **flags):
    """The summary, and each row's result."""
    data, out = write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "results.jsonl"
    flags |= {"overwrite": True, "json": True, "threads": 1}
    done = run(mpirun(ranks) + command_line("eval", data=data, out=out, **flags))
    return json.loads(done.stdout), rows_of(out.read_text())


@torch.no_grad()
def log_prob(model, prompt, continuation):
    first, ids = len(TOKENIZER.encode(prompt)), torch.tensor(TOKENIZER.encode(prompt + continuation))
    return (
        model(ids[None]).logits[0, first - 1 : -1].log_softmax(-1).gather(1, ids[first:, None]).sum().item()
    )


def check_log_probs(found, model, prompt, continuations):
    expected = [log_prob(model, prompt, text) for text in continuations]
    assert [value for _, value in found] == pytest.approx(expected, rel=1e-5, abs=1e-4)
    return torch.tensor(expected)


@pytest.fixture(scope="module")
def chat_model(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny("llama"), tmp_path_factory.mktemp("chat") / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    """It answers "M" with "ab", and "Q" with "w?\\nx"."""
    return save_scripted(tmp_path_factory.mktemp("scripted"))


@pytest.mark.parametrize("name, batch", [("llama", 64), ("llama", 1), ("mistral", 3), ("gpt2", 64)])
def test_choices_are_scored_as_transformers_scores_them(tiny, tmp_path, name, batch):
    summary, results = evaluate(tmp_path, QUESTIONS, model=tiny(name), metric="choice", batch=batch)
    model, right, right_by_character = load(tiny(name)), [], []
    for row, result in zip(QUESTIONS, results, strict=True):
        assert result.items() >= row.items()
        expected = check_log_probs(
            result["logprobs"], model, row["question"], [" " + c for c in row["choices"]]
        )
        assert result["prediction"] == row["choices"][expected.argmax()]
        right.append(expected.argmax().item() == row["answer"])
        lengths = torch.tensor([len(choice) for choice in row["choices"]])
        right_by_character.append((expected / lengths).argmax().item() == row["answer"])
    assert [result["correct"] for result in results] == right
    assert [result["correct_norm"] for result in results] == right_by_character
    assert (summary["rows"], summary["choice"]) == (7, sum(right) / 7)
    assert summary["choice_norm"] == sum(right_by_character) / 7


def test_a_classifier_chooses_among_whole_labels_and_is_compared_with_its_base(chat_model, tmp_path):
    adapted = save_peft_adapter(chat_model, tmp_path / "adapter")
    summary, results = evaluate(
        tmp_path, PAIRS, adapter=tmp_path / "adapter", metric="choice", system="Sort."
    )
    for prefix, model in [("", adapted), ("base_", load(chat_model))]:
        for row in results:
            prompt = f"[system]Sort.<|end|>\n[user]{row['prompt']}<|end|>\n[assistant]"
            check_log_probs(row[prefix + "logprobs"], model, prompt, ["a<|end|>", "ab<|end|>", "c<|end|>"])
            assert row[prefix + "correct"] == (row[prefix + "prediction"] == row["completion"])
    own, base = (sum(row[key] for row in results) / 13 for key in ("correct", "base_correct"))
    assert (summary["choice"], summary["base"]["choice"]) == (own, base)
    assert summary["difference"]["choice"] == pytest.approx(own - base)


def test_labels_are_scored_as_they_are_trained_and_bad_rows_are_left_out(tiny, tmp_path):
    rows = [
        {"prompt": "It is", "completion": text, "label": text != " no"} for text in (" hot", " no", " cold")
    ]
    _, results = evaluate(tmp_path, rows, model=tiny("llama"), metric="choice")
    assert [row["completion"] for row in results] == [" hot", " cold"]
    check_log_probs(results[0]["logprobs"], load(tiny("llama")), "It is", [" cold<|end|>", " hot<|end|>"])


def test_bad_rows_with_choices_are_left_out_and_an_answer_is_no_mark(tiny, tmp_path):
    row = {"question": "Is it?", "choices": ["true", "false"], "label": "false", "w": 1}
    rows = [
        row | {"id": i} | mark
        for i, mark in enumerate([{"w": 0}, {}, {"train": False}, {"masked": True}, {}])
    ]
    _, results = evaluate(tmp_path, rows, model=tiny("llama"), metric="choice", weight_key="w")
    assert [row["id"] for row in results] == [1, 4]


def test_a_file_is_replaced_only_when_asked(tiny, tmp_path):
    data, out = write_rows(tmp_path / "rows.jsonl", PAIRS), write_rows(tmp_path / "train.jsonl", PAIRS)
    assert "--overwrite" in refusal("eval", model=tiny("llama"), data=data, out=out)
    assert rows_of(out.read_text()) == PAIRS
    package.evaluate(tiny("llama"), data, out, overwrite=True, device=DEVICE)
    assert "loss" in rows_of(out.read_text())[0]


def test_a_chat_with_choices_does_not_show_its_answer(chat_model, tmp_path):
    messages = [{"role": "user", "content": "Which?"}, {"role": "assistant", "content": "two"}]
    row = {"messages": messages, "choices": ["one", "two"], "answer": 1}
    _, [result] = evaluate(tmp_path, [row], model=chat_model, metric="choice")
    check_log_probs(result["logprobs"], load(chat_model), "[user]Which?<|end|>\n[assistant]", ["one", "two"])


def test_a_base_without_the_new_tokens_of_its_adapter_reads_the_rows_in_its_own(tiny, tmp_path):
    rows = [row | {"completion": f"<{row['completion']}>"} for row in PAIRS]
    data, out = write_rows(tmp_path / "train.jsonl", rows), tmp_path / "out"
    lathe("finetune", model=tiny("llama"), data=data, out=out, steps=1, add_tokens="<ab>")
    both, alone = (
        evaluate(tmp_path, rows, metric="choice", **one)[1]
        for one in ({"adapter": out}, {"model": tiny("llama")})
    )
    assert [row["base_logprobs"] for row in both] == [row["logprobs"] for row in alone]
    done = lathe("eval", adapter=out, data=data, json=True)
    assert "cannot be compared" in done.stderr and "base" not in json.loads(done.stdout)


def test_one_run_of_a_prompt_scores_all_its_letters(tmp_path, chat_model):
    row = {"question": "Which? ", "choices": ["one", "two", "three"], "answer": "C"}
    trace = tmp_path / "trace.json"
    _, [result] = evaluate(tmp_path, [row], model=chat_model, metric="choice", letters=True, trace=trace)
    prompt = "[user]Which?\nA. one\nB. two\nC. three\nAnswer:<|end|>\n[assistant]"
    check_log_probs(result["logprobs"], load(chat_model), prompt, "ABC")
    assert [event["name"] for event in json.loads(trace.read_text())["traceEvents"]].count("sample") == 1


CHOICES = ["b", "a", "0"]  # after "M", the second is the likeliest


@pytest.mark.parametrize(
    "question, key, answers",
    [
        ({"question": "M", "choices": CHOICES}, "answer", [1, 0, 2]),
        ({"ctx": "M", "endings": CHOICES}, "label", "102"),
        ({"question": "M", "options": json.dumps(CHOICES)}, "answer", "BAC"),
        ({"prompt": "M", "choices": CHOICES}, "completion", "ab0"),
        ({"question": "M", "choices": CHOICES}, "answer", [2, 1, 3]),
        ({"Question": "M", "A": "b", "B": "a", "C": "0", "D": ""}, "Answer", "BAC"),
        ({"question": "M", "choices": {"text": CHOICES, "label": [*"123"]}}, "answerKey", "213"),
    ],
)
def test_an_answer_is_an_index_a_letter_a_label_or_a_text(scripted, tmp_path, question, key, answers):
    _, results = evaluate(
        tmp_path, [question | {key: one} for one in answers], model=scripted, metric="choice"
    )
    assert [(row["prediction"], row["correct"]) for row in results] == [
        ("a", True),
        ("a", False),
        ("a", False),
    ]


def test_answers_that_can_be_read_in_two_ways_get_a_warning(scripted, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"question": "M", "choices": [1, 2, 3], "answer": 1}])
    warning = "read as indexes from 0, but could also be the choices' texts"
    assert warning in lathe("eval", model=scripted, data=data, metric="choice").stderr


def test_exact_match_is_of_the_greedy_answer(tiny, tmp_path):
    model, rows = load(tiny("llama")), []
    for row in PAIRS[:5]:
        prompt = torch.tensor([TOKENIZER.encode(row["prompt"])])
        ids = model.generate(prompt, max_new_tokens=4, do_sample=False, pad_token_id=END)[
            0, prompt.shape[1] :
        ]
        rows.append(
            row | {"completion": TOKENIZER.decode(ids, skip_special_tokens=True) + "!" * (row["id"] % 2)}
        )
    summary, results = evaluate(tmp_path, rows, model=tiny("llama"), metric="exact", max_new_tokens=4)
    assert [row["correct"] for row in results] == [True, False, True, False, True]
    assert summary["exact_interval"][0] < summary["exact"] == 0.6 < summary["exact_interval"][1]


def test_results_stand_beside_the_columns_of_a_csv(scripted, tmp_path):
    data, out = tmp_path / "rows.csv", tmp_path / "out.csv"
    data.write_text('ask,want,correct\n"é, ""M",ab,yes\nQ,w?,\nQ,w,no\n', encoding="cp1252")
    keys = {"prompt_key": "ask", "completion_key": "want", "encoding": "cp1252"}
    done = lathe("eval", model=scripted, data=data, out=out, metric="exact", stop="x", **keys)
    assert "66.7%  (20.8% to 93.9%)" in done.stdout
    assert list(csv.reader(out.open(newline=""))) == [
        ["ask", "want", "correct", "prediction", "eval_correct", "finish_reason"],
        ['é, "M', "ab", "yes", "ab", "true", "stop"],
        ["Q", "w?", "", "w?\n", "true", "stop"],
        ["Q", "w", "no", "w?\n", "false", "stop"],
    ]


def test_a_tuned_model_gets_its_numbers_right_and_is_called_better(tiny, tmp_path):
    rows = [{"question": letter, "answer": f"So {7 * i}."} for i, letter in enumerate("abcdef")]
    data = write_rows(tmp_path / "train.jsonl", rows)
    lathe("finetune", model=tiny("llama"), data=data, out=tmp_path / "out", steps=120, lr=1e-2, lora_rank=16)
    asked = [row | {"answer": f"1 + 2\n#### {7 * i + (i == 5)}.0"} for i, row in enumerate(rows)]
    flags = {"adapter": tmp_path / "out", "metric": "number", "max_new_tokens": 8}
    assert [row["correct"] for row in evaluate(tmp_path, asked, **flags)[1]] == [True] * 5 + [False]
    done = lathe("eval", data=data, **flags)
    assert "The adapter is better than its base." in done.stdout
    assert "of the base's 6 answers were cut at 8 tokens" in done.stderr


def test_the_loss_is_the_validation_loss(chat_model, tmp_path):
    def chat(weight, *texts):
        turns = zip(["user", "assistant"] * 2, texts, strict=False)
        return {"w": weight, "messages": [{"role": role, "content": text} for role, text in turns]}

    rows = [chat(2, "a", "bc"), chat(1, "no answer"), chat(1, "d", "e", "f", "gh"), chat(0.5, "i", "j" * 90)]
    data = tmp_path / "rows.json"
    data.write_text(json.dumps(rows))  # all on one line
    flags = {"data": data, "max_length": 80, "weight_key": "w"}
    lathe("finetune", model=chat_model, val_data=data, out=tmp_path / "out", steps=2, lr=1e-2, **flags)
    before, after = (row["val_loss"] for row in metrics_of(tmp_path / "out", "val_loss"))
    summary = json.loads(
        lathe("eval", adapter=tmp_path / "out", out=tmp_path / "r.jsonl", json=True, **flags).stdout
    )
    assert (summary["base"]["loss"], summary["loss"]) == pytest.approx((before, after), rel=1e-5)
    assert summary["perplexity"] == pytest.approx(math.exp(after), rel=1e-4)
    assert summary["difference"]["loss"] == pytest.approx(after - before, abs=1e-4)
    results = rows_of((tmp_path / "r.jsonl").read_text())
    assert [row["messages"] for row in results] == [rows[i]["messages"] for i in (0, 2, 3)]
    expected = -log_prob(load(chat_model), "[user]a<|end|>\n[assistant]", "bc<|end|>") / 3
    assert results[0]["base_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.needs("mpirun")
@pytest.mark.parametrize("metric", ["loss", "exact", "choice"])
def test_ranks_share_out_the_rows(tiny, tmp_path, metric):
    alone, shared = (
        evaluate(tmp_path, PAIRS[:2], ranks, model=tiny("llama"), metric=metric) for ranks in (1, 3)
    )
    assert shared[0][metric] == pytest.approx(alone[0][metric], rel=1e-5)
    assert [row.get("prediction") for row in shared[1]] == [row.get("prediction") for row in alone[1]]


@pytest.mark.parametrize(
    "metric, ranks, flags",
    [
        ("choice", 1, {}),
        ("exact", 1, {"method": "full"}),
        pytest.param("choice", 2, {"zero": 3}, marks=pytest.mark.needs("mpirun")),
        pytest.param("exact", 2, {"zero": 3, "method": "full"}, marks=pytest.mark.needs("mpirun")),
        pytest.param("exact", 2, {"zero": 1}, marks=pytest.mark.needs("mpirun")),
    ],
)
def test_the_validation_metric_is_what_eval_measures(tiny, tmp_path, metric, ranks, flags):
    data, out = write_rows(tmp_path / "train.jsonl", PAIRS), tmp_path / "out"
    flags = flags | {"val_data": data, "val_metric": metric, "val_every": 10, "steps": 20, "lr": 4e-3}
    run(mpirun(ranks) + command_line("finetune", model=tiny("llama"), data=data, out=out, threads=1, **flags))
    logged = [row[f"val_{metric}"] for row in metrics_of(out, f"val_{metric}")]

    def measured(folder):
        source = "adapter" if (folder / "adapter_config.json").exists() else "model"
        return evaluate(tmp_path, PAIRS, metric=metric, **{source: folder})[0][metric]

    assert [logged[0], logged[-1], max(logged)] == [measured(f) for f in (tiny("llama"), out, out / "best")]
    assert len(logged) == 3 and logged[-1] > logged[0]


def test_the_validation_metric_of_a_split_is_of_the_held_out_rows_alone(scripted, tmp_path):
    # The model is right on one row in two, so the loss of one held-out row tells which kind it is.
    data = tmp_path / "rows.json"
    data.write_text(json.dumps([{"prompt": "H", "completion": ["<", "z"][i % 2]} for i in range(4)]))
    seen = set()
    for seed in range(6):
        out = tmp_path / str(seed)
        lathe(
            "finetune",
            model=scripted,
            data=data,
            out=out,
            val_split=0.25,
            val_metric="exact",
            steps=1,
            seed=seed,
        )
        seen.add(tuple(metrics_of(out, key)[0][key] for key in ("val_loss", "val_exact")))
    assert [exact for _, exact in sorted(seen)] == [1, 0]


def test_long_choices_take_turns_in_the_small_cache_of_a_training_run(tiny, tmp_path):
    _, results = evaluate(tmp_path, QUESTIONS * 3, model=tiny("llama"), metric="choice")
    # Every row's answer is what the model picks, so a single other pick would show.
    rows = [
        one | {"answer": one["choices"].index(row["prediction"])}
        for one, row in zip(QUESTIONS * 3, results, strict=True)
    ]
    data = write_rows(tmp_path / "train.jsonl", rows)
    lathe(
        "finetune",
        model=tiny("llama"),
        data=data,
        val_data=data,
        val_metric="choice",
        steps=1,
        batch=1,
        out=tmp_path / "out",
    )
    assert metrics_of(tmp_path / "out", "val_choice")[0]["val_choice"] == 1


def test_the_plan_counts_the_cache_of_the_validation_metric(tiny, tmp_path):
    data = write_rows(tmp_path / "train.jsonl", PAIRS)
    flags = {"model": tiny("llama"), "data": data, "dry_run": True}
    assert "kv cache" in lathe("finetune", val_split=0.3, val_metric="exact", **flags).stdout
    assert "kv cache" not in lathe("finetune", val_split=0.3, **flags).stdout
    assert "--val-metric needs something to validate on" in refusal("finetune", val_metric="exact", **flags)


def choice_row(answer, choices="xy"):
    return {"question": "?", "choices": list(choices), "answer": answer}


@pytest.mark.parametrize(
    "rows, flags, message",
    [
        (
            [choice_row(0), choice_row(7)],
            {"metric": "choice"},
            'rows.jsonl:2: the answer "7" is none of the 2',
        ),
        ([choice_row(0), choice_row("B")], {"metric": "choice"}, "rows.jsonl:2: the answers before this row"),
        ([choice_row(0, ["x", " "])], {"metric": "choice"}, "rows.jsonl:1: choice 2 is blank"),
        ([choice_row(0, "x")], {"metric": "choice"}, "rows.jsonl:1: the row has fewer than two"),
        (PAIRS[:1], {"metric": "choice"}, "leaves no choice"),
        (PAIRS, {"metric": "choice", "choices": "a,ab"}, 'rows.jsonl:3: the answer "c" is not one of'),
        (PAIRS, {"metric": "choice", "letters": True}, "--letters needs each row's own choices"),
        (PAIRS, {"metric": "number"}, "rows.jsonl:1: the answer has no final number"),
        ([{"prompt": "a", "completion": " "}], {"metric": "exact"}, "rows.jsonl:1: the answer is blank"),
        ([{"text": "a", "label": "b"}], {"metric": "exact"}, "--completion-key"),
        ([{"prompt": "a" * 400, "completion": "b"}], {"metric": "exact"}, "rows.jsonl:1: this row takes 400"),
        (PAIRS, {"stop": "x"}, "--stop has no effect without --metric exact or number"),
        (PAIRS, {"out": "results.txt"}, "name a .jsonl or a .csv file"),
        (PAIRS, {"out": "rows.jsonl"}, "would replace the data"),
    ],
)
def test_bad_input_is_refused_with_its_place(tiny, tmp_path, monkeypatch, rows, flags, message):
    monkeypatch.chdir(tmp_path)
    assert message in refusal(
        "eval", model=tiny("gpt2"), data=write_rows(tmp_path / "rows.jsonl", rows), **flags
    )


def test_python_gives_what_the_command_gives(tiny, tmp_path):
    save_peft_adapter(tiny("llama"), tmp_path / "adapter")
    summary, _ = evaluate(tmp_path, PAIRS, adapter=tmp_path / "adapter")
    options = {"adapter": tmp_path / "adapter", "device": DEVICE, "dtype": "f32"}
    done = package.evaluate("", tmp_path / "rows.jsonl", **options)
    assert (done.rows, list(done.metrics)) == (13, ["loss", "perplexity"])
    for found, line in [
        (done.metrics, summary),
        (done.base, summary["base"]),
        (done.difference, summary["difference"]),
    ]:
        loss = found["loss"]
        assert [loss.value, loss.low, loss.high] == pytest.approx(
            [line["loss"], *line["loss_interval"]], abs=1e-5
        )
    assert package.evaluate("", tmp_path / "rows.jsonl", metric="choice", no_base=True, **options).base == {}
