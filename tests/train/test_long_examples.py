"""What long examples take."""

import json

from program import lathe


def test_lora_at_4096_tokens_is_planned_in_2_5_gib_without_repeating_attention():
    flags = {
        "shape": "llama-135m",
        "method": "lora",
        "seq": 4096,
        "batch": 1,
        "recompute": "mlp",
        "json": True,
    }
    plan = json.loads(lathe("explain", **flags).stdout)
    assert plan["memory"]["total"] < 2.5 * 2**30
    assert sum(step["op"] == "attention" for step in plan["program"]) == 30
