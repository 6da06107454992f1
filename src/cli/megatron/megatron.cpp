#include "cli/megatron/megatron.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "cli/megatron/deepspeed.h"
#include "core/error.h"
#include "core/progress.h"

namespace lathe::cli {

namespace fs = std::filesystem;

MegatronLaunch::MegatronLaunch(Invocation& call, PretrainOptions& options, Shape& shape)
    : call_(call),
      flags_(call.flags),
      theirs_(call.flags, call.arguments()),
      options_(options),
      shape_(shape) {}

bool MegatronLaunch::has_any(std::initializer_list<const char*> names) const {
  return std::any_of(names.begin(), names.end(), [&](const char* name) { return theirs_.has(name); });
}

int64_t MegatronLaunch::whole(const std::string& name, Range range) const {
  return parse_whole(name, theirs_.value(name), range);
}

void MegatronLaunch::translate() {
  ignored_ = theirs_.translate();
  describes_model_ = has_any({"--num-layers", "--hidden-size", "--num-attention-heads"});
  if (theirs_.has("--deepspeed-config")) {
    const DeepSpeedRest rest = apply_deepspeed_config(theirs_.value("--deepspeed-config"), flags_);
    accumulation_ = rest.accumulation;
    ignored_.insert(ignored_.end(), rest.ignored.begin(), rest.ignored.end());
  }
  for (const char* list : {"--data-file-list", "--data-args-path"}) {
    if (theirs_.has(list)) flags_.forward(list, "--data", read_source_list(theirs_.value(list)));
  }
  options_.sources.mask_after_end = theirs_.has("--eod-mask-loss");
  choose_precision();
  choose_tokenizer();
  apply_defaults();
  apply_model_rules();
}

void MegatronLaunch::choose_precision() {
  if (theirs_.has("--fp16") && theirs_.has("--bf16")) fail_input("--fp16 and --bf16 disagree. Keep one.");
  // With FP8, the other two only say what the rest is held in.
  for (const auto& [flag, type] :
       {std::pair{"--fp8-hybrid", "fp8"}, {"--fp8-format", "fp8"}, {"--fp16", "fp16"}, {"--bf16", "bf16"}}) {
    if (theirs_.has(flag)) return flags_.forward(flag, "--dtype", {type});
  }
}

void MegatronLaunch::choose_tokenizer() {
  const std::string type = theirs_.value("--tokenizer-type");
  const bool has_pair = has_any({"--vocab-file", "--merge-file"});
  if (flags_.given("--tokenizer")) {
    for (const char* flag : {"--tokenizer-type", "--tokenizer-model", "--vocab-file", "--merge-file"}) {
      if (theirs_.has(flag)) warn(fmt::format("--tokenizer overrides {}", flag));
    }
  } else if (type == "GPT2BPETokenizer" || (type.empty() && has_pair)) {
    if (!theirs_.has("--vocab-file") || !theirs_.has("--merge-file"))
      fail_input("GPT2BPETokenizer needs both --vocab-file and --merge-file. Or name a --tokenizer.");
    options_.vocabulary_file = theirs_.value("--vocab-file");
    options_.merges_file = theirs_.value("--merge-file");
  } else if (type == "NullTokenizer") {
    if (shape_.vocabulary == 0) fail_input("NullTokenizer needs --vocab-size.");
    options_.end_token = static_cast<TokenId>(shape_.vocabulary++);
  } else if (!type.empty() && type != "Llama2Tokenizer" && type != "GPTSentencePieceTokenizer" &&
             type != "SentencePieceTokenizer" && type != "HFTokenizer" && type != "HuggingFaceTokenizer") {
    fail_input("--tokenizer-type {}: Lathe has no such tokenizer. Name a tokenizer.json with --tokenizer.",
               type);
  } else if (!type.empty() && !theirs_.has("--tokenizer-model")) {
    fail_input("{} needs --tokenizer-model. With a corpus, you may leave out --tokenizer-type instead.",
               type);
  } else {
    options_.tokenizer = theirs_.value("--tokenizer-model");
  }
}

void MegatronLaunch::apply_defaults() {
  TrainOptions& t = options_.run.train;
  t.megatron_schedule =
      describes_model_ ||
      has_any({"--train-iters", "--train-samples", "--train-tokens", "--lr-decay-style", "--lr-decay-iters",
               "--lr-decay-samples", "--lr-decay-tokens", "--lr-warmup-iters", "--lr-warmup-samples",
               "--lr-warmup-tokens", "--lr-warmup-fraction", "--lr-warmup-init"});
  if (t.megatron_schedule) flags_.fall_back("--schedule", "linear");
  if (theirs_.has("--lr-warmup-init"))
    t.warmup_start = parse_real("--lr-warmup-init", theirs_.value("--lr-warmup-init"), {});
  options_.may_lack_validation =
      theirs_.has("--eval-interval") || (describes_model_ && !flags_.given("--val-every"));
  const bool deepspeed = has_any({"--deepspeed", "--deepspeed-config"});
  if (deepspeed || describes_model_) flags_.fall_back("--hysteresis", "2");
  if (!describes_model_) return;
  if (!deepspeed) flags_.fall_back("--initial-loss-scale", "4294967296");
  for (const auto& [flag, word] : {std::pair{"--arch", "gpt"},
                                   {"--seed", "1234"},
                                   {"--dtype", "f32"},
                                   {"--weight-decay", "0.01"},
                                   {"--beta2", "0.999"},
                                   {"--val-every", "1000"}})
    flags_.fall_back(flag, word);
  if (has_any({"--data-path", "--data-file-list", "--data-args-path"}) && !flags_.given("--val-data") &&
      !flags_.given("--val-split") && !flags_.given("--test-data"))
    flags_.fall_back("--split", "969,30,1");
}

void MegatronLaunch::apply_model_rules() {
  if (theirs_.has("--group-query-attention")) {
    const bool counted = theirs_.has("--num-query-groups");
    if (counted) flags_.forward("--num-query-groups", "--kv-heads", {theirs_.value("--num-query-groups")});
    if (!counted && !flags_.given("--kv-heads"))
      flags_.forward("--group-query-attention", "--kv-heads", {"1"});
  } else if (theirs_.has("--num-query-groups")) {
    warn("--num-query-groups has no effect without --group-query-attention");
  }
  const bool is_new = options_.model.empty() && options_.preset.empty();
  const char* padding = "--make-vocab-size-divisible-by";
  for (const char* flag : {"--no-bias-gelu-fusion", padding}) {
    if (!is_new && theirs_.has(flag))
      warn(fmt::format("{} has no effect on a model that has a config", flag));
  }
  // Megatron's fused GELU is the tanh form. It needs biases, and the unfused one is exact.
  const bool unfused = has_any({"--no-bias-gelu-fusion", "--disable-bias-linear"});
  if (shape_.arch == "gpt" && unfused) flags_.fall_back("--activation", "gelu");
  options_.vocabulary_multiple = theirs_.has(padding) ? whole(padding, kSize) : describes_model_ ? 128 : 1;
  if (!describes_model_) return;
  shape_.scale_output_init = true;
  if (shape_.arch == "llama") flags_.fall_back("--tied-head", "no");
  if (shape_.arch == "gpt") {
    flags_.fall_back("--dropout", "0.1");
    flags_.fall_back("--attention-dropout", "0.1");
  }
  if (shape_.ffn == 0 && activation_of(shape_).gated)
    shape_.ffn = std::max<int64_t>(8 * shape_.hidden / 3 / 64, 1) * 64;
}

void MegatronLaunch::finish() {
  TrainOptions& t = options_.run.train;
  // Zero is how Megatron leaves a unit unused.
  if (t.warmup == 0 && (t.warmup_samples || t.warmup_fraction)) t.warmup.reset();
  if (t.warmup_samples == 0 && (t.warmup || t.warmup_fraction)) t.warmup_samples.reset();
  size_batches();
  choose_checkpoint();
  if (!ignored_.empty())
    note(fmt::format("ignored, as they only steer how Megatron runs: {}", fmt::join(ignored_, " ")));
}

void MegatronLaunch::size_batches() {
  TrainOptions& t = options_.run.train;
  const int64_t length = options_.sources.sequence_length;
  if (theirs_.has("--micro-batch-size")) {
    const int64_t micro =
        whole("--micro-batch-size", {1, std::floor(kSize.most / static_cast<double>(length))});
    flags_.forward("--micro-batch-size", "--max-tokens", {std::to_string(micro * length)});
    flags_.fall_back("--batch", std::to_string(micro * accumulation_ * call_.device().mesh.data().size()));
  } else if (accumulation_ > 1 && !flags_.given("--batch")) {
    fail_input("DeepSpeed's gradient_accumulation_steps counts micro-batches. Give --micro-batch-size.");
  }
  if (theirs_.has("--eval-iters")) {
    const int64_t batches = whole("--eval-iters", {0, kSize.most});
    options_.skip_held_out = batches == 0;
    if (batches > 0) flags_.forward("--eval-iters", "--val-sequences", {std::to_string(batches * t.batch)});
  }
  const auto samples_in = [&](const char* tokens) {
    return ceil_div(whole(tokens, {1, kSamples.most}), length);
  };
  if (theirs_.has("--lr-decay-tokens")) t.decay_samples = samples_in("--lr-decay-tokens");
  if (theirs_.has("--lr-warmup-tokens")) t.warmup_samples = samples_in("--lr-warmup-tokens");
  if (!theirs_.has("--train-tokens")) return;
  // The run ends at whichever limit comes first, but the other still sets the horizon.
  const int64_t limit = round_up(samples_in("--train-tokens"), t.batch);
  const std::optional<int64_t> planned = t.steps ? *t.steps * t.batch : t.samples;
  if (planned && *planned <= limit) return;
  if (!t.decay_steps && !t.decay_samples) t.decay_samples = planned;
  t.steps.reset();
  t.samples = limit;
}

void MegatronLaunch::choose_checkpoint() {
  CheckpointOptions& checkpoints = options_.run.checkpoints;
  checkpoints.weights_only = theirs_.has("--finetune");
  checkpoints.fresh_optimizer = theirs_.has("--no-load-optim");
  if (theirs_.has("--load")) {
    const Path folder = theirs_.value("--load");
    Ranks& ranks = *call_.device().ranks;
    std::error_code absent;
    if (ranks.any(fs::exists(folder / "latest_checkpointed_iteration.txt", absent))) {
      fail_input(
          "--load {}: holds Megatron's checkpoints, which Lathe cannot read. Convert one to a Hugging Face "
          "folder and give that as --model.",
          folder.string());
    }
    const bool is_out =
        fs::weakly_canonical(folder / "x", absent) == fs::weakly_canonical(options_.run.out / "x", absent);
    const bool is_filled = ranks.any(fs::exists(folder, absent) && !fs::is_empty(folder, absent));
    if (!is_out && is_filled) flags_.forward("--load", "--resume-from", {folder.string()});
    if (!is_out && !is_filled) note(fmt::format("--load {} holds nothing to go on from", folder.string()));
  }
  if (checkpoints.fresh_optimizer && checkpoints.load.empty())
    warn("--no-load-optim applies to another run's --load only: a run in --save resumes with AdamW's state");
  if (checkpoints.weights_only && checkpoints.load.empty())
    fail_input(
        "--finetune needs weights to start from. Give --load another run's folder, or use --model instead.");
}

}  // namespace lathe::cli
