"""A Megatron-DeepSpeed launch, scaled down: its flags, its DeepSpeed config and a corpus for it."""

import json
import random
import shlex
import struct

LLAMA_ARGS = shlex.split("""--attention-dropout 0 --hidden-dropout 0 --no-query-key-layer-scaling
    --use-rotary-position-embeddings --untie-embeddings-and-output-weights --swiglu --normalization rmsnorm
    --disable-bias-linear --num-key-value-heads 2 --ffn-hidden-size 96""")
NO_LLAMA = []
SEQ = 16


def write_corpus(prefix, documents=60, ids=range(256), seed=0):
    """Megatron's .bin and .idx of random documents."""
    chance = random.Random(seed)
    rows = [chance.choices(ids, k=chance.randint(20, 80)) for _ in range(documents)]
    lengths = [len(row) for row in rows]
    starts = [2 * sum(lengths[:i]) for i in range(documents)]
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, documents, documents + 1)
    index += struct.pack(f"<{documents}i{2 * documents + 1}q", *lengths, *starts, *range(documents + 1))
    prefix.with_suffix(".idx").write_bytes(index)
    prefix.with_suffix(".bin").write_bytes(b"".join(struct.pack(f"<{len(row)}H", *row) for row in rows))
    return prefix


def write_deepspeed_config(path, ranks=1, accumulation=8, **changes):
    config = {
        "train_batch_size": ranks * accumulation,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": 1.0,
        "steps_per_print": 1,
        "zero_allow_untested_optimizer": True,
        "wall_clock_breakdown": False,
        "zero_optimization": {"stage": 1},
        "communication_data_type": "fp16",
        "fp16": {"enabled": True, "loss_scale": 0, "loss_scale_window": 1000, "hysteresis": 2},
        "bfloat16": {"enabled": False, "loss_scale": 1.0},
        "flops_profiler": {"enabled": True, "profile_step": 2},
    }
    path.write_text(json.dumps(config | changes))
    return path


def launch(folder, corpus, mode, ranks=1, accumulation=8, iterations=4):
    """The words after `lathe pretrain`. `mode` is LLAMA_ARGS or NO_LLAMA, and the run lands in folder/run."""
    run, data_list = folder / "run", folder / "data-list.txt"
    data_list.write_text(f"1.0 {corpus}\n")
    config = write_deepspeed_config(folder / "deepspeed.json", ranks, accumulation)
    words = f"""--fp16 --split 100,0,0 --log-interval 1 --no-bias-gelu-fusion --no-bias-dropout-fusion
        --no-masked-softmax-fusion --no-gradient-accumulation-fusion --accumulate-allreduce-grads-in-fp32
        --use-checkpoint-opt_param-scheduler --log-timers-to-tensorboard --use-flash-attn-v2
        --lr 0.0003 --lr-decay-style cosine --lr-warmup-fraction 0.05 --optimizer adamw --clip-grad 1.0
        --num-layers 2 --hidden-size 32 --num-attention-heads 4
        --seq-length {SEQ} --max-position-embeddings {SEQ} --train-iters {iterations}
        --micro-batch-size 1 --global-batch-size {ranks * accumulation}
        --eval-iters 10 --eval-interval 50000 --save-interval 200 --distributed-backend nccl
        --tensor-model-parallel-size 1 --pipeline-model-parallel-size 1 --timing-log-level 1
        --deepspeed --zero-stage=1 --no-pipeline-parallel --deepspeed-activation-checkpointing
        --checkpoint-activations --checkpoint-num-layers 1""".split()
    words += ["--save", run, "--load", run, "--tensorboard-dir", run / "tensorboard"]
    words += [
        "--data-file-list",
        data_list,
        "--data-cache-path",
        run / "cache",
        f"--deepspeed_config={config}",
    ]
    return [str(word) for word in words + mode]
