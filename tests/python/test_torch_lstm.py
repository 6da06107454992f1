"""lathe.torch.LSTM against torch.nn.LSTM. LATHE_DEVICE=cuda runs it on a GPU."""

import copy
import itertools
import os
import pickle
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from lathe import _lstm_ops
from lathe.torch import LSTM
from torch.nn.utils.rnn import PackedSequence, pack_sequence

DEVICE = os.environ.get("LATHE_DEVICE", "cpu")
LENGTHS = (2, 7, 1, 7, 4)


@pytest.fixture(autouse=True)
def seeded_and_without_cudnn():
    """cuDNN would round to TF32, and would take the large layers from Lathe's kernels."""
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    with torch.backends.cudnn.flags(enabled=False):
        yield
    torch.set_num_threads(threads)


def twins(*sizes, **options):
    ours, theirs = LSTM(*sizes, **options, device=DEVICE), torch.nn.LSTM(*sizes, **options, device=DEVICE)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def random(*shape):
    return torch.randn(*shape, device=DEVICE, requires_grad=True)


def results(layer, input, hx=None):
    """The outputs, and the gradients of a random mix of them."""
    output, states = layer(input, hx)
    if isinstance(input, PackedSequence):
        assert all(ours is given for ours, given in zip(output[1:], input[1:], strict=True))
        output, input = output.data, input.data
    outputs = [output, *states]
    chance = torch.Generator().manual_seed(1)
    mix = [torch.randn(one.shape, generator=chance).to(one) for one in outputs]
    return [*outputs, *torch.autograd.grad(outputs, [input, *(hx or ()), *layer.parameters()], mix)]


def assert_agree(ours, theirs, share=1e-5):
    for mine, expected in zip(ours, theirs, strict=True):
        torch.testing.assert_close(mine, expected, rtol=0, atol=share * expected.abs().max().item())


@pytest.mark.parametrize("layout", ["time_first", "batch_first", "unbatched", "packed", "packed_sorted"])
def test_outputs_and_gradients_over_a_grid_of_options(layout):
    for layers, bias, both, projection, given in itertools.product(
        (1, 3), *[(False, True)] * 2, (0, 5), (0, 1)
    ):
        options = {"bias": bias, "bidirectional": both, "proj_size": projection}
        ours, theirs = twins(6, 19, layers, batch_first=layout == "batch_first", **options)
        batch = () if layout == "unbatched" else (len(LENGTHS),)
        if layout.startswith("packed"):
            lengths = LENGTHS if layout == "packed" else sorted(LENGTHS, reverse=True)
            input = pack_sequence([random(n, 6) for n in lengths], enforce_sorted=layout != "packed")
        else:
            input = random(*batch, 7, 6) if layout == "batch_first" else random(7, *batch, 6)
        states = layers * (1 + both)
        hx = (random(states, *batch, projection or 19), random(states, *batch, 19)) if given else None
        assert_agree(results(ours, input, hx), results(theirs, input, hx))


@pytest.mark.parametrize(
    ("batch", "steps", "hidden", "projection"),
    [(32, 128, 64, 0), (50, 33, 200, 0), (3, 5, 400, 100), (1, 1, 300, 0)],
)
def test_sizes_that_take_other_paths(batch, steps, hidden, projection):
    torch.set_num_threads(2)
    ours, theirs = twins(hidden, hidden, batch_first=True, proj_size=projection)
    input = random(batch, steps, hidden)
    found = results(ours, input)
    assert_agree(found, results(theirs, input))
    with torch.no_grad():
        assert torch.equal(ours(input)[0], found[0])
    torch.set_num_threads(3)
    assert all(map(torch.equal, results(ours, input), found))


@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_tiny_and_saturating_inputs(scale):
    ours, theirs = twins(4, 8, bias=False)
    input = random(9, 3, 4) * scale
    assert_agree(results(ours, input)[:3], results(theirs, input)[:3])


def test_strided_inputs_unused_outputs_frozen_weights_and_empty_batches():
    ours, theirs = twins(4, 8, 2)
    input = random(3, 9, 8).transpose(0, 1)[..., ::2]
    for layer in (ours, theirs):
        layer.weight_hh_l0.requires_grad_(False)
        layer(input.detach())[1][1].sum().backward()
    assert ours.weight_hh_l0.grad is None
    assert_agree(*([p.grad for p in layer.parameters() if p.requires_grad] for layer in (ours, theirs)))
    output, (h, _) = ours(random(9, 0, 4))
    assert (output.shape, h.shape) == ((9, 0, 8), (2, 0, 8))


def test_it_is_built_saved_and_copied_like_pytorchs():
    def build(kind):
        torch.manual_seed(3)
        return kind(3, 7, 2, bidirectional=True, proj_size=2, dropout=0.1).eval().to(DEVICE)

    ours, theirs = build(LSTM), build(torch.nn.LSTM)
    assert (repr(ours), list(ours.state_dict())) == (repr(theirs), list(theirs.state_dict()))
    assert all(map(torch.equal, ours.parameters(), theirs.parameters()))
    ours.flatten_parameters()
    input = random(4, 2, 3)
    for layer in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_agree(results(layer, input), results(theirs, input))
    doubled = {name: 2 * weight for name, weight in theirs.named_parameters()}
    assert_agree(*(torch.func.functional_call(layer, doubled, input)[1] for layer in (ours, theirs)))


def test_dropout_follows_the_seed_and_spares_the_last_layer():
    ours, theirs = twins(4, 8, 3, dropout=0.5)
    input = random(9, 3, 4)

    def after_seed(seed, layer):
        torch.manual_seed(seed)
        return results(layer, input)

    first = after_seed(1, ours)
    assert not torch.equal(after_seed(2, ours)[0], first[0])
    assert all(map(torch.equal, after_seed(1, ours), first))
    assert first[0].count_nonzero() == first[0].numel()
    # PyTorch's own loop draws the same masks.
    with torch.backends.mkldnn.flags(enabled=False):
        assert_agree(first, after_seed(1, theirs))


@pytest.mark.parametrize(
    ("dtype", "share"), [(torch.bfloat16, 2**-5), (torch.float16, 2**-8), (torch.float64, 1e-14)]
)
def test_other_types(dtype, share):
    ours, theirs = twins(4, 8, dtype=dtype)
    input = random(9, 3, 4).to(dtype)
    found = results(ours, input)
    assert {one.dtype for one in found} == {dtype}
    assert_agree([one.double() for one in found], results(theirs.double(), input.double()), share)


def test_autocast():
    ours, theirs = twins(4, 8)
    input = random(9, 3, 4)
    with torch.autocast(DEVICE, torch.bfloat16):
        output = ours(input)[0]
    assert output.dtype == torch.bfloat16
    assert_agree([output.float()], [theirs(input)[0]], 2**-5)


@pytest.mark.parametrize(
    ("shape", "states"),
    [
        ((4,), None),
        ((5, 2, 3), None),
        ((0, 2, 4), None),
        ((5, 2, 4), ((1, 8), (1, 8))),
        ((5, 4), ((1, 1, 8), (1, 1, 8))),
        ((5, 2, 4), ((1, 3, 8), (1, 2, 8))),
        ((5, 2, 4), ((1, 2, 8), (1, 2, 7))),
    ],
)
def test_wrong_shapes_give_pytorchs_errors(shape, states):
    ours, theirs = twins(4, 8)
    arguments = (random(*shape), states and tuple(random(*one) for one in states))
    with pytest.raises((RuntimeError, ValueError)) as expected:
        theirs(*arguments)
    with pytest.raises(expected.type, match=re.escape(str(expected.value))):
        ours(*arguments)


def test_what_the_kernels_cannot_take_is_refused():
    layer = LSTM(4, 8, device=DEVICE)
    with pytest.raises(RuntimeError, match="batch_sizes must fall"):
        layer(PackedSequence(random(5, 4), torch.tensor([2, 3])))
    input = random(5, 2, 4)
    (gradient,) = torch.autograd.grad(layer(input)[0].sum(), input, create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        gradient.sum().backward()
    layer.weight_hh_l0 = torch.nn.Parameter(random(32, 7))
    with pytest.raises(ValueError, match="weight_hh must be 32 x 8"):
        layer(input)


@pytest.mark.parametrize("training", [False, True])
def test_the_kernels_run_without_python(training):
    layer, input, called = LSTM(4, 8, device=DEVICE), random(5, 2, 4), []
    arguments = (input, None, None, *layer.parameters(), None, None, False, False)
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_filename))
    try:
        with torch.inference_mode(training), torch.no_grad():
            op = torch.ops.lathe.lstm_layer
            output = op.default(*arguments, True)[0] if training else op.inference(*arguments)[0]
    finally:
        sys.setprofile(None)
    assert not [file for file in called if file.endswith("_lstm_ops.py")]
    assert torch.equal(output, layer(input)[0])


def test_running_out_of_gpu_memory_has_pytorchs_type():
    def op():
        raise RuntimeError("CUDA out of memory. Tried to allocate 1.00 GiB.")

    with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate"):
        _lstm_ops._call(op)


@pytest.mark.parametrize("packed", [False, True])
def test_the_op_for_older_versions_of_pytorch_agrees(packed):
    weights = list(LSTM(3, 4, 2, bidirectional=True, proj_size=2, device=DEVICE).parameters())
    given = (random(5, 3), torch.tensor([2, 2, 1]), random(4, 2, 2), random(4, 2, 4))
    arguments = (*(given if packed else (random(2, 5, 3), None, None, None)), weights, True, 0.0, True, True)
    assert_agree(_lstm_ops._pytorchs_lstm(*arguments), torch.ops.lathe.lstm(*arguments))


def test_a_decomposed_export_keeps_its_gradients():
    exported, reference = exported_and_reference()
    with torch.no_grad():
        module = exported.run_decompositions().module()
    input = random(2, 6, 5)
    assert_agree(*(torch.autograd.grad(model(input).sum(), input) for model in (module, reference)))


def test_python_threads_may_call_at_once():
    layer, inputs = LSTM(16, 32, device=DEVICE), [random(50, 9, 16) for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda input: layer(input)[0], inputs))
    assert all(torch.equal(output, layer(input)[0]) for output, input in zip(outputs, inputs, strict=True))


def test_opcheck():
    weights = list(LSTM(3, 4, bidirectional=True, proj_size=2, device=DEVICE).parameters())
    whole = (random(5, 2, 3), None, random(2, 2, 2), random(2, 2, 4), weights, True, 0.0, True, False)
    torch.library.opcheck(torch.ops.lathe.lstm.default, whole)
    packed = (
        random(5, 3),
        random(2, 2),
        random(2, 4),
        *weights[:5],
        torch.tensor([2, 2, 1]),
        False,
        True,
        False,
    )
    torch.library.opcheck(torch.ops.lathe.lstm_layer.default, packed)


class Tagger(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.before = torch.nn.Linear(5, 16)
        self.lstm = kind(16, 16, 2, batch_first=True)
        self.after = torch.nn.Linear(16, 3)

    def forward(self, x):
        return self.after(self.lstm(self.before(x).tanh())[0])


def exported_and_reference(example_length=8):
    model, reference = Tagger(LSTM).to(DEVICE), Tagger(torch.nn.LSTM).to(DEVICE)
    reference.load_state_dict(model.state_dict())
    example = torch.randn(2, example_length, 5, device=DEVICE)
    return torch.export.export(model, (example,), dynamic_shapes=({1: torch.export.Dim("steps")},)), reference


def test_an_export_has_one_lstm_node_at_any_length():
    short, long = ([node.target for node in exported_and_reference(n)[0].graph.nodes] for n in (2, 300))
    assert short == long
    assert short.count(torch.ops.lathe.lstm.default) == 1


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_an_export_compiles_and_runs_at_any_length(backend):
    exported, reference = exported_and_reference()
    compiled = torch.compile(exported.module(), backend=backend, dynamic=True, fullgraph=True)
    events = []
    with torch.no_grad():
        for length in (77, 4096, 1):
            input = torch.randn(2, length, 5, device=DEVICE)
            # PyTorch compiles a size of 1 apart.
            with torch.compiler.set_stance("fail_on_recompile" if length == 4096 else "default"):
                assert_agree([compiled(input)], [reference(input)])
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
                compiled(input)
            events.append([event.name for event in trace.events()])
    assert events[0] == events[1]
    assert [names.count("lathe::lstm_layer") for names in events] == [2, 2, 2]


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_a_compiled_layer_trains(backend):
    ours, theirs = twins(4, 8, bidirectional=True)
    ours.compile(backend=backend, dynamic=True, fullgraph=True)
    for length in (5, 77):
        input = random(length, 3, 4)
        assert_agree(results(ours, input), results(theirs, input))


def test_a_compiled_layer_takes_packed_input():
    ours, theirs = twins(4, 8)
    ours.compile(backend="aot_eager")
    input = pack_sequence([random(n, 4) for n in LENGTHS], enforce_sorted=False)
    with torch.no_grad():
        (output, states), (expected, expected_states) = ours(input), theirs(input)
    assert_agree([output.data, *states], [expected.data, *expected_states])
