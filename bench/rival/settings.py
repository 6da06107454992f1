"""What a workload is asked to do."""

from dataclasses import dataclass, field
from pathlib import Path

from lengths import default_lengths

from rival.shapes import Config


def native_dtype(device: str) -> str:
    """bf16 where the device has matmul instructions for it, as in Lathe. Emulated bf16 is slower than f32."""
    features = set(Path("/proc/cpuinfo").read_text().split())
    return "bf16" if device == "cuda" or features & {"avx512_bf16", "amx_bf16", "bf16"} else "f32"


@dataclass(frozen=True)
class Settings:
    config: Config
    device: str = "cpu"
    dtype: str = "f32"  # the compute dtype
    batch: int = 4  # sequences in a step
    micro_batch: int = 4  # sequences in a forward and backward pass
    sequence_length: int = 256  # for pretraining and prefill
    lengths: list[int] = field(default_factory=default_lengths)  # for fine-tuning
    sort: bool = False
    compile: bool = False
