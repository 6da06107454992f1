#include "generate/jobs/generate.h"

#include <algorithm>

#include "core/error.h"
#include "core/json.h"
#include "core/progress.h"
#include "data/examples/prompts.h"
#include "data/readers/data_files.h"
#include "generate/generator.h"
#include "generate/jobs/distributed.h"
#include "models/lengths.h"
#include "text/utf8.h"

namespace lathe {
namespace {

std::string json_line(int64_t index, const std::vector<TokenId>& prompt, const Sample& sample,
                      LogProbKind kind) {
  const Json stop = sample.stop_token    ? Json(*sample.stop_token)
                    : sample.stop_string ? Json(*sample.stop_string)
                                         : Json();
  return to_line({{"index", index},
                  {"sample", sample.number},
                  {"prompt_ids", prompt},
                  {"ids", sample.ids},
                  {"text", sample.text},
                  {"logprobs", sample.log_probs},
                  {"logprobs_kind", name_of(kind)},
                  {"finish_reason", sample.finish == Finish::stop ? "stop" : "length"},
                  {"stop", stop}}) +
         "\n";
}

std::vector<std::vector<TokenId>> checked_prompts(const GenerateOptions& options, const Model& model,
                                                  const TextFormat& text) {
  std::vector<std::vector<TokenId>> prompts;
  LengthCheck lengths(model);
  if (options.prompt) {
    model.required_text();
    if (find_invalid_utf8(*options.prompt))
      fail_input("the prompt is not valid UTF-8. Check the terminal's encoding.");
    prompts.push_back(encode_prompt(*options.prompt, text));
    lengths.add(std::ssize(prompts[0]), [] { return "the prompt"; });
  }
  for (const Path& file : data_files(options.inputs, DatasetSplit::test)) {
    for (PromptRow& row :
         read_prompts(file, options.reading, text, PromptUse::generate, model.architecture.vocabulary())) {
      lengths.add(std::ssize(row.ids), [&] { return place_in(file, row.line) + ": this prompt"; });
      prompts.push_back(std::move(row.ids));
    }
  }
  lengths.warn_if_past_context();
  return prompts;
}

// For this replica's prompts and its share of --batch. Empty for a single rank that has no prompts. A tensor
// group needs a generator even so, for its first rank to keep the others waiting.
std::optional<DecodePlan> plan_for(const ScatteredPrompts& prompts, const Model& model, DeviceContext& device,
                                   const GenerateOptions& options) {
  Ranks& ranks = *device.ranks;
  const int64_t count = std::ssize(prompts.mine);
  std::optional<DecodePlan> plan;
  std::string summary = "no prompts";
  if (count > 0 || device.mesh.tensor().size() > 1) {
    int64_t longest = 1;
    for (const auto& entry : prompts.mine) longest = std::max(longest, std::ssize(entry.second));
    const int64_t share =
        ceil_div(options.batch, std::clamp<int64_t>(prompts.total, 1, device.mesh.data().size()));
    plan = plan_decoding(model, device,
                         {.sequences = std::clamp<int64_t>(count * options.samples, 1, share),
                          .length = std::min(longest + options.sampling.max_new_tokens - 1,
                                             model.architecture.position_limit()),
                          .draft = options.draft});
    require_fit(*plan, device);
    summary = fmt::format("{} of {} prompts, KV cache of {} pages ({})", count, prompts.total,
                          plan->cache.pages, format_bytes(plan->memory.kv_cache));
  }
  const std::vector<std::string> summaries = ranks.all_gather(summary);
  for (int rank = 0; rank < ranks.size() && (ranks.size() > 1 || prompts.total > 1); ++rank)
    note(ranks.size() > 1 ? fmt::format("rank {}: {}", rank, summaries[rank]) : summary);
  return plan;
}

// On the first rank of each replica. Without prompts, `generator` may be null.
void sample_prompts(Generator* generator, const ScatteredPrompts& prompts, Ranks& replicas,
                    const GenerateOptions& options, bool starts_text, const OrderedOutput::Print& print,
                    bool show_progress) {
  const int64_t total = prompts.total * options.samples;
  OrderedOutput output(replicas, print);
  const auto show = [&](int64_t index, const Sample& sample, std::string_view chunk) {
    const bool last = sample.finish != Finish::running;
    std::string piece;
    if (options.json) {
      if (last) piece = json_line(index, prompts.mine.at(index), sample, options.sampling.log_probs);
    } else {
      if (total > 1 && sample.ids.size() == 1)
        piece = fmt::format("--- prompt {}, sample {} ---\n", index, sample.number);
      piece += fmt::format("{}{}", chunk, last ? "\n" : "");
    }
    output.write(index * options.samples + sample.number, piece, last);
  };
  for (const auto& [index, ids] : prompts.mine) {
    generator->submit({ids, index, options.samples, options.sampling, starts_text,
                       [&show, index = index](const Sample& sample, std::string_view chunk) {
                         show(index, sample, chunk);
                       }});
  }

  std::optional<Progress> progress;
  if (total > 1 && show_progress) progress.emplace("generate", total);
  const Stopwatch clock;
  const auto update_progress = [&] {
    if (!progress || output.finished() == 0) return;
    progress->update(output.finished(),
                     fmt::format("{}/{} samples  {:.0f} tokens/s", output.finished(), total,
                                 static_cast<double>(output.tokens()) / clock.seconds()));
  };
  output.run([&] { return generator && generator->step(); }, update_progress);
  if (generator && !options.draft.source.empty()) {
    const GeneratorLoad load = generator->load();
    note(fmt::format("drafts: {} of {} tokens accepted", format_count(load.accepted_tokens),
                     format_count(load.drafted_tokens)));
  }
}

}  // namespace

void generate_samples(DeviceContext& device, const GenerateOptions& options,
                      const std::function<void(std::string_view)>& print, bool show_progress) {
  const Model model = load_with_adapter(options.model);
  model.check_layout(RankLayout::of(device.mesh), Workload::sampling);
  TextFormat text = model.text;
  if (options.raw) text.chat.reset();
  if (!options.json || !options.sampling.stop.empty()) model.required_text();
  const ScatteredPrompts prompts = scatter_prompts(
      *device.ranks, [&] { return checked_prompts(options, model, text); }, device.mesh.tensor().size());
  std::optional<DecodePlan> plan = plan_for(prompts, model, device, options);
  Session session = plan ? model.make_session(device, plan->program) : model.make_session(device);
  std::optional<Generator> generator;
  if (plan) generator.emplace(session, model, std::move(*plan));

  const auto sample = [&] {
    sample_prompts(generator ? &*generator : nullptr, prompts, device.mesh.data(), options,
                   text.chat.has_value(), print, show_progress);
  };
  generator ? generator->lockstep().on_first_rank(sample) : sample();
}

}  // namespace lathe
