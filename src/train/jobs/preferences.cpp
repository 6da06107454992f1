#include "train/jobs/preferences.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/progress.h"
#include "data/preferences/preference_rows.h"
#include "train/jobs/fields.h"
#include "train/preferences/objectives.h"

namespace lathe {
namespace {

constexpr int64_t kPreferenceLength = 1024;

void add_preference_fields(Fields& f, FinetuneOptions& o, const std::string& rows, const std::string& unit) {
  add_finetune_fields(f, o, kPostTrainingRates);
  // An answer that `lathe eval` could match is in no such row.
  MetricOptions metric;
  Fields metric_fields;
  add_validation_metric_fields(metric_fields, metric);
  for (const Field& field : metric_fields) f.remove(field.name);
  for (const char* name : {"--text-key", "--reasoning-key"}) f.remove(name);
  f.find("--data")->help = "Files or folders of " + rows;
  f.find("--batch")->help = fmt::format("Global batch size: {} per step, over all ranks", unit);
  f.find("--max-length")->help =
      "Truncate a prompt and its answer to this many tokens (default: 1024, or the model's positions)";
  f.group("Data");
  f.add("--chosen-key", o.sources.reading.keys.chosen, "The key of a pair's better answer");
  f.add("--rejected-key", o.sources.reading.keys.rejected, "The key of its worse answer");
}

void add_beta_field(Fields& f, double& beta) {
  f.group("Loss");
  f.add("--beta", beta, kAboveZero, "The higher, the closer the model stays to the reference")
      .resume(Resume::must_match);
}

void add_loss_fields(Fields& f, DpoLossOptions& o) {
  add_beta_field(f, o.beta);
  f.choice("--loss", o.kind,
           {{"sigmoid", DpoLoss::sigmoid},
            {"ipo", DpoLoss::ipo},
            {"hinge", DpoLoss::hinge},
            {"robust", DpoLoss::robust},
            {"sigmoid_norm", DpoLoss::sigmoid_norm}},
           "The loss of a pair; sigmoid_norm divides by the answers' lengths (default: sigmoid)")
      .resume(Resume::must_match);
  f.add("--label-smoothing", o.label_smoothing, {0, 0.499},
        "The share of pairs that are taken to be mislabelled")
      .only_if([&o] { return o.kind == DpoLoss::robust; }, "without --loss robust")
      .resume(Resume::must_match);
}

void add_loss_fields(Fields& f, KtoLossOptions& o) {
  add_beta_field(f, o.beta);
  f.choice("--loss", o.kind, {{"kto", KtoLoss::kto}, {"apo_zero_unpaired", KtoLoss::apo_zero_unpaired}},
           "apo_zero_unpaired leaves out the KL estimate (default: kto)")
      .resume(Resume::must_match);
  f.add("--desirable-weight", o.desirable_weight, {}, "Multiplies the loss of good answers")
      .resume(Resume::must_match);
  f.add("--undesirable-weight", o.undesirable_weight, {}, "Multiplies the loss of bad answers")
      .resume(Resume::must_match);
}

using UseObjective = std::function<void(FinetuningData& loaded, const Model& model, int64_t max_length)>;

template <class Options>
RunResult run_preference_job(DeviceContext& device, Options& options, const char* name, RowUse use,
                             const UseObjective& use_objective) {
  Fields fields;
  add_loss_fields(fields, options.loss);
  const auto load = [&](const Model& model, const FinetuneOptions& o) {
    FinetuningSources sources = o.sources;
    sources.reading.use = use;
    if (sources.max_length == 0) sources.max_length = std::min(default_max_length(model), kPreferenceLength);
    FinetuningData loaded = load_finetuning_data(sources, model, o.run, device);
    loaded.data.identity += name;
    use_objective(loaded, model, sources.max_length);
    return JobData{std::move(loaded.data), std::move(loaded.summary), fields.settings(), loaded.examples};
  };
  return run_tuning_job(device, std::move(options.tuning), {load, post_training_rate});
}

// The KTO paper's advice is that the good answers weigh from 1 to 4/3 times as much as the bad ones.
std::string check_balance(const ExampleStore& examples, const KtoLossOptions& loss) {
  int64_t good = 0;
  for (const Example& example : examples) good += is_preferred(example);
  const int64_t bad = std::ssize(examples) - good;
  if (good == 0 || bad == 0) {
    warn(fmt::format("every answer is labelled {}. KTO works best with some of each kind.", good > 0));
  } else if (const double even =
                 loss.undesirable_weight * static_cast<double>(bad) / static_cast<double>(good);
             loss.desirable_weight < 0.9 * even || loss.desirable_weight > 1.5 * even) {
    warn(
        fmt::format("{} answers are good and {} are bad. To balance them, try a --desirable-weight from "
                    "{:.3g} to {:.3g}.",
                    format_count(good), format_count(bad), even, even * 4 / 3));
  }
  return fmt::format("labels: {} good, {} bad\n", format_count(good), format_count(bad));
}

}  // namespace

void add_dpo_fields(Fields& f, DpoOptions& o) {
  add_preference_fields(f, o.tuning, "rows with a chosen and a rejected answer", "pairs");
  f.remove("--completion-key");
  add_loss_fields(f, o.loss);
}

void add_kto_fields(Fields& f, KtoOptions& o) {
  add_preference_fields(f, o.tuning, "rows with an answer and a label, or with a pair", "answers");
  f.add("--label-key", o.tuning.sources.reading.keys.label,
        "The key that is true for a good answer, and false for a bad one");
  add_loss_fields(f, o.loss);
}

RunResult dpo(DeviceContext& device, DpoOptions options) {
  return run_preference_job(device, options, "dpo", RowUse::pairs,
                            [&](FinetuningData& loaded, const Model& model, int64_t) {
                              use_dpo(loaded.data, loaded.examples, options.loss,
                                      can_share_prompts(model.graph(), loaded.data.longest));
                            });
}

RunResult kto(DeviceContext& device, KtoOptions options) {
  if (options.loss.kind == KtoLoss::kto && options.tuning.run.train.batch < 2) {
    fail_input(
        "KTO estimates the KL by giving each prompt another answer of its batch. Raise --batch to 2 or "
        "more, or pass --loss apo_zero_unpaired.");
  }
  return run_preference_job(device, options, "kto", RowUse::verdicts,
                            [&](FinetuningData& loaded, const Model&, int64_t max_length) {
                              loaded.summary += check_balance(*loaded.examples, options.loss);
                              use_kto(loaded.data, loaded.examples, options.loss, max_length);
                            });
}

}  // namespace lathe
