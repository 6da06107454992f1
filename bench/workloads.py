"""The workloads: each program's flags for them, and their targets on a CPU."""

from dataclasses import dataclass, field

TARGET_SHAPE = "llama-135m"
TARGET_SHAPE_PARAMETERS = 134_515_008
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # which has TARGET_SHAPE
# Some processors lack the arithmetic for a ratio, so this share of their matmul rate also meets a target.
ENOUGH_OF_THE_LIMIT = 0.75
# The figures of `machine`, by their names in a table.
MACHINE_RATES = {"matmul, GFLOP/s": "matmul_gflops", "bandwidth, GB/s": "read_gb_per_s"}
GPU_STEPS = 3

LATHE, TORCH, LLAMA_CPP, LORA = "Lathe", "PyTorch", "llama.cpp", "Lathe's LoRA"


@dataclass(frozen=True)
class Workload:
    title: str
    command: str
    # The flags for Lathe and PyTorch, and those for PyTorch alone, on a CPU and on a GPU
    cpu: tuple[str, str] = ("", "")
    cuda: tuple[str, str] = ("", "")
    # Whom Lathe takes turns with, and the least ratio of their speeds if there is a target
    rivals: dict[str, float | None] = field(default_factory=dict)
    quantize: str | None = None
    method: str | None = None
    steps: int = 1  # timed in a turn on a CPU: enough for about a second
    # The rest holds for TARGET_SHAPE.
    gflop_per_token: float | None = None
    most_memory_ratio: float | None = None
    least_bandwidth_share: float | None = None

    def steps_on(self, device: str) -> int:
        return self.steps if device == "cpu" else GPU_STEPS

    def flags(self, device: str, shape: str) -> tuple[str, str]:
        if (self.command, shape, device) == ("pretrain", "gpt-124m", "cuda"):
            return "--batch 64 --seq 1024", "--micro-batch 32 --compile"  # its context is too short for more
        return self.cpu if device == "cpu" else self.cuda


SAMPLE_ON_GPU = "--compile --no-cudnn-attention"
DECODE = ("generate", ("--batch 1", ""), ("--batch 1", SAMPLE_ON_GPU))
PREFILL = ("prefill", ("--batch 1 --seq 512", ""), ("--batch 1 --seq 512", ""))
FINETUNE = (
    "finetune",
    ("--batch 16", "--sort"),
    ("--batch 64", "--micro-batch 16 --sort --no-cudnn-attention"),
)

# In the order of a round. Decoding follows `machine` at once, as the memory's rate may change by the minute.
WORKLOADS = {
    "machine": Workload("The machine's limits", "machine", rivals={TORCH: None}),
    "generate": Workload("Decoding", *DECODE, {LLAMA_CPP: 1, TORCH: 3.5}, least_bandwidth_share=0.9),
    "generate-int8": Workload("Decoding, int8", *DECODE, {LLAMA_CPP: 1}, quantize="int8"),
    "generate-int4": Workload("Decoding, int4", *DECODE, {LLAMA_CPP: 1}, quantize="int4"),
    "prefill": Workload("Prefill", *PREFILL, {LLAMA_CPP: 2, TORCH: None}, steps=3, gflop_per_token=0.23),
    "prefill-int8": Workload("Prefill, int8", *PREFILL, {LLAMA_CPP: 1}, quantize="int8", steps=3),
    "prefill-int4": Workload("Prefill, int4", *PREFILL, {LLAMA_CPP: 1}, quantize="int4", steps=3),
    "adapter": Workload("LLaMA-Adapter", *FINETUNE, {LORA: 1}, method="adapter"),
    "adapter-v2": Workload("LLaMA-Adapter v2", *FINETUNE, {LORA: 0.9}, method="adapter-v2"),
    "finetune": Workload("LoRA", *FINETUNE, {TORCH: 3}, gflop_per_token=0.55, most_memory_ratio=0.25),
    "pretrain": Workload(
        "Pretraining",
        "pretrain",
        ("--batch 4 --seq 256", ""),
        ("--batch 16 --seq 2048", "--micro-batch 4 --compile"),
        {TORCH: 1.75},
        gflop_per_token=0.83,
    ),
    "generate-64": Workload(
        "64 rollouts",
        "generate",
        ("--batch 64", ""),
        ("--batch 64", SAMPLE_ON_GPU),
        {TORCH: 4},
        gflop_per_token=0.32,
    ),
}
# Those that can be run again with both programs held to AVX2, as avx2-NAME.
HELD_TO_AVX2 = [name for name, workload in WORKLOADS.items() if TORCH in workload.rivals]
AVX2 = "avx2-"
GROUPS = {"speed": list(WORKLOADS), "avx2": [AVX2 + name for name in HELD_TO_AVX2]}
