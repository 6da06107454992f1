#include "cli/megatron/megatron_flags.h"

#include <algorithm>
#include <cctype>
#include <iterator>
#include <sstream>

#include "core/error.h"
#include "core/progress.h"

namespace lathe::cli {
namespace {

struct Spelling {
  const char* theirs;
  const char* ours;
  const char* word = nullptr;  // what a switch stands for
};

constexpr Spelling kValues[] = {
    {"--num-layers", "--layers"},
    {"--hidden-size", "--hidden"},
    {"--num-attention-heads", "--heads"},
    {"--num-key-value-heads", "--kv-heads"},
    {"--kv-channels", "--head-width"},
    {"--ffn-hidden-size", "--ffn"},
    {"--seq-length", "--seq"},
    {"--max-position-embeddings", "--max-positions"},
    {"--rotary-position-embeddings-theta", "--rope-base"},
    {"--rotary-base", "--rope-base"},
    {"--rotary-percent", "--rope-share"},
    {"--layernorm-epsilon", "--norm-eps"},
    {"--norm-epsilon", "--norm-eps"},
    {"--hidden-dropout", "--dropout"},
    {"--init-method-std", "--init-std"},
    {"--global-batch-size", "--batch"},
    {"--train-iters", "--steps"},
    {"--train-samples", "--samples"},
    {"--adam-beta1", "--beta1"},
    {"--adam-beta2", "--beta2"},
    {"--clip-grad", "--clip"},
    {"--lr-decay-iters", "--decay-steps"},
    {"--lr-decay-samples", "--decay-samples"},
    {"--lr-warmup-iters", "--warmup"},
    {"--lr-warmup-samples", "--warmup-samples"},
    {"--lr-warmup-fraction", "--warmup-fraction"},
    {"--lr-wsd-decay-iters", "--wsd-steps"},
    {"--lr-wsd-decay-samples", "--wsd-samples"},
    {"--eval-interval", "--val-every"},
    {"--log-interval", "--log-every"},
    {"--save", "--out"},
    {"--save-interval", "--save-every"},
    {"--exit-interval", "--stop-after"},
    {"--exit-duration-in-mins", "--stop-minutes"},
    {"--zero-stage", "--zero"},
    {"--tensor-model-parallel-size", "--tensor-parallel"},
    {"--pipeline-model-parallel-size", "--pipeline-parallel"},
};

// Their words go through our_word().
constexpr Spelling kChoices[] = {
    {"--normalization", "--norm"},
    {"--position-embedding-type", "--positions"},
    {"--lr-decay-style", "--schedule"},
    {"--lr-wsd-decay-style", "--wsd-decay"},
    {"--recompute-granularity", "--recompute"},
};

constexpr Spelling kLists[] = {
    {"--data-path", "--data"},
    {"--train-data-path", "--data"},
    {"--valid-data-path", "--val-data"},
    {"--test-data-path", "--test-data"},
    {"--rampup-batch-size", "--batch-ramp"},
};

constexpr Spelling kSwitches[] = {
    {"--use-rotary-position-embeddings", "--positions", "rope"},
    {"--swiglu", "--activation", "swiglu"},
    {"--openai-gelu", "--activation", "gelu-tanh"},
    {"--disable-bias-linear", "--biases", "no"},
    {"--untie-embeddings-and-output-weights", "--tied-head", "no"},
    {"--checkpoint-activations", "--recompute", "blocks"},
    {"--recompute-activations", "--recompute", "cheap"},
    {"--override-opt-param-scheduler", "--allow-changes", "true"},
};

// The next four are names with spaces between.
constexpr const char* kValuesForCaller =
    "--num-query-groups --make-vocab-size-divisible-by --micro-batch-size --train-tokens --lr-decay-tokens "
    "--lr-warmup-tokens --lr-warmup-init --eval-iters --load --tokenizer-type --tokenizer-model --vocab-file "
    "--merge-file --data-file-list --data-args-path --deepspeed-config";
constexpr const char* kSwitchesForCaller =
    "--group-query-attention --no-bias-gelu-fusion --fp16 --bf16 --fp8-hybrid --finetune --no-load-optim "
    "--eod-mask-loss --calculate-per-token-loss";  // the last is what Lathe always does

constexpr const char* kSteeringValues =
    "--checkpoint-num-layers --recompute-method --recompute-num-layers --distributed-backend "
    "--distributed-timeout-minutes --num-workers --data-impl --dataloader-type --data-cache-path "
    "--timing-log-level --timing-log-option --tensorboard-log-interval --tensorboard-queue-size --local-rank "
    "--DDP-impl --transformer-impl --attention-backend --ckpt-format --remote-device --sgd-momentum "
    "--zero-reduce-bucket-size --zero-allgather-bucket-size --empty-unused-memory-level --wandb-project "
    "--wandb-exp-name --wandb-save-dir --manual-gc-interval --tiktoken-pattern --profile-step-start "
    "--profile-step-end --num-layers-per-virtual-pipeline-stage --num-virtual-stages-per-pipeline-rank "
    "--decoder-first-pipeline-num-layers --decoder-last-pipeline-num-layers";
constexpr const char* kSteeringSwitches =
    "--use-flash-attn --use-flash-attn-v1 --use-flash-attn-v2 --use-flash-attn-triton "
    "--use-flash-attn-builder "
    "--no-bias-dropout-fusion --no-masked-softmax-fusion --no-gradient-accumulation-fusion "
    "--no-bias-swiglu-fusion --no-rope-fusion --cross-entropy-loss-fusion --no-persist-layer-norm "
    "--no-query-key-layer-scaling --apply-query-key-layer-scaling --attention-softmax-in-fp32 "
    "--accumulate-allreduce-grads-in-fp32 --deepspeed --deepspeed-activation-checkpointing --deepspeed-mpi "
    "--partition-activations --contigious-checkpointing --checkpoint-in-cpu --use-mics --cpu-optimizer "
    "--zero-reduce-scatter --zero-contigious-gradients --no-pipeline-parallel --use-distributed-optimizer "
    "--sequence-parallel --overlap-grad-reduce --overlap-param-gather "
    "--no-async-tensor-model-parallel-allreduce --tp-comm-overlap --no-overlap-p2p-communication "
    "--no-scatter-gather-tensors-in-pipeline --account-for-embedding-in-pipeline-split "
    "--account-for-loss-in-pipeline-split "
    "--use-mcore-models --use-legacy-models --use-cpu-initialization --mmap-warmup --no-mmap-bin-files "
    "--shuffle-sample --shuffle-sample-in-corpus --blend-sample-in-corpus --no-load-rng --no-save-rng "
    "--no-save-optim --use-checkpoint-opt-param-scheduler --exit-signal-handler --log-throughput "
    "--log-progress "
    "--log-params-norm --log-num-zeros-in-grad --log-timers-to-tensorboard --log-batch-size-to-tensorboard "
    "--log-optimizer-states-to-tensorboard --log-validation-ppl-to-tensorboard --log-memory-to-tensorboard "
    "--log-world-size-to-tensorboard --no-log-loss-scale-to-tensorboard --no-log-learnig-rate-to-tensorboard "
    "--manual-gc --no-manual-gc-eval --no-create-attention-mask-in-dataloader --fp8-param-gather";

// Switches that Lathe does not follow, though the run still learns what it would have. Each gets a note.
struct Remark {
  const char* name;
  const char* text;
};

constexpr Remark kRemarks[] = {
    {"--grad-reduce-in-bf16",
     "Lathe sums gradients over ranks in f32, which is more exact and sends twice the bytes"},
    {"--profile", "for a profile of every op, pass --trace FILE"},
};

// Flags of which Lathe can do only some values, or none.
struct Limit {
  const char* name;
  const char* accepted;  // with spaces between; null for a switch
  const char* remedy;
};

constexpr const char* kWholeSequences =
    "Lathe does not split a sequence's attention among ranks. Set it to 1, and use --tensor-parallel.";
constexpr const char* kExpertsWithTensors =
    "Lathe deals experts out over the ranks of --tensor-parallel. Set it to 1.";
constexpr const char* kFreshScales = "Lathe takes each FP8 scale from the current tensor. Leave it out.";
constexpr const char* kOneSequence =
    "a sample is one sequence in Lathe, across the ends of documents. Leave it out.";
constexpr const char* kNoSuchPart = "Lathe's models have no such part. Leave it out.";
constexpr const char* kOneRate = "Lathe has one learning rate for all parameters. Leave it out.";
constexpr const char* kSteadyDecay = "Lathe's weight decay is constant. Use --weight-decay.";

constexpr Limit kLimits[] = {
    {"--context-parallel-size", "1", kWholeSequences},
    {"--ds-sequence-parallel-size", "1", kWholeSequences},
    {"--sequence-parallel-size", "1", kWholeSequences},
    {"--expert-model-parallel-size", "1", kExpertsWithTensors},
    {"--moe-expert-parallel-size", "1", kExpertsWithTensors},
    {"--num-experts", "1", kNoSuchPart},
    {"--vocab-extra-ids", "0", "Lathe adds no such tokens. Give the whole size as --vocab-size."},
    {"--optimizer", "adam adamw apex.adam ds.adamw ds.fusedadam", "Lathe trains with AdamW. Give adamw."},
    {"--weight-decay-incr-style", "constant", kSteadyDecay},
    {"--start-weight-decay", "", kSteadyDecay},
    {"--end-weight-decay", "", kSteadyDecay},
    {"--fp8-margin", "0", kFreshScales},
    {"--fp8-amax-history-len", "1", kFreshScales},
    {"--fp8-amax-compute-algo", "most_recent", kFreshScales},
    {"--fp8-format", "hybrid", "Lathe has one FP8 recipe. Give hybrid."},
    {"--fp8-e4m3", nullptr, "Lathe has one FP8 recipe. Use --fp8-hybrid."},
    {"--mock-data", nullptr,
     "Lathe trains on real data only. Give --data-path, or time a model on random tokens with 'lathe bench "
     "pretrain'."},
    {"--decoupled-lr", "", kOneRate},
    {"--decoupled-min-lr", "", kOneRate},
    {"--reset-attention-mask", nullptr, kOneSequence},
    {"--reset-position-ids", nullptr, kOneSequence},
    {"--add-qkv-bias", nullptr, "the linear layers of a new model all have biases, or none. Use --biases."},
    {"--apply-residual-connection-post-layernorm", nullptr, kNoSuchPart},
    {"--apply-layernorm-1p", nullptr, kNoSuchPart},
    {"--qk-layernorm", nullptr, kNoSuchPart},
    {"--squared-relu", nullptr, kNoSuchPart},
    {"--rotary-interleaved", nullptr, kNoSuchPart},
};

std::vector<std::string> words_in(const char* text) {
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

std::string our_word(std::string word) {
  for (char& letter : word)
    letter = letter == '_' ? '-' : static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  if (word == "learned-absolute") return "learned";
  if (word == "full") return "blocks";
  return word == "selective" ? "cheap" : word;
}

}  // namespace

MegatronFlags::MegatronFlags(Flags& flags, std::vector<std::string>& arguments) : flags_(flags) {
  for (std::string& argument : arguments) {
    if (argument.starts_with("--"))
      std::replace(argument.begin(), std::find(argument.begin(), argument.end(), '='), '_', '-');
  }
  const auto add = [&](const std::string& name, bool takes_value) {
    takes_value ? flags.add(name, values_[name], "") : flags.add(name, switches_[name], "");
  };
  flags.group("");
  for (const Spelling& flag : kValues) add(flag.theirs, true);
  for (const Spelling& flag : kChoices) add(flag.theirs, true);
  for (const Spelling& flag : kSwitches) add(flag.theirs, false);
  for (const Spelling& flag : kLists) {
    flags.add_list(flag.theirs, &lists_[flag.theirs], "", "");
  }
  for (const Remark& remark : kRemarks) add(remark.name, false);
  for (const Limit& limit : kLimits) add(limit.name, limit.accepted != nullptr);
  for (const char* names : {kValuesForCaller, kSteeringValues, kSwitchesForCaller, kSteeringSwitches}) {
    for (const std::string& name : words_in(names))
      add(name, names == kValuesForCaller || names == kSteeringValues);
  }
}

bool MegatronFlags::has(const std::string& name) const {
  return switches_.contains(name) ? switches_.at(name) : flags_.given(name);
}

void MegatronFlags::refuse_unsupported() const {
  for (const Limit& limit : kLimits) {
    if (!has(limit.name)) continue;
    if (!limit.accepted) fail_input("{}: {}", limit.name, limit.remedy);
    const std::vector<std::string> accepted = words_in(limit.accepted);
    if (std::find(accepted.begin(), accepted.end(), value(limit.name)) == accepted.end())
      fail_input("{} {}: {}", limit.name, value(limit.name), limit.remedy);
  }
}

std::vector<std::string> MegatronFlags::translate() {
  refuse_unsupported();
  const auto forward = [&](const auto& table, auto words_of) {
    for (const Spelling& flag : table) {
      if (has(flag.theirs)) flags_.forward(flag.theirs, flag.ours, words_of(flag));
    }
  };
  using Words = std::vector<std::string>;
  forward(kValues, [&](const Spelling& flag) { return Words{value(flag.theirs)}; });
  forward(kChoices, [&](const Spelling& flag) { return Words{our_word(value(flag.theirs))}; });
  forward(kLists, [&](const Spelling& flag) { return lists_.at(flag.theirs); });
  forward(kSwitches, [](const Spelling& flag) { return Words{flag.word}; });
  for (const Remark& remark : kRemarks) {
    if (has(remark.name)) note(fmt::format("{} is ignored: {}", remark.name, remark.text));
  }
  Words ignored;
  for (const char* names : {kSteeringValues, kSteeringSwitches}) {
    for (const std::string& name : words_in(names)) {
      if (has(name)) ignored.push_back(name);
    }
  }
  return ignored;
}

}  // namespace lathe::cli
