"""Token ids, spans and decoded text against transformers, tokenizers and sentencepiece."""

import json
import shutil
import time
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest
import sentencepiece
from hypothesis import example, given, settings
from hypothesis import strategies as st
from published import GPT2, GRANITE, PYTHIA, SMOLLM2, hub_tokenizer, shared_data
from text_probe import Probe, start_probe
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre
from transformers import AutoTokenizer

LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
O200K_WORDS = TEKKEN_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|").replace(
    r"\p{M}]+|", r"\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
)
FRAGMENTS = [
    *["<s>", "</s>", "<unk>", "<|endoftext|>", "<|im_start|>", "<|im_end|>", "<s", "<extra>", "<pad>"],
    *["<left>", "<right>", "<left>x", "solo", "Norm", "norm", "▁", "<0x41>"],
    *[
        " ",
        " ",
        " ",
        "  ",
        "    ",
        "\n",
        "\n\n",
        "\r\n",
        "\t",
        "\xa0",
        "\x85",
        "\u180e",
        "\u2028",
        "\x1c",
        "\0",
    ],
    *["the", "The", "THE", "theThe", "token", "'s", "'LL", "'ſ", "1", "2024", "٣", "½", "...", "/", "_", "$"],
    *["é", "e\u0301", "\u0323\u0307", "Å", "\u212b", "ﬁ", "İ", "ß", "한", "\u1112\u1161", "\u11ab", "\u11a7"],
    *["語", "日本語", "🙂", "👩\u200d💻", "\ufeff"],
]
# The references use other Unicode versions than PCRE2 and utf8proc, so new characters may differ.
OLD_CHARACTERS = st.characters(max_codepoint=0xFFFF, exclude_categories=["Cs", "Cn"]).filter(
    lambda c: unicodedata.ucd_3_2_0.category(c) != "Cn"
)
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.text(OLD_CHARACTERS, max_size=3), max_size=24).map("".join)
# AutoTokenizer takes any tokenizer.json with that word in it, even as a token, for a byte-level one.
PROSE = Path(__file__).read_text(encoding="utf-8").replace("ByteLevel", "Bytes")
Build = Callable[[Path], Path]


@pytest.fixture(scope="module")
def probe() -> Iterator[Probe]:
    with start_probe() as running:
        yield running


def for_many_texts(check: Callable[[str], None]) -> None:
    @settings(max_examples=120, derandomize=True, deadline=None, database=None)
    @given(TEXTS)
    @example(PROSE)
    @example("".join(FRAGMENTS))
    @example("<s>word</s> word <s>  word")
    @example("the" * 700 + " " * 300 + "語" * 900 + "." * 300)
    def run(text: str) -> None:
        check(text)

    run()


def train(normalizer: Any, splitter: Any, decoder: Any, byte_level: bool, **options: Any) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.decoder = normalizer, splitter, decoder
    fallback = [f"<0x{byte:02X}>" for byte in range(256)] if options.get("byte_fallback") else []
    trainer = trainers.BpeTrainer(
        vocab_size=1200,
        special_tokens=["<unk>", "<s>", "</s>", *fallback],
        initial_alphabet=pre.ByteLevel.alphabet() if byte_level else [],
        show_progress=False,
    )
    tokenizer.train_from_iterator([*PROSE.splitlines(keepends=True), "".join(FRAGMENTS[17:40]) * 9], trainer)
    file = json.loads(tokenizer.to_str())
    file["model"].update(options)
    file["added_tokens"] = file["added_tokens"][:3]
    if options.get("ignore_merges"):  # leaves words that no merge reaches
        file["model"]["merges"] = file["model"]["merges"][:500]
    tokenizer = Tokenizer.from_str(json.dumps(file))
    bos = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    offsets = processors.ByteLevel(trim_offsets=False)
    tokenizer.post_processor = processors.Sequence([offsets, bos]) if byte_level else bos
    tokenizer.add_tokens(
        [
            AddedToken("<left>", lstrip=True, normalized=False),
            AddedToken("<left>x", normalized=False),
            AddedToken("<right>", rstrip=True, normalized=False),
            AddedToken("solo", single_word=True, normalized=False),
            AddedToken("Norm", normalized=True),
        ]
    )
    return tokenizer


def byte_level(words: str, normalizer: Any = None, **options: Any) -> Tokenizer:
    steps = [pre.Split(Regex(words), "isolated"), pre.ByteLevel(add_prefix_space=False, use_regex=False)]
    return train(normalizer, pre.Sequence(steps), decoders.ByteLevel(), True, **options)


def llama2(legacy_form: bool) -> Tokenizer:
    marks = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    return train(
        marks if legacy_form else None,
        None if legacy_form else pre.Metaspace(prepend_scheme="first", split=False),
        decoders.Sequence(steps),
        False,
        byte_fallback=True,
        fuse_unk=True,
        unk_token="<unk>",
    )


def characters(normalizer: Any, *splitters: Any, decoder: Any = None, fuse_unk: bool = False) -> Tokenizer:
    return train(
        normalizer, pre.Sequence(list(splitters)), decoder, False, unk_token="<unk>", fuse_unk=fuse_unk
    )


def folder_of(source: Callable[[], Tokenizer | Path], model_type: str = "llama", **config: Any) -> Build:
    def build(folder: Path) -> Path:
        made = source()
        if isinstance(made, Path):
            shutil.copy(made, folder / "tokenizer.model")
        else:
            made.save(str(folder / "tokenizer.json"))
        stated = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"} | config
        (folder / "tokenizer_config.json").write_text(json.dumps(stated))
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
        return folder

    return build


def with_token_map(folder: Path) -> Path:
    folder_of(lambda: llama2(True), tokenizer_class="LlamaTokenizer")(folder)
    pad = {"content": "<pad>", "lstrip": True, "normalized": False}
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": "<extra>", "pad_token": pad}))
    return folder


def qwen() -> Tokenizer:
    return byte_level(LLAMA3_WORDS.replace("{1,3}", ""), normalizers.NFC())


def mistral_model() -> Path:
    return shared_data("tokenizers/mistral-v1/tokenizer.model")


def unigram_model() -> Path:
    return shared_data("tokenizers/spm-unigram/test_model.model")


LISTED = {"2": {"content": "</s>", "special": True, "rstrip": True}, "5000": {"content": "<extra>"}}
FOLDERS: dict[str, Build] = {
    "gpt2": lambda _: hub_tokenizer(GPT2),
    "smollm2": lambda _: hub_tokenizer(SMOLLM2),
    "smollm2-file": folder_of(lambda: Tokenizer.from_file(str(hub_tokenizer(SMOLLM2) / "tokenizer.json"))),
    "llama3": folder_of(lambda: byte_level(LLAMA3_WORDS, ignore_merges=True), bos_token="<s>"),
    "llama3-as-llama-class": folder_of(
        lambda: byte_level(LLAMA3_WORDS), tokenizer_class="LlamaTokenizerFast"
    ),
    "tekken": folder_of(lambda: byte_level(TEKKEN_WORDS, ignore_merges=True), "mistral"),
    "qwen2": folder_of(qwen, "qwen2", tokenizer_class="LlamaTokenizerFast", added_tokens_decoder=LISTED),
    "qwen3": folder_of(
        qwen, "qwen3", tokenizer_class="Qwen2Tokenizer", additional_special_tokens=["<extra>"]
    ),
    "qwen3_5": folder_of(qwen, "qwen3_5", tokenizer_class="Qwen2Tokenizer", added_tokens_decoder=LISTED),
    "qwen3_5-undeclared": folder_of(qwen, "qwen3_5_text", tokenizer_class=None),
    "o200k": folder_of(lambda: byte_level(O200K_WORDS, ignore_merges=True), "gpt_oss"),
    "granite": lambda _: hub_tokenizer(GRANITE),
    "pythia": lambda _: hub_tokenizer(PYTHIA),
    "neox": folder_of(qwen, "gpt_neox", tokenizer_class="GPTNeoXTokenizerFast", add_prefix_space=True),
    "olmo3": folder_of(qwen, "olmo3", tokenizer_class="GPT2Tokenizer"),
    "gemma": folder_of(lambda: llama2(True), "gemma3", tokenizer_class="GemmaTokenizer"),
    "phi3": folder_of(
        lambda: llama2(True), "phi3", tokenizer_class="LlamaTokenizer", added_tokens_decoder=LISTED
    ),
    "ministral3": folder_of(lambda: llama2(True), "mistral3", tokenizer_class="LlamaTokenizerFast"),
    "gpt2-prefix-space": folder_of(qwen, "gpt2", tokenizer_class="GPT2Tokenizer", add_prefix_space=True),
    "mistral-legacy-form": folder_of(lambda: llama2(True), "mistral", tokenizer_class="LlamaTokenizer"),
    "mistral-metaspace": folder_of(lambda: llama2(False), "mistral", added_tokens_decoder=LISTED),
    "llama2-legacy-on": folder_of(lambda: llama2(True), tokenizer_class="LlamaTokenizer", legacy=True),
    "llama2-legacy-off": folder_of(
        lambda: llama2(True), tokenizer_class="LlamaTokenizer", legacy=False, add_eos_token=True
    ),
    "llama2-no-prefix": folder_of(
        lambda: llama2(True), tokenizer_class="LlamaTokenizer", add_prefix_space=False
    ),
    "llama2-token-map": with_token_map,
    "split-special-tokens": folder_of(lambda: llama2(False), split_special_tokens=True),
    "nfkc-lowercase": folder_of(
        lambda: characters(
            normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase(), normalizers.Strip()]),
            pre.Metaspace(),
            decoder=decoders.Metaspace(),
            fuse_unk=True,
        )
    ),
    "nfd-words": folder_of(lambda: characters(normalizers.NFD(), pre.Whitespace(), pre.Digits())),
    "split-behaviours": folder_of(
        lambda: characters(
            normalizers.Sequence([normalizers.NFKD(), normalizers.Replace(Regex(r"\n+"), "/")]),
            pre.WhitespaceSplit(),
            pre.Punctuation("contiguous"),
            pre.Split("e", "merged_with_previous"),
            pre.Split(Regex("[a-s]+"), "merged_with_next", invert=True),
        )
    ),
    "sentencepiece-legacy-on": folder_of(mistral_model, "mistral", legacy=True, add_bos_token=True),
    "sentencepiece-legacy-off": folder_of(mistral_model, "mistral", legacy=False, add_eos_token=True),
}


@pytest.mark.parametrize("name", FOLDERS)
def test_folder_matches_auto_tokenizer(probe: Probe, tmp_path: Path, name: str) -> None:
    folder = FOLDERS[name](tmp_path)
    reference = AutoTokenizer.from_pretrained(folder)
    facts = probe.ask(tokenizer=folder, save=tmp_path / "saved")
    assert (facts["bos"], facts["eos"]) == (reference.bos_token_id, reference.eos_token_id)
    assert facts["size"] == len(reference)
    # The library decodes a normalized added token as its normalized text; Lathe gives its content.
    normalized = {i for i, token in reference.added_tokens_decoder.items() if token.content == "Norm"}

    def check(text: str) -> None:
        ids = reference.encode(text)
        plain = [i for i in reference.encode(text, add_special_tokens=False) if i not in normalized]
        answer = probe.ask(tokenizer=folder, text=text, decode=plain)
        assert answer["ids"] == ids
        assert answer["text"] == reference.decode(plain)
        assert answer["spans"] == sorted(answer["spans"])
        assert all(begin <= end <= len(text.encode()) for begin, end in answer["spans"])

    for_many_texts(check)

    # An export keeps every setting, even beside the config.json of another architecture.
    (tmp_path / "saved" / "config.json").write_text('{"model_type": "gpt2"}')
    text = "".join(FRAGMENTS) + "</s>word  1"
    assert AutoTokenizer.from_pretrained(tmp_path / "saved").encode(text) == reference.encode(text)
    assert probe.ask(tokenizer=tmp_path / "saved", text=text)["ids"] == reference.encode(text)


@pytest.mark.parametrize("name", ["llama3", "qwen3", "mistral-legacy-form", "llama2-legacy-on"])
def test_spans_match_offsets(probe: Probe, tmp_path: Path, name: str) -> None:
    folder = FOLDERS[name](tmp_path)
    text = "<s>The token <left><right>  word</s>the Norm \n" + PROSE.encode("ascii", "ignore").decode()
    offsets = AutoTokenizer.from_pretrained(folder)(text, return_offsets_mapping=True)["offset_mapping"]
    assert probe.ask(tokenizer=folder, text=text)["spans"] == [list(pair) for pair in offsets]


def test_llama_cpp_cases(probe: Probe) -> None:
    folder = shared_data("tokenizers/gpt2")
    texts = (folder / "cases.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [
        [int(word) for word in line.split()] for line in (folder / "cases.out").read_text().splitlines()
    ]
    assert len(texts) == 46
    assert [probe.ask(tokenizer=folder / "tokenizer.json", text=text)["ids"] for text in texts] == expected
    assert probe.ask(tokenizer=folder)["eos"] == 50256


@pytest.mark.parametrize("model", [mistral_model, unigram_model])
def test_bare_model_matches_sentencepiece(probe: Probe, model: Callable[[], Path]) -> None:
    reference = sentencepiece.SentencePieceProcessor(model_file=str(model()))

    def check(text: str) -> None:
        text = text.replace("<s>", "").replace("</s>", "").replace("<unk>", "")
        answer = probe.ask(tokenizer=model(), text=text)
        assert answer["ids"] == reference.encode(text, add_bos=True)
        if reference.unk_id() not in answer["ids"]:
            ids = answer["ids"][1:]
            assert probe.ask(tokenizer=model(), decode=ids)["text"] == reference.decode(ids)

    for_many_texts(check)
    check(shared_data("botchan.txt").read_bytes().decode()[:50_000])


@pytest.mark.parametrize("legacy", [True, False])
def test_space_after_special_token_in_llama_class(probe: Probe, tmp_path: Path, legacy: bool) -> None:
    folder = folder_of(mistral_model, tokenizer_class="LlamaTokenizer", legacy=legacy)(tmp_path)
    reference = AutoTokenizer.from_pretrained(folder)
    for text in ["<s>Hello</s>there", "<s> Hello </s> there", " Hello", "Hi</s>\n<s>[INST] 語🙂"]:
        assert probe.ask(tokenizer=folder, text=text)["ids"] == reference.encode(text)


@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
def test_byte_tokenizer_export(probe: Probe, tmp_path: Path, model_type: str) -> None:
    probe.ask(tokenizer="bytes", save=tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    reference = AutoTokenizer.from_pretrained(tmp_path)
    text = "".join(FRAGMENTS) + "".join(map(chr, range(256)))
    ids = probe.ask(tokenizer="bytes", text=text)["ids"]
    assert reference.encode(text) == ids
    assert reference.decode(ids) == text
    assert (len(reference), reference.eos_token_id) == (257, 256)


@pytest.mark.parametrize(
    "name", ["gpt2", "tekken", "qwen3", "mistral-legacy-form", "bpe-model", "unigram-model"]
)
def test_unbroken_runs_take_near_linear_time(probe: Probe, tmp_path: Path, name: str) -> None:
    bare = {"bpe-model": mistral_model, "unigram-model": unigram_model}
    path = bare[name]() if name in bare else FOLDERS[name](tmp_path)
    for character in "a .語":
        small, large = (
            probe.ask(tokenizer=path, text=character * count, spans=False, ids=False)["encode_seconds"]
            for count in (20_000, 320_000)
        )
        # Sixteen times the text would take 256 times as long if the time were quadratic.
        assert large < 64 * small + 0.5


def test_encodes_faster_than_the_tokenizers_library(probe: Probe) -> None:
    file = hub_tokenizer(GPT2) / "tokenizer.json"
    reference = Tokenizer.from_file(str(file))
    text = PROSE * 20
    ours, theirs = [], []
    for _ in range(3):  # the best of each counts, as other tests share the cores
        start = time.perf_counter()
        ids = reference.encode(text).ids
        theirs.append(time.perf_counter() - start)
        answer = probe.ask(tokenizer=file, text=text, spans=False)
        ours.append(answer["encode_seconds"])
        assert answer["ids"] == ids
    assert min(ours) < min(theirs)
