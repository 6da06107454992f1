"""The types of arguments. An option that is left out, or None, has the command line's default."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypedDict


class Array(Protocol):
    """Anything that speaks DLPack. `numpy.from_dlpack` and `torch.from_dlpack` take one without a copy."""

    # Libraries differ in the keywords that they accept.
    @property
    def __dlpack__(self) -> Callable[..., Any]: ...
    def __dlpack_device__(self) -> tuple[Any, int]: ...


StrPath: TypeAlias = str | os.PathLike[str]
Ids: TypeAlias = Sequence[int] | Array

# scripts/python_types.py writes the rest of this file from the tables of options.


class Hardware(TypedDict, total=False):
    # Where to run (default: auto)
    device: Literal["auto", "cpu", "cuda", "reference"] | None
    # Compute dtype (default: the faster of f32 and bf16)
    dtype: Literal["f32", "bf16", "fp16", "fp8", "auto"] | None
    # How the KV cache is stored; int8 takes half of bf16's memory (default: auto, by dtype)
    kv_cache_dtype: Literal["auto", "int8"] | None
    # CPU threads (default: the CPUs this process may use)
    threads: int | None
    # On a GPU, give the same bits every time, as the CPU always does
    deterministic: bool | None


class Loading(Hardware, total=False):
    # Quantize the model's weight matrices
    quantize: Literal["int8", "int4", "q8_0", "q4_0", "iq4_nl", "q4_k_m", "q5_k_m", "q6_k", "off"] | None
    # Accept an adapter that was trained on other weights
    any_base: bool | None
    # Format prompts as alpaca, or by a template file (default: the saved style or template)
    prompt_style: StrPath | None
    # A system message for every prompt that has none
    system: str | None
    # JSON for the chat template to read, such as '{"enable_thinking": false}'
    chat_template_kwargs: str | None
    # An adapter's folder or hub name, or a .pth file of lit-llama
    adapter: StrPath | None


class Sampling(TypedDict, total=False):
    # Samples for each prompt
    n: int | None
    # Samples to run at a time, over all ranks
    batch: int | None
    # Which distribution the reported log-probabilities belong to (default: raw)
    logprobs: Literal["raw", "tempered", "filtered"] | None
    # The most tokens in a sample
    max_new_tokens: int | None
    # Divides the logits; 0 is greedy
    temperature: float | None
    # Keep the k most probable tokens; 0 is off
    top_k: int | None
    # Keep the fewest tokens whose probability reaches this
    top_p: float | None
    # Keep tokens with at least this fraction of the top probability
    min_p: float | None
    # Divides the logits of tokens already seen; 1 is off
    repetition_penalty: float | None
    # Subtracted from the logits of tokens already sampled
    presence_penalty: float | None
    # Subtracted from a token's logit once for each time it was sampled
    frequency_penalty: float | None
    # End a sample before this text; may be repeated
    stop: str | Sequence[str] | None
    # Continue past the model's EOS tokens
    ignore_eos: bool | None
    # Seeds the sampling (default: 0)
    seed: int | None
    # Sample no EOS token before this many others
    min_tokens: int | None
    # Add to the logits of these tokens
    logit_bias: Mapping[int, float] | None
    # Answer with JSON that satisfies this schema: a file, or JSON
    json_schema: StrPath | Mapping[str, Any] | None
    # Answer with any JSON object
    json_object: bool | None
    # Answer with text that matches this regular expression
    regex: str | None
    # Answer with one of these texts
    choices: str | Sequence[str] | None
    # Draft tokens from earlier text (ngram), or with a smaller model that has the same tokenizer
    draft: StrPath | None
    # Tokens in each draft (default: as many as are likely to pay, which may be none)
    draft_tokens: int | None


class Training(Hardware, total=False):
    # Truncate examples to this many tokens (default: 2048, or the model's positions if fewer)
    max_length: int | None
    # Format prompts as alpaca, or by a template file (default: the saved style or template)
    prompt_style: StrPath | None
    # What to train (default: lora)
    method: Literal["lora", "full", "adapter", "adapter-v2"] | None
    # Rank of each LoRA update
    lora_rank: int | None
    # Updates are scaled by alpha / rank
    lora_alpha: float | None
    # Dropout on each update's input
    lora_dropout: float | None
    # Layers to adapt, such as q_proj,v_proj (default: every linear layer and expert in the blocks)
    lora_targets: str | Sequence[str] | None
    # Quantize the frozen weight matrices (QLoRA)
    quantize: Literal["int8", "int4", "q8_0", "q4_0", "iq4_nl", "q4_k_m", "q5_k_m", "q6_k", "off"] | None
    # Go on from this adapter; a run that trains every weight merges it first
    adapter: StrPath | None
    # Accept an adapter that was trained on other weights
    any_base: bool | None
    # Tokens to add to the vocabulary if it lacks them, and whose embeddings to train
    add_tokens: str | Sequence[str] | None
    # Beside LoRA, train the whole token embedding and LM head
    train_embeddings: bool | None
    # Tokens per micro-batch of gradient accumulation (default: the fewest that reach full speed)
    max_tokens: int | None
    # Activation checkpointing; alone it means blocks (default: the fastest that fits)
    recompute: Literal["none", "cheap", "mlp", "blocks"] | bool | None
    # Seeds the initial weights, the example order and dropout (default: 0)
    seed: int | None
    # Peak learning rate (default: 2e-4 for lora, 2e-5 for full, 3e-3 for adapter, 1e-3 for adapter-v2)
    lr: float | None
    # Applies to matrices, not to norm weights and biases
    weight_decay: float | None
    # Decay rate of the first moment
    beta1: float | None
    # Decay rate of the second moment
    beta2: float | None
    # Added to the denominator of the update
    adam_eps: float | None
    # Clip the gradient norm to this; 0 is off
    clip: float | None
    # A static loss scale (default: dynamic)
    loss_scale: float | None
    # The first dynamic loss scale
    initial_loss_scale: float | None
    # The smallest dynamic loss scale
    min_loss_scale: float | None
    # Steps without overflow that double the scale
    loss_scale_window: int | None
    # Overflows until the scale starts to halve
    hysteresis: int | None


class Tuning(Training, total=False):
    # Or hold out this fraction of data
    val_split: float | None
    # The key of a row's prompt, such as question or turns.0
    prompt_key: str | None
    # The key of a text that follows the prompt, after a blank line
    input_key: str | None
    # The key of a row's system message
    system_key: str | None
    # The key of the turns before the prompt
    history_key: str | None
    # Of text, JSON and CSV files, such as windows-1252 (default: UTF-8)
    encoding: str | None
    # A system message for every prompt that has none
    system: str | None
    # JSON for the chat template to read, such as '{"enable_thinking": false}'
    chat_template_kwargs: str | None
    # Replace a result that is already there
    overwrite: bool | None
    # Show what would be trained and the memory plan, and stop
    dry_run: bool | None
    # Optimizer steps
    steps: int | None
    # Or passes over the data (default: 1)
    epochs: float | None
    # Grow to batch: the first size, the increment, and over how many samples
    batch_ramp: Sequence[int] | None
    # ZeRO stage: 1 shards optimizer state, 2 gradients too, 3 weights too (default: from 1, as fits)
    zero: int | None
    # Steps between validations (default: at the start and the end)
    val_every: int | None
    # Take examples in the file's order
    no_shuffle: bool | None
    # The learning rate that the decay ends at (default: 0)
    min_lr: float | None
    # Or the warm-up in samples
    warmup_samples: int | None
    # Or the warm-up as a fraction of decay_steps
    warmup_fraction: float | None
    # Steps until the decay ends, warm-up included (default: the run)
    decay_steps: int | None
    # Or samples until the decay ends
    decay_samples: int | None
    # Steps in the decay phase of warmup-stable-decay (default: a tenth)
    wsd_steps: int | None
    # Or samples in that phase
    wsd_samples: int | None
    # The curve of that phase (default: exponential)
    wsd_decay: Literal["exponential", "linear", "cosine", "minus-sqrt"] | None
    # End after this many validations without a better one (default: off)
    patience: int | None
    # Steps between lines of the log (default: by the clock)
    log_every: int | None
    # Folder for TensorBoard events (default: OUT)
    tensorboard_dir: StrPath | None
    # Steps between checkpoints (default: by the clock)
    save_every: int | None
    # Minutes between checkpoints; 0 is off (default: 10, more if saving is slow)
    save_minutes: float | None
    # Checkpoints to keep
    keep: int | None
    # Save and exit 75 at the next multiple of this many steps
    stop_after: int | None
    # Or stop after this many minutes
    stop_minutes: float | None
    # Another run's folder or a checkpoint, to resume from if out holds none
    resume_from: StrPath | None
    # Resume with another schedule or other optimizer settings
    allow_changes: bool | None


class Finetuning(Tuning, total=False):
    # Examples to report a validation loss on
    val_data: StrPath | Sequence[StrPath] | None
    # Also measure this, as lathe eval does; it then picks the best step
    val_metric: Literal["loss", "exact", "number", "choice"] | None
    # The most tokens in an answer (default: by the longest reference)
    val_max_new_tokens: int | None
    # End an answer before this text; may be repeated
    val_stop: str | Sequence[str] | None
    # The key of a row's list of choices, or a key for each (default: choices, options, endings or A,B...)
    val_choices_key: str | Sequence[str] | None
    # Or a classifier's labels (default: the distinct answers)
    val_choices: str | Sequence[str] | None
    # The key of a row's completion
    completion_key: str | None
    # The key of the reasoning that leads to it
    reasoning_key: str | None
    # Or the key of a text or a chat that is trained whole
    text_key: str | None
    # The key of a row's weight in the loss; 0 leaves the row out
    weight_key: str | None
    # Or the total number of examples
    samples: int | None
    # Global batch size: examples per step, over all ranks
    batch: int | None
    # Steps of linear warm-up (default: 5% of the run)
    warmup: int | None
    # Learning-rate decay after the warm-up (default: cosine)
    schedule: Literal["cosine", "linear", "constant", "inverse-square-root", "wsd"] | None


class Pretraining(Hardware, total=False):
    # Data to report a validation loss on
    val_data: StrPath | Sequence[float | StrPath] | None
    # Data that is scored once, at the end
    test_data: StrPath | Sequence[float | StrPath] | None
    # Or split data into training, validation and test, such as 98,1,1
    split: str | None
    # Or hold out this fraction of data, from its end
    val_split: float | None
    # The most sequences to score in validation and test (default: all of a text, 256 of a corpus)
    val_sequences: int | None
    # The key of a row's text
    text_key: str | None
    # Of text, JSON and CSV files, such as windows-1252 (default: UTF-8)
    encoding: str | None
    # Sequence length, in tokens
    seq: int | None
    # A file, a folder, a hub name or 'bytes' (default: the model's; bytes for text; none for a corpus)
    tokenizer: StrPath | None
    # Continue from this folder or hub name
    model: StrPath | None
    # Go on from this adapter; a run that trains every weight merges it first
    adapter: StrPath | None
    # Accept an adapter that was trained on other weights
    any_base: bool | None
    # Tokens to add to the vocabulary if it lacks them, and whose embeddings to train
    add_tokens: str | Sequence[str] | None
    # Beside LoRA, train the whole token embedding and LM head
    train_embeddings: bool | None
    # Or start from a preset, such as llama-135m, or a config.json; or give arch and its sizes
    shape: StrPath | None
    # The architecture, which decides the parts (default: llama)
    arch: Literal["llama", "gpt", "lstm"] | None
    # Number of layers
    layers: int | None
    # Hidden size
    hidden: int | None
    # Attention heads (default: heads of size 64)
    heads: int | None
    # Key and value heads, for GQA (default: as many as heads)
    kv_heads: int | None
    # Head dimension (default: hidden / heads)
    head_width: int | None
    # Feed-forward size (default: 8/3 of hidden if gated, else 4 times hidden)
    ffn: int | None
    # Vocabulary size (default: the tokenizer's, or the corpus's)
    vocab_size: int | None
    # The longest sequence (default: seq)
    max_positions: int | None
    # Normalization: rmsnorm / layernorm
    norm: Literal["rmsnorm", "layernorm"] | None
    # Added to the variance in each norm
    norm_eps: float | None
    # Feed-forward activation: swiglu / gelu-tanh
    activation: Literal["swiglu", "geglu", "reglu", "gelu-tanh", "gelu", "relu", "silu"] | None
    # Position encoding: rope / learned
    positions: Literal["rope", "learned", "none"] | None
    # RoPE's theta
    rope_base: float | None
    # The fraction of each head that RoPE rotates
    rope_share: float | None
    # Biases in the linear layers: no / yes
    biases: Literal["no", "yes"] | bool | None
    # Tie the output head to the token embedding (default: yes)
    tied_head: Literal["no", "yes"] | bool | None
    # Dropout on the embeddings and residual branches (default: 0)
    dropout: float | None
    # Dropout on the attention probabilities (default: 0)
    attention_dropout: float | None
    # Standard deviation of the initial weights
    init_std: float | None
    # Replace a result that is already there
    overwrite: bool | None
    # Show what would be trained and the memory plan, and stop
    dry_run: bool | None
    # Optimizer steps
    steps: int | None
    # Or passes over the data (default: 1)
    epochs: float | None
    # Or the total number of examples
    samples: int | None
    # Global batch size: examples per step, over all ranks
    batch: int | None
    # Grow to batch: the first size, the increment, and over how many samples
    batch_ramp: Sequence[int] | None
    # Tokens per micro-batch of gradient accumulation (default: the fewest that reach full speed)
    max_tokens: int | None
    # Activation checkpointing; alone it means blocks (default: the fastest that fits)
    recompute: Literal["none", "cheap", "mlp", "blocks"] | bool | None
    # ZeRO stage: 1 shards optimizer state, 2 gradients too, 3 weights too (default: from 1, as fits)
    zero: int | None
    # Steps between validations (default: at the start and the end)
    val_every: int | None
    # Take examples in the file's order
    no_shuffle: bool | None
    # Seeds the initial weights, the example order and dropout (default: 0)
    seed: int | None
    # Peak learning rate (default: 1e-3, or 1e-4 with model)
    lr: float | None
    # The learning rate that the decay ends at (default: 0)
    min_lr: float | None
    # Steps of linear warm-up (default: 5% of the run)
    warmup: int | None
    # Or the warm-up in samples
    warmup_samples: int | None
    # Or the warm-up as a fraction of decay_steps
    warmup_fraction: float | None
    # Learning-rate decay after the warm-up (default: cosine)
    schedule: Literal["cosine", "linear", "constant", "inverse-square-root", "wsd"] | None
    # Steps until the decay ends, warm-up included (default: the run)
    decay_steps: int | None
    # Or samples until the decay ends
    decay_samples: int | None
    # Steps in the decay phase of warmup-stable-decay (default: a tenth)
    wsd_steps: int | None
    # Or samples in that phase
    wsd_samples: int | None
    # The curve of that phase (default: exponential)
    wsd_decay: Literal["exponential", "linear", "cosine", "minus-sqrt"] | None
    # Applies to matrices, not to norm weights and biases
    weight_decay: float | None
    # Decay rate of the first moment
    beta1: float | None
    # Decay rate of the second moment
    beta2: float | None
    # Added to the denominator of the update
    adam_eps: float | None
    # Clip the gradient norm to this; 0 is off
    clip: float | None
    # A static loss scale (default: dynamic)
    loss_scale: float | None
    # The first dynamic loss scale
    initial_loss_scale: float | None
    # The smallest dynamic loss scale
    min_loss_scale: float | None
    # Steps without overflow that double the scale
    loss_scale_window: int | None
    # Overflows until the scale starts to halve
    hysteresis: int | None
    # End after this many validations without a better one (default: off)
    patience: int | None
    # Steps between lines of the log (default: by the clock)
    log_every: int | None
    # Folder for TensorBoard events (default: OUT)
    tensorboard_dir: StrPath | None
    # Steps between checkpoints (default: by the clock)
    save_every: int | None
    # Minutes between checkpoints; 0 is off (default: 10, more if saving is slow)
    save_minutes: float | None
    # Checkpoints to keep
    keep: int | None
    # Save and exit 75 at the next multiple of this many steps
    stop_after: int | None
    # Or stop after this many minutes
    stop_minutes: float | None
    # Another run's folder or a checkpoint, to resume from if out holds none
    resume_from: StrPath | None
    # Resume with another schedule or other optimizer settings
    allow_changes: bool | None


class Evaluation(Loading, total=False):
    # Evaluate the adapter alone, and not its base too
    no_base: bool | None
    # Replace that file if it exists
    overwrite: bool | None
    # Rows to run at a time, on each rank
    batch: int | None
    # The key of a row's prompt, such as question or turns.0
    prompt_key: str | None
    # The key of a text that follows the prompt, after a blank line
    input_key: str | None
    # The key of a row's system message
    system_key: str | None
    # The key of the turns before the prompt
    history_key: str | None
    # The key of a row's completion
    completion_key: str | None
    # The key of the reasoning that leads to it
    reasoning_key: str | None
    # Or the key of a text or a chat that is trained whole
    text_key: str | None
    # Of text, JSON and CSV files, such as windows-1252 (default: UTF-8)
    encoding: str | None
    # The key of a row's weight in training; 0 leaves the row out
    weight_key: str | None
    # Give prompts as plain text, without the chat template
    raw: bool | None
    # Truncate examples to this many tokens (default: 2048, or the model's positions if fewer)
    max_length: int | None
    # The loss, an exact answer, a final number, or the likeliest choice (default: loss)
    metric: Literal["loss", "exact", "number", "choice"] | None
    # The most tokens in an answer (default: by the longest reference)
    max_new_tokens: int | None
    # End an answer before this text; may be repeated
    stop: str | Sequence[str] | None
    # The key of a row's list of choices, or a key for each (default: choices, options, endings or A,B...)
    choices_key: str | Sequence[str] | None
    # Or a classifier's labels (default: the distinct answers)
    choices: str | Sequence[str] | None
    # List a row's choices in its prompt as A, B..., and score the letters
    letters: bool | None


class Preferences(Tuning, total=False):
    # Examples to report a validation loss on
    val_data: StrPath | Sequence[StrPath] | None
    # The key of a row's weight in the loss; 0 leaves the row out
    weight_key: str | None
    # Or the total number of examples
    samples: int | None
    # Steps of linear warm-up (default: 0)
    warmup: int | None
    # Learning-rate decay after the warm-up (default: linear)
    schedule: Literal["cosine", "linear", "constant", "inverse-square-root", "wsd"] | None
    # The key of a pair's better answer
    chosen_key: str | None
    # The key of its worse answer
    rejected_key: str | None
    # The higher, the closer the model stays to the reference
    beta: float | None


class Dpo(Preferences, total=False):
    # Global batch size: pairs per step, over all ranks
    batch: int | None
    # The loss of a pair; sigmoid_norm divides by the answers' lengths (default: sigmoid)
    loss: Literal["sigmoid", "ipo", "hinge", "robust", "sigmoid_norm"] | None
    # The share of pairs that are taken to be mislabelled
    label_smoothing: float | None


class Kto(Preferences, total=False):
    # The key of a row's completion
    completion_key: str | None
    # Global batch size: answers per step, over all ranks
    batch: int | None
    # The key that is true for a good answer, and false for a bad one
    label_key: str | None
    # apo_zero_unpaired leaves out the KL estimate (default: kto)
    loss: Literal["kto", "apo_zero_unpaired"] | None
    # Multiplies the loss of good answers
    desirable_weight: float | None
    # Multiplies the loss of bad answers
    undesirable_weight: float | None


class Rollouts(Tuning, total=False):
    # Steps of linear warm-up (default: 0)
    warmup: int | None
    # Learning-rate decay after the warm-up (default: linear)
    schedule: Literal["cosine", "linear", "constant", "inverse-square-root", "wsd"] | None
    # Samples for each prompt
    n: int | None
    # The most tokens in a sample
    max_new_tokens: int | None
    # Keep the k most probable tokens; 0 is off
    top_k: int | None
    # Keep the fewest tokens whose probability reaches this
    top_p: float | None
    # Keep tokens with at least this fraction of the top probability
    min_p: float | None
    # Divides the logits of tokens already seen; 1 is off
    repetition_penalty: float | None
    # Subtracted from the logits of tokens already sampled
    presence_penalty: float | None
    # Subtracted from a token's logit once for each time it was sampled
    frequency_penalty: float | None
    # End a sample before this text; may be repeated
    stop: str | Sequence[str] | None
    # Continue past the model's EOS tokens
    ignore_eos: bool | None
    # Sample no EOS token before this many others
    min_tokens: int | None
    # Add to the logits of these tokens
    logit_bias: Mapping[int, float] | None
    # Answer with JSON that satisfies this schema: a file, or JSON
    json_schema: StrPath | Mapping[str, Any] | None
    # Answer with any JSON object
    json_object: bool | None
    # Answer with text that matches this regular expression
    regex: str | None
    # Answer with one of these texts
    choices: str | Sequence[str] | None
    # Samples for each held-out prompt (default: -n)
    val_n: int | None
    # Samples that each replica decodes at a time (default: a step's, as far as memory allows)
    rollout_batch: int | None
    # Draft tokens from earlier text (ngram), or with a smaller model that has the same tokenizer
    draft: StrPath | None
    # Tokens in each draft (default: as many as are likely to pay, which may be none)
    draft_tokens: int | None


class Grpo(Rollouts, total=False):
    # Held-out prompts to validate on
    val_data: StrPath | Sequence[StrPath] | None
    # The key of a row's reference answer
    completion_key: str | None
    # Or the total number of prompts
    samples: int | None
    # Prompts in a step, over all ranks
    batch: int | None
    # exact, number, length, length:N, regex:PATTERN or schema:FILE; may be repeated
    reward: str | Sequence[str] | None
    # A shell command that reads a JSON line for each sample, and prints a number or null; may be repeated
    reward_command: str | Sequence[str] | None
    # One for each reward, with the commands last (default: 1)
    reward_weights: Sequence[float] | None
    # Seconds that a reward may take for a step; 0 is no limit
    reward_timeout: float | None
    # Divides the logits; 0 is greedy
    temperature: float | None
    # Divide by the step's tokens, by each answer's, or by the most allowed (default: dapo)
    loss: Literal["dapo", "grpo", "dr_grpo"] | None
    # Weight of the KL divergence from the starting model (default: 0)
    beta: float | None
    # Divide advantages by the rewards' standard deviation there (default: group)
    scale_rewards: Literal["group", "batch", "none"] | None
    # Do not train answers that reach max_new_tokens
    mask_truncated_completions: bool | None
    # Optimizer updates that a step makes on its samples
    num_iterations: int | None
    # Clip probability ratios this far from 1
    epsilon: float | None
    # Or this far above 1 (default: epsilon)
    epsilon_high: float | None
    # Also cap the ratios of answers with a negative advantage
    delta: float | None
    # A ratio for each token, or one for each answer as in GSPO (default: token)
    importance_sampling_level: Literal["token", "sequence"] | None


class Distillation(Rollouts, total=False):
    # Examples to report a validation loss on
    val_data: StrPath | Sequence[StrPath] | None
    # Also measure this, as lathe eval does; it then picks the best step
    val_metric: Literal["loss", "exact", "number", "choice"] | None
    # The most tokens in an answer (default: by the longest reference)
    val_max_new_tokens: int | None
    # End an answer before this text; may be repeated
    val_stop: str | Sequence[str] | None
    # The key of a row's list of choices, or a key for each (default: choices, options, endings or A,B...)
    val_choices_key: str | Sequence[str] | None
    # Or a classifier's labels (default: the distinct answers)
    val_choices: str | Sequence[str] | None
    # The key of a row's completion
    completion_key: str | None
    # The key of the reasoning that leads to it
    reasoning_key: str | None
    # Or the key of a text or a chat that is trained whole
    text_key: str | None
    # The key of a row's weight in the loss; 0 leaves the row out
    weight_key: str | None
    # Or the total number of examples
    samples: int | None
    # Global batch size: examples per step, over all ranks
    batch: int | None
    # The model to learn from, which must have the same vocabulary
    teacher: StrPath | None
    # Quantize the teacher's weight matrices
    quantize_teacher: (
        Literal["int8", "int4", "q8_0", "q4_0", "iq4_nl", "q4_k_m", "q5_k_m", "q6_k", "off"] | None
    )
    # Train on the student's own samples, or on the rows' answers and texts (default: sampled)
    answers: Literal["sampled", "given"] | None
    # 0 is the forward KL, 1 the reverse KL, and between them is Jensen-Shannon (default: 1)
    beta: float | None
    # Divides both models' logits in the loss, and the student's in sampling
    temperature: float | None
