"""An adapter's own tokenizer, chat template and end token."""

import json
import shutil

import lathe as package
import pytest
import torch
from gguf_files import export, settings_of
from lora import save_peft_adapter
from new_tokens import TEMPLATE, save_changed_adapter, tokenizer_with_end
from peft import LoraConfig, get_peft_model
from program import lathe, rows_of, write_rows
from serving import Server
from tiny_models import VOCABULARY, edit_json, load
from transformers import AutoTokenizer, GenerationConfig, Trainer, TrainingArguments

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ASKED = [{"role": "user", "content": "Hi"}]
CHAT = [*ASKED, {"role": "assistant", "content": "ok<spare3>"}]
STOP = VOCABULARY + 1
GREEDY = {"prompt": "Hi", "temperature": 0, "max_new_tokens": 9}


def sample(**flags):
    return rows_of(lathe("generate", json=True, **GREEDY | flags).stdout)[0]


def prompt_ids(folder):
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(ASKED, add_generation_prompt=True)[
        "input_ids"
    ]


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    """Saved by transformers' Trainer, which taught it CHAT with a new template and a new end token."""
    folder = tmp_path_factory.mktemp("trained")
    tokenizer, model = tokenizer_with_end(tiny("llama"), "<|over|>", STOP + 1), load(tiny("llama"))
    torch.manual_seed(0)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = get_peft_model(model, LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]))
    ids = tokenizer.apply_chat_template(CHAT)["input_ids"]
    settings = {
        "max_steps": 12,
        "learning_rate": 0.05,
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
    }
    arguments = TrainingArguments(folder, save_strategy="no", **settings)
    trainer = Trainer(
        model, arguments, train_dataset=[{"input_ids": ids, "labels": ids}], processing_class=tokenizer
    )
    trainer.train()
    trainer.save_model()
    return folder


def test_the_commands_and_the_api_use_them(adapter, tmp_path):
    row = sample(adapter=adapter)
    assert (row["prompt_ids"], row["text"], row["ids"][-1]) == (prompt_ids(adapter), "ok<spare3>", STOP)
    assert lathe("chat", adapter=adapter, **GREEDY).stdout.strip() == "ok<spare3>"
    scored = rows_of(
        lathe("score", adapter=adapter, input=write_rows(tmp_path / "a.jsonl", [{"messages": CHAT}])).stdout
    )
    assert scored[0]["ids"] == AutoTokenizer.from_pretrained(adapter).apply_chat_template(CHAT)["input_ids"]
    model = package.Model(adapter=adapter, device="cpu")
    assert model.generate("Hi", temperature=0, max_new_tokens=9)[0].text == "ok<spare3>"


def test_a_server_keeps_each_adapters_own(tiny, adapter, tmp_path):
    base = tiny("llama")
    # This one ends at the letter that the first one starts with.
    save_peft_adapter(base, tmp_path)
    AutoTokenizer.from_pretrained(base, eos_token="o").save_pretrained(tmp_path)
    with Server("--adapter", f"own={adapter}", "--adapter", f"other={tmp_path}", model=base) as server:
        reply = server.chat(
            "Hi", {"skip_special_tokens": False}, model="own", temperature=0, max_tokens=9, logprobs=True
        )
        assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("ok<spare3>", "stop")
        assert reply.choices[0].logprobs.content[2].token == "<spare3>"
        assert reply.usage.prompt_tokens == len(prompt_ids(adapter))
        used = [
            server.complete("<spare3>", model=name, max_tokens=1).usage.prompt_tokens
            for name in ("own", "other")
        ]
        assert used == [1, len("<spare3>")]


def test_eval_compares_it_with_a_base_that_has_other_tokens(adapter, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [{"messages": CHAT}])
    (result,) = rows_of(
        lathe("eval", adapter=adapter, data=data, metric="exact", max_new_tokens=9, json=True).stdout
    )
    assert (result["exact"], result["base"]["exact"]) == (1, 0)


def test_they_are_exported(tiny, adapter, tmp_path):
    merged = tmp_path / "merged"
    lathe("export", adapter=adapter, out=merged)
    assert prompt_ids(merged) == prompt_ids(adapter)
    assert STOP in GenerationConfig.from_pretrained(merged).eos_token_id
    ids = torch.tensor([prompt_ids(merged)])
    written = load(merged).generate(ids, max_new_tokens=9, do_sample=False)[0, ids.shape[1] :]
    assert AutoTokenizer.from_pretrained(merged).decode(written) == "ok<spare3><|over|>"
    settings = settings_of(export(tiny("llama"), tmp_path / "model.gguf", adapter=adapter))
    assert (settings["tokenizer.chat_template"], settings["tokenizer.ggml.eos_token_id"]) == (TEMPLATE, STOP)
    assert settings["tokenizer.ggml.tokens"][STOP] == "<|over|>"


def test_a_prompt_style_replaces_the_template_but_not_the_tokens(adapter):
    ids = sample(adapter=adapter, prompt="<spare3>", prompt_style="alpaca")["prompt_ids"]
    tokenizer = AutoTokenizer.from_pretrained(adapter)
    assert tokenizer.decode(ids).endswith("### Response:")
    assert tokenizer.convert_tokens_to_ids("<spare3>") in ids


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_run_that_goes_on_from_it_keeps_them(adapter, tmp_path, method):
    data = write_rows(tmp_path / "a.jsonl", [{"messages": CHAT}])
    lathe("finetune", adapter=adapter, method=method, data=data, steps=1, out=tmp_path / "out")
    assert prompt_ids(tmp_path / "out") == prompt_ids(adapter)
    assert sample(**{"adapter" if method == "lora" else "model": tmp_path / "out"})["ids"][-1] == STOP


def test_what_an_adapter_lacks_stays_the_bases(tiny, tmp_path):
    base, adapter = shutil.copytree(tiny("llama"), tmp_path / "base"), tmp_path / "adapter"
    edit_json(base / "tokenizer_config.json", chat_template=TEMPLATE)
    save_changed_adapter(base, adapter)
    own = AutoTokenizer.from_pretrained(base)

    AutoTokenizer.from_pretrained(tiny("llama")).save_pretrained(adapter)  # it has no template
    assert sample(adapter=adapter)["prompt_ids"] == prompt_ids(base)
    (adapter / "tokenizer.json").unlink()
    config = {"eos_token": "<|end|>", "chat_template": "{{ messages[0].content }}?{{ eos_token }}"}
    (adapter / "tokenizer_config.json").write_text(json.dumps(config))
    assert own.decode(sample(adapter=adapter)["prompt_ids"]) == "Hi?<|end|>"
    (adapter / "tokenizer_config.json").unlink()
    (adapter / "chat_template.jinja").write_text("{{ eos_token }}{{ messages[0].content }}")
    assert own.decode(sample(adapter=adapter)["prompt_ids"]) == "<|end|>Hi"
