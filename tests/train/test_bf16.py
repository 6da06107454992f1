"""Training in bf16 learns as training in f32 does."""

import pytest
from gradients import finetune
from program import metrics_of, rows_of, write_rows
from published import SMOLLM2, hub_model, shared_data


@pytest.mark.long
def test_bf16_ends_at_the_held_out_loss_of_f32(tmp_path):
    rows = rows_of(shared_data("gsm8k-train.jsonl").read_text())
    flags = {"model": hub_model(SMOLLM2), "steps": 60, "batch": 2, "lr": 5e-4}
    flags |= {"val_data": write_rows(tmp_path / "held-out.jsonl", rows[-30:])}
    before, after = {}, {}
    for dtype in ("f32", "bf16"):
        out = finetune(tmp_path / dtype, rows[:120], dtype=dtype, **flags)
        before[dtype], after[dtype] = (row["val_loss"] for row in metrics_of(out, "val_loss"))
    print(f"held-out loss before: {before}, after: {after}")
    assert after["f32"] < 0.8 * before["f32"]
    assert after["bf16"] != after["f32"]
    # The project's target, and not a bound from the arithmetic.
    assert after["bf16"] == pytest.approx(after["f32"], rel=0.005)
