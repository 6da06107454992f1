#include "train/rl/rollouts.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/json.h"
#include "generate/tensor_ranks.h"
#include "graph/passes/tensor/split.h"
#include "ops/nn/attention.h"

namespace lathe {
namespace {

// More would decode no faster, and each needs a row of logits.
constexpr int64_t kMostRolloutsAtOnce = 256;

}  // namespace

void add_rollout_fields(Fields& f, RolloutOptions& o) {
  const std::string group = "Sampling (generation_config.json does not apply)";
  const auto earlier = f.end() - f.begin();
  f.add("-n", o.samples, {1, 65536}, "Samples for each prompt");
  add_sampling_fields(f, o.sampling);
  for (auto field = f.begin() + earlier; field != f.end(); ++field) {
    field->group = group;
    field->resume(Resume::must_match);
    if (field->name == "--seed") field->name.clear();
  }
  f.remove("");
  f.group(group);
  f.add("--val-n", o.validation_samples, {1, 65536}, "Samples for each held-out prompt (default: -n)")
      .resume(Resume::ranks_agree);
  f.add("--rollout-batch", o.at_once, {1, 65536},
        "Samples that each replica decodes at a time (default: a step's, as far as memory allows)")
      .resume(Resume::ranks_agree);
  add_draft_fields(f, o.draft);
}

Example RolloutGroup::example(int64_t sample) const {
  Example whole{prompt->ids, std::vector<bool>(prompt->ids.size(), false)};
  whole.ids.insert(whole.ids.end(), samples[sample].ids.begin(), samples[sample].ids.end());
  whole.trained.resize(whole.ids.size(), true);
  return whole;
}

Outcome report_lengths(const std::vector<RolloutGroup>& groups) {
  double samples = 0, tokens = 0, truncated = 0;
  for (const RolloutGroup& group : groups) {
    for (const Rollout& sample : group.samples) {
      ++samples;
      tokens += static_cast<double>(sample.ids.size());
      truncated += sample.is_truncated ? 1 : 0;
    }
  }
  return {.metrics = {{"completions/mean_length", tokens / samples},
                      {"completions/clipped_ratio", truncated / samples}},
          .headline = fmt::format("length {:.1f}", tokens / samples)};
}

RolloutPlan::RolloutPlan(const Model& model, const DeviceContext& device, const RolloutOptions& options,
                         const RunOptions& run, int64_t longest_prompt)
    : model_(&model), device_(&device), options_(options) {
  const int64_t new_tokens = options.sampling.max_new_tokens;
  options_.sampling.seed = run.train.seed;
  options_.draft.model = load_draft_model(options.draft, model);
  if (options_.draft.model) check_input_model(options_.draft.model->name, run.out);
  longest_ = std::min(longest_prompt + new_tokens - 1, model.architecture.position_limit());
  const int64_t of_step = ceil_div(run.train.batch, device.mesh.data().size()) * options.samples;
  sequences_ = options.at_once > 0 ? options.at_once : std::min(of_step, kMostRolloutsAtOnce);
  // A group shares its prompt's full pages, and each sample copies the last one.
  const int64_t own_pages = std::min(ceil_div(new_tokens, kPageTokens) + 1, ceil_div(longest_, kPageTokens));
  pages_ = ceil_div(sequences_, options.samples) * (longest_prompt / kPageTokens) + sequences_ * own_pages;
}

DecodePlan RolloutPlan::decoding(const CompileOptions& training) const {
  const int64_t logits = logit_rows({.sequences = sequences_, .draft = options_.draft});
  // The weights are read in the layouts that training chose, so that there is no second copy.
  DecodePlan plan{compile(split_tensors(model_->graph(), tensor_rank_of(*device_)),
                          {.purpose = Purpose::decode,
                           .compute_dtype = training.compute_dtype,
                           .capacity = {std::max(training.capacity.tokens, logits), sequences_, logits,
                                        sequences_ * ceil_div(longest_, kPageTokens)},
                           .limits = {longest_},
                           .pack_weights = training.pack_weights,
                           .sharding = training.sharding,
                           .int8_cache = device_->int8_cache},
                          *device_->backend)};
  plan.add_draft(*model_, *device_, options_.draft);
  return plan;
}

DecodePlan RolloutPlan::sized(DecodePlan plan, int64_t cache_budget) const {
  // A draft model's weights and arena are all that the plan's memory has so far.
  plan.size_cache({pages_, sequences_},
                  options_.at_once > 0 ? INT64_MAX : cache_budget - plan.memory.total());
  return plan;
}

SideProgram RolloutPlan::operator()(const CompileOptions& training, const Backend&) const {
  const DecodePlan plan = decoding(training);
  return {plan.program, {}, [this, plan](int64_t budget) { return sized(plan, budget).memory.total(); }};
}

Rollouts::Rollouts(const RunContext& context, const RolloutPlan& plan, const PromptSet& prompts)
    : session_(context.session),
      ranks_(*session_.device().ranks),
      prompts_(prompts),
      options_(plan.options_),
      starts_text_(plan.model_->text.chat.has_value()),
      generator_(session_, *plan.model_, plan.sized(plan.decoding(context.training), context.cache_budget)) {}

std::optional<std::vector<RolloutGroup>> Rollouts::sample(std::span<const SampleIndex> rows,
                                                          const StopSignal& stop) {
  std::vector<Task> tasks;
  for (const SampleIndex& row : rows) tasks.push_back({&prompts_.training[row.example], row.sample});
  return run(tasks, options_.samples, stop);
}

std::optional<std::vector<RolloutGroup>> Rollouts::sample_held_out(const StopSignal& stop) {
  std::vector<Task> tasks;
  tasks.reserve(prompts_.validation.size());
  // Negative keys are no training prompt's.
  for (const Prompt& prompt : prompts_.validation) tasks.push_back({&prompt, -1 - std::ssize(tasks)});
  return run(tasks, options_.validation_samples > 0 ? options_.validation_samples : options_.samples, stop);
}

std::optional<std::vector<RolloutGroup>> Rollouts::run(const std::vector<Task>& tasks, int64_t samples,
                                                       const StopSignal& stop) {
  std::vector<RolloutGroup> groups(tasks.size());
  int64_t unfinished = 0;
  // A resumed run has no prefixes from an earlier validation, and has to round as this one does.
  generator_.forget_prefixes();
  for (int64_t index = 0; index < std::ssize(tasks); ++index) {
    RolloutGroup& group = groups[index] = {tasks[index].prompt, std::vector<Rollout>(samples)};
    if (!samples_group(index)) continue;
    unfinished += samples;
    const auto keep = [&group, &unfinished](const Sample& sample, std::string_view) {
      if (sample.finish == Finish::running) return;
      group.samples[sample.number] = {sample.ids, sample.log_probs, sample.text,
                                      sample.finish == Finish::length};
      --unfinished;
    };
    generator_.submit({.prompt = group.prompt->ids,
                       .index = tasks[index].key,
                       .samples = samples,
                       .sampling = options_.sampling,
                       .starts_text = starts_text_,
                       .on_token = keep});
  }
  if (!decode(unfinished, stop)) {
    generator_.cancel(0, INT64_MAX);
    return {};
  }
  gather(groups);
  return groups;
}

bool Rollouts::samples_group(int64_t index) const {
  const Mesh& mesh = session_.device().mesh;
  return mesh.tensor().rank() == 0 && rank_of_group(index, mesh.data()) == mesh.data().rank();
}

bool Rollouts::decode(const int64_t& unfinished, const StopSignal& stop) {
  while (ranks_.any(unfinished > 0)) {
    if (stop && stop()) return false;
    generator_.lockstep().on_first_rank([&] {
      if (unfinished == 0) {
        // Under ZeRO-3 each run gathers weights from all replicas, so one that has finished keeps pace.
        if (session_.store().sharding().stage < 3) return;
        generator_.submit({.prompt = {0}, .sampling = {.max_new_tokens = 1}});
      }
      generator_.step();
    });
  }
  return true;
}

void Rollouts::gather(std::vector<RolloutGroup>& groups) {
  if (ranks_.size() == 1) return;
  Json own = Json::array();
  for (int64_t index = 0; index < std::ssize(groups); ++index) {
    if (!samples_group(index)) continue;
    for (size_t number = 0; number < groups[index].samples.size(); ++number) {
      const Rollout& sample = groups[index].samples[number];
      own.push_back({index, number, sample.ids, sample.log_probs, sample.text, sample.is_truncated});
    }
  }
  for (const std::string& theirs : ranks_.all_gather(to_line(own))) {
    for (const Json& s : parse_json(theirs, "another rank's samples"))
      groups.at(s[0].get<size_t>()).samples.at(s[1].get<size_t>()) = {s[2], s[3], s[4], s[5]};
  }
}

}  // namespace lathe
