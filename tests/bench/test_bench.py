"""What `lathe bench` prints. No test here judges a time."""

from program import lathe, refusal, rows_of


def test_extend_prints_both_times_of_one_case():
    [figures] = rows_of(lathe("bench", "extend", cache=100, new=3).stdout)
    assert (figures["cache"], figures["new"], figures["batch"]) == (100, 3, 2)
    assert figures["write_ms"] > 0 and figures["step_ms"] > 0


def test_weight_bytes_follow_the_type_that_is_held():
    def weight_bytes(quantize):
        done = lathe("bench", "prefill", shape="llama-tiny", seq=8, steps=1, quantize=quantize)
        return rows_of(done.stdout)[0]["weight_bytes"]

    # The blocks' matrices and the head in bf16, and five gains in f32.
    elements = 2 * 128 * (256 + 128 + 3 * 384) + 1024 * 128
    assert weight_bytes(None) == 2 * elements + 5 * 128 * 4
    assert elements / 2 < weight_bytes("int4") < elements < weight_bytes("int8") < 1.2 * elements


def test_a_model_is_timed_with_its_own_weights(tiny):
    def weight_bytes(**flags):
        done = lathe("bench", "prefill", model=tiny("llama"), seq=8, steps=1, **flags)
        return rows_of(done.stdout)[0]["weight_bytes"]

    assert weight_bytes(quantize="q4_0") < weight_bytes(quantize="q8_0") < weight_bytes() / 2
    assert "--shape" in refusal("bench", "prefill", model=tiny("llama"), shape="llama-tiny")


def test_training_counts_its_arithmetic_and_needs_no_warm_up():
    done = lathe("bench", "pretrain", shape="llama-tiny", batch=1, seq=100, steps=1, untimed=0)
    [figures] = rows_of(done.stdout)
    # Three matmuls for each weight, and six for each of the causal half of the pairs of positions.
    weights = 2 * 128 * (256 + 128 + 3 * 384) + 1024 * 128
    assert figures["gflop_per_token"] == round((6 * weights + 2 * 12 * 128 * 50) / 1e9, 4)
    assert figures["first_step_ratio"] == 1


def test_lstm_takes_a_width():
    [figures] = rows_of(lathe("bench", "lstm", batch=2, seq=3, hidden=8, steps=1).stdout)
    assert figures["forward_ms"] > 0


def test_flags_of_other_workloads_are_refused():
    assert "--quantize" in refusal("bench", "pretrain", quantize="int8")
    assert "--cache" in refusal("bench", "generate", cache=1)
    assert "--shape" in refusal("bench", "extend", shape="llama-tiny")
