"""Running and tuning a base in block formats, against transformers and PEFT on its unpacked weights."""

import json
from types import SimpleNamespace

import pytest
import torch
from gguf import GGUFReader
from gguf_files import export
from gradients import UNEVEN, check_gradients, finetune, loss_of, second_step, trained
from peft import LoraConfig, PeftModel, get_peft_model
from program import lathe, metrics_of
from safetensors import safe_open
from scoring import assert_close, lathe_log_probs, random_rows, reference_log_probs
from tiny_models import llama, load, save_tiny_model

CHATS = UNEVEN[:3]
ROWS = random_rows((2, 20))


def unpacked(file):
    lathe("export", model=file, format="hf", out=file.with_suffix(""))
    return file.with_suffix("")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Wide enough for K-quants. In Q4_K_M its V has another format than Q and K."""
    folder = tmp_path_factory.mktemp("blocks")
    sizes = {"hidden_size": 256, "intermediate_size": 96, "num_attention_heads": 4, "num_hidden_layers": 1}
    source = save_tiny_model(folder / "source", **llama(**sizes, tie_word_embeddings=True))
    file = export(source, folder / "model.gguf", quantize="q4_k_m")
    assert {"Q4_K", "Q6_K"} <= {tensor.tensor_type.name for tensor in GGUFReader(file).tensors}
    return SimpleNamespace(source=source, file=file, unpacked=unpacked(file))


@pytest.mark.parametrize(
    "name",
    [
        "q4_k_m",
        *(pytest.param(x, marks=pytest.mark.long) for x in ("q8_0", "q4_0", "iq4_nl", "q5_k_m", "q6_k")),
    ],
)
def test_quantizing_on_loading_gives_the_exported_files_weights(base, tmp_path, name):
    file = export(base.source, tmp_path / "model.gguf", quantize=name)
    ours = lathe_log_probs(ROWS, model=base.source, quantize=name, device="reference")
    assert_close(ours, reference_log_probs(load(unpacked(file)), ROWS))
    assert_close(
        lathe_log_probs(ROWS, model=base.source, quantize=name), lathe_log_probs(ROWS, model=file), 1e-4
    )


def test_explain_counts_the_weights_of_each_format(base):
    expected = {}
    for tensor in GGUFReader(base.file).tensors:
        if tensor.tensor_type.name != "F32":
            expected[tensor.tensor_type.name] = expected.get(tensor.tensor_type.name, 0) + tensor.n_elements
    for flags in ({"model": base.file}, {"model": base.source, "quantize": "q4_k_m"}):
        assert (
            json.loads(lathe("explain", json=True, method="lora", **flags).stdout)["block_formats"]
            == expected
        )


def test_qlora_has_the_gradients_of_the_unpacked_model(base, tmp_path):
    def step_on(device):
        folders = second_step(base.file, tmp_path / device, "lora", CHATS, device=device)
        models = (
            PeftModel.from_pretrained(load(base.unpacked), folder, is_trainable=True) for folder in folders
        )
        return *models, metrics_of(folders[1])[1]

    start, result, metrics = step_on("reference")
    check_gradients(start, result, CHATS, metrics)

    # The CPU also rounds each matmul's inputs, by up to 1/254 of a block's largest.
    start, result, _ = step_on("cpu")
    flat, weights = torch.nn.utils.parameters_to_vector, list(trained(start).values())
    exact = torch.cat(
        [gradient.flatten() for gradient in torch.autograd.grad(loss_of(start, CHATS), weights)]
    )
    assert torch.cosine_similarity(flat(weights) - flat(trained(result).values()), exact, dim=0) > 0.99


@pytest.mark.parametrize(
    "flags",
    [{"add_tokens": "<new>"}, {"method": "adapter-v2"}, {"method": "full"}],
    ids=["tokens", "adapter-v2", "full"],
)
def test_other_ways_to_tune_see_the_same_weights(base, tmp_path, flags):
    def scores(model, out):
        finetune(out, CHATS[:2], model=model, steps=2, device="reference", **flags)
        return lathe_log_probs(
            ROWS, device="reference", **{"model" if flags.get("method") == "full" else "adapter": out}
        )

    assert_close(scores(base.file, tmp_path / "blocks"), scores(base.unpacked, tmp_path / "floats"))


def test_the_adapter_notes_the_mix_that_it_was_trained_with(base, tmp_path):
    finetune(tmp_path, CHATS[:1], model=base.source, quantize="iq4_nl")
    with safe_open(tmp_path / "adapter_model.safetensors", "pt") as file:
        assert file.metadata()["lathe_base_quantization_v1"] == "iq4_nl"
    flags = {"adapter": tmp_path, "prompt": "a", "max_new_tokens": 1}
    assert "trained with --quantize iq4_nl" in lathe("generate", **flags).stderr
    assert "trained with" not in lathe("generate", quantize="iq4_nl", **flags).stderr


def test_an_adapters_own_head_is_not_rounded_to_the_tied_tables_format(base, tmp_path):
    torch.manual_seed(0)
    tuned = get_peft_model(
        load(base.unpacked), LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    )
    with torch.no_grad():
        for weight in trained(tuned).values():
            weight += 0.1 * torch.randn_like(weight)
    tuned.save_pretrained(tmp_path)
    ours = lathe_log_probs(ROWS, model=base.file, adapter=tmp_path, device="reference")
    assert_close(ours, reference_log_probs(tuned, ROWS))
