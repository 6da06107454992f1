#include "cli/flags/run_flags.h"

#include <csignal>
#include <mutex>

#include "cli/flags/shared_flags.h"
#include "core/error.h"

namespace lathe::cli {
namespace {

volatile std::sig_atomic_t stop_requested = 0;

void stop_on(int signal) {
  struct sigaction action {};
  // nohup's choice to ignore a hang-up stands.
  if (signal == SIGHUP && sigaction(signal, nullptr, &action) == 0 && action.sa_handler == SIG_IGN) return;
  action.sa_handler = [](int) { stop_requested = 1; };
  // A second Ctrl-C ends the process at once. Launchers and shells repeat the others.
  action.sa_flags = static_cast<int>(SA_RESTART | (signal == SIGINT ? SA_RESETHAND : 0));
  sigaction(signal, &action, nullptr);
}

void add_length_flags(Flags& flags, TrainOptions& t) {
  flags.add("--steps", t.steps, kPositive, "Optimizer steps");
  flags.add("--epochs", t.epochs, {kAboveZero.least, 1e6}, "Or passes over the data (default: 1)");
  flags.add("--samples", t.samples, {1, kSamples.most}, "Or examples in all");
  flags.add("--batch", t.batch, kSize, "Examples a step, over all ranks");
  flags.add_list(
      "--batch-ramp", "N N N", "Grow to --batch: the first size, the increment, and over how many samples",
      [&t](const std::vector<std::string>& words) {
        const std::string name = "--batch-ramp";
        if (words.size() != 3)
          fail_input("{} takes three numbers: the first size, the increment and the samples.", name);
        t.batch_ramp = BatchRamp{parse_whole(name, words[0], kSize), parse_whole(name, words[1], kSize),
                                 parse_whole(name, words[2], kSamples)};
      });
}

void add_checkpoint_flags(Flags& flags, RunOptions& run) {
  CheckpointOptions& c = run.checkpoints;
  flags.group("Checkpoints (the same command again resumes)");
  flags.add("--save-every", c.every, {}, "Steps between checkpoints (default: only when stopped)");
  flags.add("--keep", c.keep, kPositive, "Checkpoints to keep");
  flags.add("--stop-after", run.stop_after, {}, "Save and exit 75 at the next multiple of this many steps");
  flags.add("--stop-minutes", run.stop_minutes, {}, "Or after this long");
  flags.add("--resume-from", c.load, "Another run's folder, to go on from if --out holds no checkpoint");
  flags.add("--allow-changes", c.allow_changes, "Resume with another schedule or other optimizer settings");
}

void add_rate_flags(Flags& flags, TrainOptions& t, const std::string& default_rate) {
  flags.group("Learning rate");
  flags.add("--lr", t.learning_rate, {}, fmt::format("Peak learning rate (default: {})", default_rate));
  flags.add("--min-lr", t.min_learning_rate, {}, "What it decays to (default: 0)");
  flags.add("--warmup", t.warmup, {}, "Steps of linear warm-up (default: 5% of the run)");
  flags.add("--warmup-samples", t.warmup_samples, kSamples, "Or samples");
  flags.add("--warmup-fraction", t.warmup_fraction, kShare, "Or a share of the decay's horizon");
  flags.choice("--schedule", t.decay, decay_names(), "Decay after warm-up (default: cosine)");
  flags.add("--decay-steps", t.decay_steps, kPositive,
            "The decay's horizon, warm-up included (default: the run)");
  flags.add("--decay-samples", t.decay_samples, {1, kSamples.most}, "Or in samples");
  flags.add("--wsd-steps", t.wsd_steps, kPositive, "The last stretch, in which wsd falls (default: a tenth)");
  flags.add("--wsd-samples", t.wsd_samples, {1, kSamples.most}, "Or in samples");
  flags.choice("--wsd-decay", t.wsd_decay, final_decay_names(), "How it falls (default: exponential)");
}

void add_optimizer_flags(Flags& flags, TrainOptions& t) {
  flags.group("AdamW");
  flags.add("--weight-decay", t.weight_decay, {}, "Of matrices, not of gains and biases");
  flags.add("--beta1", t.beta1, kBelowOne, "Decay of the gradient's mean");
  flags.add("--beta2", t.beta2, kBelowOne, "Decay of its square");
  flags.add("--adam-eps", t.epsilon, kAboveZero, "Added to the denominator");
  flags.add("--clip", t.clip, {}, "Largest gradient norm; 0 is off");
  constexpr Range kScale{kAboveZero.least, 1e30};
  LossScaling& scaling = t.loss_scaling;
  flags.group("Loss scale, with --dtype fp16");
  flags.add("--loss-scale", scaling.fixed, kScale, "A fixed scale (default: one that adapts)");
  flags.add("--initial-loss-scale", scaling.initial, kScale, "Where it starts");
  flags.add("--min-loss-scale", scaling.least, kScale, "The least that it halves to");
  flags.add("--loss-scale-window", scaling.window, kPositive, "Good steps in a row that double it");
  flags.add("--hysteresis", scaling.hysteresis, kPositive, "Overflows until it starts to halve");
}

}  // namespace

bool should_stop() {
  static std::once_flag installed;
  std::call_once(installed, [] {
    for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGUSR1}) stop_on(signal);
    std::signal(SIGPIPE, SIG_IGN);  // losing the log's reader must not lose the run
  });
  return stop_requested != 0;
}

void add_run_flags(Flags& flags, RunOptions& run, const std::string& default_rate) {
  TrainOptions& t = run.train;
  flags.group("Run");
  flags.add("--out", run.out, "Folder for the result and metrics.jsonl");
  flags.add("--overwrite", run.overwrite, "Replace a result that is already there");
  flags.add("--dry-run", run.dry_run, "Show what would be trained and the memory plan, and stop");
  add_length_flags(flags, t);
  add_memory_flags(flags, t.max_tokens, t.recompute);
  flags.add(
      "--zero", t.zero, {0, 3},
      "Ranks split: 0 nothing, 1 AdamW's state, 2 gradients too, 3 weights too (default: from 1, as fits)");
  flags.add("--val-every", t.validate_every, {},
            "Steps between validations (default: at the start and the end)");
  flags.add_negated("--no-shuffle", t.shuffle, "Take examples in the file's order");
  flags.add("--log-every", run.log_every, {}, "Steps between lines of the log (default: by the clock)");
  flags.add("--tensorboard-dir", run.tensorboard, "Folder for TensorBoard events (default: OUT)");
  add_checkpoint_flags(flags, run);
  add_rate_flags(flags, t, default_rate);
  add_optimizer_flags(flags, t);
  run.should_stop = should_stop;
}

void resolve_run_flags(const Invocation& call, TrainOptions& t) {
  const Flags& flags = call.flags;
  t.seed = call.seed;
  // A length on the command line replaces the config file's, in whichever unit.
  const auto prefer_typed = [&](auto... unit) {
    if ((flags.typed(unit.first) || ...)) ((flags.typed(unit.first) ? void() : unit.second->reset()), ...);
  };
  using std::pair;
  prefer_typed(pair{"--steps", &t.steps}, pair{"--epochs", &t.epochs}, pair{"--samples", &t.samples});
  prefer_typed(pair{"--warmup", &t.warmup}, pair{"--warmup-samples", &t.warmup_samples},
               pair{"--warmup-fraction", &t.warmup_fraction});
  prefer_typed(pair{"--decay-steps", &t.decay_steps}, pair{"--decay-samples", &t.decay_samples});
  prefer_typed(pair{"--wsd-steps", &t.wsd_steps}, pair{"--wsd-samples", &t.wsd_samples});
  flags.only_if(t.decay == Decay::wsd, {"--wsd-steps", "--wsd-samples", "--wsd-decay"},
                "without --schedule wsd");
  if (!t.loss_scaling.fixed && t.loss_scaling.least > t.loss_scaling.initial)
    fail_input("--min-loss-scale is above --initial-loss-scale. Lower it.");
}

int report_run(Invocation& call, const RunOptions& run, const RunResult& result) {
  const int status = result.stopped_early ? kStoppedEarly : kDone;
  if (call.device().ranks->rank() > 0) return status;
  const auto also = [](const char* name, std::optional<double> loss) {
    return loss ? fmt::format(", {} loss {:.4f}", name, *loss) : "";
  };
  if (!run.dry_run && result.steps == 0) {
    print("Stopped after 0 steps. The same command again starts the run.\n");
    return status;
  }
  print(run.dry_run ? result.report
                    : fmt::format("{} {} step{}: loss {:.4f}{}{}. Saved to {}\n",
                                  result.stopped_early ? "Stopped after" : "Trained", result.steps,
                                  result.steps == 1 ? "" : "s", result.loss,
                                  also("validation", result.validation_loss), also("test", result.test_loss),
                                  run.out.string()));
  return status;
}

}  // namespace lathe::cli
