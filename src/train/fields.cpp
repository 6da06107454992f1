#include "train/fields.h"

#include "core/error.h"
#include "train/recompute_names.h"

namespace lathe {
namespace {

constexpr Range kSomeSamples{1, kSamples.most};

Field::Custom batch_ramp_variable(std::optional<BatchRamp>& ramp) {
  const auto set = [&ramp](const std::vector<std::string>& words) {
    const std::string name = "--batch-ramp";
    if (words.size() != 3)
      fail_input("{} takes three numbers: the first size, the increment and the samples.", name);
    ramp = BatchRamp{parse_whole(name, words[0], kSize), parse_whole(name, words[1], kSize),
                     parse_whole(name, words[2], kSamples)};
  };
  const auto text = [&ramp]() -> std::optional<std::string> {
    if (!ramp) return {};
    return fmt::format("{} {} {}", ramp->start, ramp->increment, ramp->samples);
  };
  return {set, text};
}

void add_step_fields(Fields& f, TrainOptions& t) {
  const std::string length = "length of the run";
  f.group("Run");
  f.add("--steps", t.steps, kPositive, "Optimizer steps").unit_of(length).resume(Resume::must_match);
  f.add("--epochs", t.epochs, {kAboveZero.least, 1e6}, "Or passes over the data (default: 1)")
      .unit_of(length)
      .resume(Resume::must_match)
      .stored_as([&t] { return t.steps || t.samples ? "unset" : fmt::format("{}", t.epochs.value_or(1)); });
  f.add("--samples", t.samples, kSomeSamples, "Or the total number of examples")
      .unit_of(length)
      .resume(Resume::must_match);
  f.add("--batch", t.batch, kSize, "Global batch size: examples per step, over all ranks")
      .resume(Resume::fixes_order);
  f.add_list("--batch-ramp", batch_ramp_variable(t.batch_ramp), "N N N",
             "Grow to --batch: the first size, the increment, and over how many samples")
      .resume(Resume::fixes_order);
  add_memory_fields(f, t.max_tokens, t.recompute);
  f.add("--zero", t.zero, {0, 3},
        "ZeRO stage: 1 shards optimizer state, 2 gradients too, 3 weights too (default: from 1, as fits)")
      .resume(Resume::ranks_agree);
  f.add("--val-every", t.validate_every, {}, "Steps between validations (default: at the start and the end)")
      .resume(Resume::ranks_agree);
  f.add_negated("--no-shuffle", t.shuffle, "Take examples in the file's order").resume(Resume::fixes_order);
  f.add("--seed", t.seed, "Seeds the initial weights, the example order and dropout (default: 0)")
      .resume(Resume::fixes_order)
      .for_trainer();
}

void add_schedule_fields(Fields& f, TrainOptions& t, const std::string& default_rate) {
  const Fields::Choices<Decay> schedules{{"cosine", Decay::cosine},
                                         {"linear", Decay::linear},
                                         {"constant", Decay::constant},
                                         {"inverse-square-root", Decay::inverse_square_root},
                                         {"wsd", Decay::wsd}};
  const auto is_wsd = [&t] { return t.decay == Decay::wsd; };
  const std::string not_wsd = "without --schedule wsd";
  f.group("Learning rate");
  f.add("--lr", t.learning_rate, {}, fmt::format("Peak learning rate (default: {})", default_rate))
      .resume(Resume::must_match)
      .for_trainer();
  f.add("--min-lr", t.min_learning_rate, {}, "The learning rate that the decay ends at (default: 0)")
      .resume(Resume::must_match);
  f.add("--warmup", t.warmup, {}, "Steps of linear warm-up (default: 5% of the run)")
      .unit_of("warm-up")
      .resume(Resume::must_match);
  f.add("--warmup-samples", t.warmup_samples, kSamples, "Or the warm-up in samples")
      .unit_of("warm-up")
      .resume(Resume::must_match);
  f.add("--warmup-fraction", t.warmup_fraction, kShare, "Or the warm-up as a fraction of --decay-steps")
      .unit_of("warm-up")
      .resume(Resume::must_match);
  // Megatron's flag of this name sets it.
  f.add("--lr-warmup-init", t.warmup_start, {}, "").internal().resume(Resume::must_match);
  f.choice("--schedule", t.decay, schedules, "Learning-rate decay after the warm-up (default: cosine)")
      .resume(Resume::must_match)
      .stored_as([&f, &t] {
        return f.find("--schedule")->text() + (t.megatron_schedule ? ", by Megatron's rules" : "");
      });
  f.add("--decay-steps", t.decay_steps, kPositive,
        "Steps until the decay ends, warm-up included (default: the run)")
      .unit_of("horizon")
      .resume(Resume::must_match);
  f.add("--decay-samples", t.decay_samples, kSomeSamples, "Or samples until the decay ends")
      .unit_of("horizon")
      .resume(Resume::must_match);
  f.add("--wsd-steps", t.wsd_steps, kPositive,
        "Steps in the decay phase of warmup-stable-decay (default: a tenth)")
      .unit_of("decay phase")
      .only_if(is_wsd, not_wsd)
      .resume(Resume::must_match);
  f.add("--wsd-samples", t.wsd_samples, kSomeSamples, "Or samples in that phase")
      .unit_of("decay phase")
      .only_if(is_wsd, not_wsd)
      .resume(Resume::must_match);
  f.choice("--wsd-decay", t.wsd_decay,
           {{"exponential", FinalDecay::exponential},
            {"linear", FinalDecay::linear},
            {"cosine", FinalDecay::cosine},
            {"minus-sqrt", FinalDecay::minus_sqrt}},
           "The curve of that phase (default: exponential)")
      .only_if(is_wsd, not_wsd)
      .resume(Resume::must_match);
}

void add_optimizer_fields(Fields& f, TrainOptions& t) {
  f.group("AdamW");
  f.add("--weight-decay", t.weight_decay, {}, "Applies to matrices, not to norm weights and biases")
      .resume(Resume::must_match)
      .for_trainer();
  f.add("--beta1", t.beta1, kBelowOne, "Decay rate of the first moment")
      .resume(Resume::must_match)
      .for_trainer();
  f.add("--beta2", t.beta2, kBelowOne, "Decay rate of the second moment")
      .resume(Resume::must_match)
      .for_trainer();
  f.add("--adam-eps", t.epsilon, kAboveZero, "Added to the denominator of the update")
      .resume(Resume::must_match)
      .for_trainer();
  f.add("--clip", t.clip, {}, "Clip the gradient norm to this; 0 is off")
      .resume(Resume::must_match)
      .for_trainer();
}

void add_loss_scale_fields(Fields& f, LossScaling& s) {
  constexpr Range kScale{kAboveZero.least, 1e30};
  f.group("Loss scale, with --dtype fp16");
  f.add("--loss-scale", s.fixed, kScale, "A static loss scale (default: dynamic)").for_trainer();
  f.add("--initial-loss-scale", s.initial, kScale, "The first dynamic loss scale").for_trainer();
  f.add("--min-loss-scale", s.least, kScale, "The smallest dynamic loss scale").for_trainer();
  f.add("--loss-scale-window", s.window, kPositive, "Steps without overflow that double the scale")
      .for_trainer();
  f.add("--hysteresis", s.hysteresis, kPositive, "Overflows until the scale starts to halve").for_trainer();
  f.add_check([&s] {
    if (!s.fixed && s.least > s.initial)
      fail_input("--min-loss-scale is above --initial-loss-scale. Lower it.");
  });
}

}  // namespace

void add_memory_fields(Fields& f, int64_t& max_tokens, std::optional<Recompute>& recompute) {
  f.add("--max-tokens", max_tokens, kSize,
        "Tokens per micro-batch of gradient accumulation (default: the fewest that reach full speed)")
      .resume(Resume::ranks_agree)
      .for_trainer();
  std::vector<std::pair<std::string, Recompute>> levels;
  for (const std::string_view name : kRecomputeNames)
    levels.emplace_back(name, static_cast<Recompute>(levels.size()));
  f.choice("--recompute", recompute, levels,
           "Activation checkpointing; alone it means blocks (default: the fastest that fits)", "blocks")
      .resume(Resume::ranks_agree)
      .for_trainer();
}

void add_train_fields(Fields& f, TrainOptions& t, const std::string& default_rate) {
  add_step_fields(f, t);
  add_schedule_fields(f, t, default_rate);
  add_optimizer_fields(f, t);
  add_loss_scale_fields(f, t.loss_scaling);
}

void add_run_fields(Fields& f, RunOptions& run, const std::string& default_rate) {
  f.group("Run");
  f.add("--out", run.out, "Folder for the result and metrics.jsonl");
  f.add("--overwrite", run.overwrite, "Replace a result that is already there");
  f.add("--dry-run", run.dry_run, "Show what would be trained and the memory plan, and stop");
  add_train_fields(f, run.train, default_rate);

  f.group("Run");
  f.add("--patience", run.patience, {}, "End after this many validations without a better one (default: off)")
      .resume(Resume::ranks_agree);
  f.add("--log-every", run.log_every, {}, "Steps between lines of the log (default: by the clock)");
  f.add("--tensorboard-dir", run.tensorboard, "Folder for TensorBoard events (default: OUT)");

  CheckpointOptions& c = run.checkpoints;
  f.group("Checkpoints (the same command again resumes)");
  f.add("--save-every", c.every, {}, "Steps between checkpoints (default: by the clock)")
      .resume(Resume::ranks_agree);
  f.add("--save-minutes", c.minutes, {},
        "Minutes between checkpoints; 0 is off (default: 10, more if saving is slow)")
      .resume(Resume::ranks_agree);
  f.add("--keep", c.keep, kPositive, "Checkpoints to keep");
  f.add("--stop-after", run.stop_after, {}, "Save and exit 75 at the next multiple of this many steps");
  f.add("--stop-minutes", run.stop_minutes, {}, "Or stop after this many minutes");
  f.add("--resume-from", c.load, "Another run's folder or a checkpoint, to resume from if --out holds none");
  f.add("--allow-changes", c.allow_changes, "Resume with another schedule or other optimizer settings");
}

void add_method_fields(Fields& f, Method& method, LoraOptions& lora) {
  const auto is_lora = [&method] { return method == Method::lora; };
  const std::string not_lora = "without --method lora";
  // Settings are read from a new table over the final options, so the method is known by then.
  const Resume rule = is_lora() ? Resume::must_match : Resume::may_change;
  f.group("Method");
  f.choice("--method", method, method_names(), "What to train (default: " + name_of(method) + ")")
      .resume(Resume::must_match)
      .for_trainer();
  f.add("--lora-rank", lora.rank, {1, 4096}, "Rank of each LoRA update")
      .only_if(is_lora, not_lora)
      .resume(rule)
      .for_trainer();
  f.add("--lora-alpha", lora.alpha, kAboveZero, "Updates are scaled by alpha / rank")
      .only_if(is_lora, not_lora)
      .resume(rule)
      .for_trainer();
  f.add("--lora-dropout", lora.dropout, kBelowOne, "Dropout on each update's input")
      .only_if(is_lora, not_lora)
      .resume(rule)
      .for_trainer();
  // Resuming compares the layers that the names select, and not the names.
  f.add_words("--lora-targets", lora.targets,
              "Layers to adapt, such as q_proj,v_proj (default: every linear layer and expert in the blocks)")
      .only_if(is_lora, not_lora)
      .for_trainer();
}

}  // namespace lathe
