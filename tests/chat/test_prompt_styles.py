"""Prompt styles: their layout, their way from training to sampling, and what transformers makes of them."""

import hashlib
import json
import shutil

import pytest
import sentencepiece
from program import lathe, refusal, rows_of, write_rows
from published import shared_data
from sampling_models import BOS, END, save_random
from serving import Server
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

ROWS = [{"instruction": "Add.", "input": "1 2", "output": "3"}, {"instruction": "Hi", "output": "Hello"}]
ASKED = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_random(tmp_path_factory.mktemp("model"))


@pytest.fixture
def data(tmp_path):
    return write_rows(tmp_path / "rows.jsonl", ROWS)


def spelled(ids):
    marks = {256: b"ab", BOS: b"<s>", END: b"<end>"}
    return b"".join(marks.get(i) or bytes([i]) for i in ids).decode()


def prompts(**flags):
    return [
        row["prompt_ids"] for row in rows_of(lathe("generate", json=True, max_new_tokens=1, **flags).stdout)
    ]


def examples(**flags):
    return [row["ids"] for row in rows_of(lathe("score", **flags).stdout)]


def test_alpaca_is_lit_llamas_layout(model, data):
    texts = [spelled(ids) for ids in examples(model=model, input=data, prompt_style="alpaca")]
    preambles, rests = zip(*(text.removeprefix("<s>").split("\n\n", 1) for text in texts), strict=True)
    hashes = [hashlib.sha256(preamble.encode()).hexdigest()[:16] for preamble in preambles]
    assert hashes == ["0c66b5461fd00dbd", "1678ff0c9fe59400"]
    assert rests == (
        "### Instruction:\nAdd.\n\n### Input:\n1 2\n\n### Response:3<end>",
        "### Instruction:\nHi\n\n### Response:Hello<end>",
    )


@pytest.mark.parametrize("legacy", [True, False, None])
def test_alpaca_has_the_ids_that_sentencepiece_gives_the_whole_text(model, data, tmp_path, legacy):
    pieces = shared_data("tokenizers/mistral-v1/tokenizer.model")
    llama = tmp_path / "llama"
    config = LlamaConfig(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1)
    LlamaForCausalLM(config).save_pretrained(llama)
    shutil.copy(pieces, llama)
    if legacy is not None:
        config = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy, "add_bos_token": True}
        (llama / "tokenizer_config.json").write_text(json.dumps(config))
    texts = [spelled(ids[1:-1]) for ids in examples(model=model, input=data, prompt_style="alpaca")]
    expected = sentencepiece.SentencePieceProcessor(str(pieces)).encode(texts, add_bos=True, add_eos=True)
    assert examples(model=llama, input=data, prompt_style="alpaca") == expected


@pytest.mark.parametrize(
    ("style", "with_input", "without"),
    [
        ("Q: {instruction}\r\nA: \r\n", "Q: Add.\n\n1 2\nA: ⟦3<end>⟧", "Q: Hi\nA: "),
        (
            '{"a"} {Prompt}\n\nOn: {{ input }}\n\n{output}.',
            '{"a"} Add.\n\nOn: 1 2\n\n⟦3.<end>⟧',
            '{"a"} Hi\n\n',
        ),
        ("{instruction}={output}\n \n\n", "Add.\n\n1 2=⟦3<end>⟧", "Hi="),
        ("{input}|{instruction}\\{output}<end>", "1 2|Add.\\⟦3<end>⟧", "|Hi\\"),
        (
            "{{ bos_token }}{% for m in messages %}{{ m.content + (eos_token if loop.index0 % 2 else '=') }}"
            "{% endfor %}\n",
            "Add.\n\n1 2=⟦3<end>⟧",
            "Hi=",
        ),
    ],
)
def test_template_files(model, data, tmp_path, style, with_input, without):
    file = tmp_path / "style.txt"
    file.write_bytes(style.encode())
    report = lathe("finetune", model=model, data=data, prompt_style=file, dry_run=True).stdout
    assert f"\n<s>{with_input}\n" in report
    lathe("finetune", model=model, data=data, prompt_style=file, steps=1, out=tmp_path / "out")
    sampled = [spelled(ids) for ids in prompts(adapter=tmp_path / "out", input=data)]
    assert sampled == ["<s>" + with_input.split("⟦")[0], "<s>" + without]


def test_a_prompt_keeps_its_ids_where_it_would_merge_with_the_answer(model, tmp_path):
    file = tmp_path / "style.txt"
    file.write_text("{instruction} a")
    data = write_rows(
        tmp_path / "rows.jsonl", [{"messages": [*ASKED, {"role": "assistant", "content": "b"}]}]
    )
    assert (
        "<s>Hi a⟦b<end>⟧" in lathe("finetune", model=model, data=data, prompt_style=file, dry_run=True).stdout
    )


@pytest.mark.parametrize(
    ("style", "cause"),
    [
        (None, "no such file"),
        ("{input}", "has no {instruction}"),
        ("{instruction}\n{inptu}", "style.txt:2: {inptu} is not a place"),
        ("{instruction}{output}{input}", "a place follows"),
        ("{% if a %}{{ instruction }}{% endif %}", "never reads messages"),
        ("\n{% for m in messages %}", "style.txt:2"),
    ],
)
def test_a_bad_template_is_explained(model, tmp_path, style, cause):
    if style:
        (tmp_path / "style.txt").write_text(style)
    assert cause in refusal("generate", model=model, prompt="Hi", prompt_style=tmp_path / "style.txt")


def test_the_style_goes_wherever_the_result_goes(model, data, tmp_path):
    adapter, plain, full, merged, program = (tmp_path / name for name in "abcde")
    flags = {"model": model, "data": data, "steps": 1}
    lathe("finetune", out=adapter, prompt_style="alpaca", **flags)
    lathe("finetune", out=full, prompt_style="alpaca", method="full", **flags)
    lathe("export", adapter=adapter, out=merged)
    lathe("export", adapter=adapter, out=program, format="program")
    styled, own = prompts(model=model, input=data, prompt_style="alpaca"), prompts(model=model, input=data)
    assert styled != own
    for prompt, example in zip(styled, examples(adapter=adapter, input=data), strict=True):
        assert example[: len(prompt)] == prompt
    for source in ({"adapter": adapter}, {"model": full}, {"model": merged}, {"model": program}):
        assert prompts(input=data, **source) == styled, source
    for folder in (full, merged):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert tokenizer.apply_chat_template(ASKED, add_generation_prompt=True)["input_ids"] == styled[1]

    # Training again without a style removes it.
    shutil.copytree(adapter, plain)
    shutil.rmtree(plain / "checkpoints", ignore_errors=True)
    lathe("finetune", out=plain, overwrite=True, **flags)
    assert prompts(adapter=plain, input=data) == own

    with Server("--adapter", f"a={adapter}", "--adapter", f"b={plain}", model=model) as server:
        used = [
            server.chat("Hi", model=name, max_tokens=1).usage.prompt_tokens for name in ("a", "b", str(model))
        ]
    assert used == [len(styled[1]), len(own[1]), len(own[1])]
    greedy = {"prompt": "Hi", "temperature": 0, "max_new_tokens": 8, "adapter": adapter}
    assert lathe("chat", **greedy).stdout == lathe("generate", **greedy).stdout


def test_a_saved_style_of_version_1_is_read_unless_the_flag_names_another(model, data, tmp_path):
    lathe("finetune", model=model, data=data, steps=1, out=tmp_path / "out")
    (tmp_path / "out/chat_template.jinja").write_text(
        "{% for message in messages %}{{ message.input }}/{{ message.instruction or message.content }}"
        "{% endfor %}{# lathe_prompt_style_v1 #}"
    )
    assert [spelled(ids) for ids in prompts(adapter=tmp_path / "out", input=data)] == ["1 2/Add.", "/Hi"]
    (ids,) = prompts(adapter=tmp_path / "out", prompt="Hi", prompt_style="alpaca")
    assert spelled(ids).endswith("### Response:")
