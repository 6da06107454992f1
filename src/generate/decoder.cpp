#include "generate/decoder.h"

#include <algorithm>
#include <limits>

#include "core/error.h"
#include "core/progress.h"
#include "generate/tensor_ranks.h"
#include "ops/nn/attention.h"

namespace lathe {
namespace {

CacheCapacity wanted_cache(const DecodeOptions& options) {
  const int64_t sequences = options.held > 0 ? options.held : options.sequences;
  return {options.pages > 0 ? options.pages : sequences * ceil_div(options.length, kPageTokens), sequences};
}

void add_draft_memory(MemoryPlan& memory, const DraftPlan& draft) {
  memory.frozen_weights += draft.memory.frozen_weights;
  memory.activations += draft.memory.activations;
}

// The first rank hands out pages for all, and ranks with more heads may have planned for fewer.
CacheCapacity least_in(Ranks& group, const CacheCapacity& own) {
  const auto least = [&](int64_t count) {
    return static_cast<int64_t>(group.min(static_cast<double>(count)));
  };
  return {least(own.pages), least(own.sequences)};
}

}  // namespace

int64_t logit_rows(const DecodeOptions& options) {
  // Enough to amortise reading the head's weights.
  constexpr int64_t kScoringRows = 64, kMostDraftRows = 128;
  return options.sequences +
         std::max(options.interactive ? kScoringRows : 0,
                  std::min(options.sequences * options.draft.most_tokens(), kMostDraftRows));
}

void DecodePlan::add_draft(const Model& model, const DeviceContext& device, const DraftOptions& options) {
  if (options.source.empty()) return;
  if (CachePlan(program, {}).state.layers > 0) {
    warn(fmt::format("--draft is off: {} has recurrent layers, whose state cannot take back a rejected token",
                     model.name));
    return;
  }
  draft = options;
  std::shared_ptr<const Model> small = load_draft_model(options, model);
  if (!small) return;
  CompileOptions how{
      .purpose = Purpose::decode,
      .compute_dtype = device.compute_dtype,
      .capacity = program.options.capacity,
      .limits = {std::min(program.options.limits.sequence_length, small->architecture.position_limit())},
      .int8_cache = device.int8_cache};
  how.capacity.scored = how.capacity.sequences;
  Program compiled = compile(small->graph(), how, *device.backend);
  const MemoryPlan own = plan_memory({&compiled}, *device.backend);
  draft_model = DraftPlan{std::move(small), std::move(compiled), own};
  add_draft_memory(memory, *draft_model);
}

void DecodePlan::size_cache(const CacheCapacity& most, int64_t bytes) {
  const auto draft_bytes = [&](const CacheCapacity& capacity) {
    return draft_model ? CachePlan(draft_model->program, capacity).bytes() : 0;
  };
  if (const auto other = static_cast<double>(draft_bytes(most)); other > 0) {
    const auto own = static_cast<double>(CachePlan(program, most).bytes());
    bytes = static_cast<int64_t>(std::min(static_cast<double>(bytes) / (own + other), 2.0) * own);
  }
  cache = fit_cache(program, {ceil_div(program.options.limits.sequence_length, kPageTokens), 1}, most, bytes);
  memory.kv_cache = CachePlan(program, cache).bytes() + draft_bytes(cache);
}

int64_t resolve_context(int64_t context, const Model& model) {
  model.check_length(context, "--context");
  if (context > 0) return context;
  return std::min({std::clamp<int64_t>(model.architecture.context_length, 1024, 8192),
                   model.architecture.position_limit(), model.architecture.short_length});
}

DecodePlan plan_decoding(const Model& model, const DeviceContext& device, const DecodeOptions& options,
                         std::span<const Model> adapted) {
  const Backend& backend = *device.backend;
  const int64_t pages_each = ceil_div(options.length, kPageTokens);
  const int64_t useful_tokens = std::min(backend.full_speed_tokens(), options.sequences * options.length);
  // An interactive step always has room for prompts, however many sequences decode.
  const int64_t wanted_tokens =
      std::max({useful_tokens, logit_rows(options), options.interactive ? 2 * options.sequences : 0});
  const int64_t tokens = std::max(options.tokens > 0 ? options.tokens : wanted_tokens, options.sequences);
  const CompileOptions how{.purpose = Purpose::decode,
                           .compute_dtype = device.compute_dtype,
                           .capacity = {tokens, options.sequences, std::min(logit_rows(options), tokens),
                                        options.sequences * pages_each},
                           .limits = {options.length},
                           .int8_cache = device.int8_cache};
  std::vector<const Model*> models{&model};
  for (const Model& other : adapted) models.push_back(&other);
  std::vector<Graph> graphs = split_together(models, options.tensor.value_or(tensor_rank_of(device)));
  DecodePlan plan{compile(std::move(graphs.front()), how, backend)};
  for (Graph& graph : std::span(graphs).subspan(1))
    plan.adapted.push_back(compile(std::move(graph), how, backend));
  std::vector<const Program*> programs{&plan.program};
  for (const Program& program : plan.adapted) programs.push_back(&program);
  plan.memory = plan_memory(programs, backend);
  plan.interactive = options.interactive;
  plan.add_draft(model, device, options.draft);
  plan.size_cache(wanted_cache(options), options.pages > 0
                                             ? std::numeric_limits<int64_t>::max()
                                             : usable_memory_of_group(device) - plan.memory.total());
  return plan;
}

void require_fit(const DecodePlan& plan, const DeviceContext& device) {
  require_fit(plan.memory, *device.backend,
              "Try a lower --max-new-tokens, --context or --batch, shorter prompts, a smaller model, or "
              "--tensor-parallel.",
              usable_memory_of_group(device));
}

DecodePlan plan_decoding_in(Session& session, const Model& model, const DecodeOptions& options,
                            std::string_view remedy) {
  DecodePlan plan = plan_decoding(model, session.device(), options);
  session.trim_arena(plan.program.arena_bytes);
  plan.memory = {.activations = session.arena_growth(plan.program)};
  if (plan.draft_model) add_draft_memory(plan.memory, *plan.draft_model);
  // Half of the spare memory, because the session may get more programs and caches.
  plan.size_cache(wanted_cache(options), (usable_memory(session.backend()) - plan.memory.total()) / 2);
  require_fit(plan.memory, session.backend(), remedy);
  return plan;
}

Decoder::Decoder(Session& session, DecodePlan plan)
    : store_(session.store()),
      weights_version_(store_.version()),
      group_(plan.program.graph.tensor.size > 1 ? session.device().mesh.tensor() : alone_),
      cache_(session.backend(), plan.program, least_in(group_, plan.cache)),
      lockstep_(group_, cache_,
                [this](int32_t adapter, const Batch& batch) { executors_.at(adapter)->run(batch); }) {
  executors_.push_back(session.bind(std::move(plan.program), cache_.layers()));
  for (Program& program : plan.adapted)
    executors_.push_back(session.bind(std::move(program), cache_.layers()));
}

int64_t Decoder::largest_vocabulary() const {
  int64_t largest = 0;
  for (const auto& executor : executors_) {
    const Graph& graph = executor->program().graph;
    largest = std::max(largest, graph[graph.output].cols);
  }
  return largest;
}

KvCache& Decoder::cache() {
  if (weights_version_ != store_.version()) cache_.forget_prefixes();
  weights_version_ = store_.version();
  return cache_;
}

Tensor Decoder::extend(std::span<const Extension> extensions) {
  cache();
  const int32_t adapter = extensions.empty() ? 0 : extensions.front().sequence->adapter();
  const Executor& executor = *executors_.at(adapter);
  Batch batch;
  for (const Extension& extension : extensions) {
    const KvCache::Sequence& sequence = *extension.sequence;
    if (sequence.adapter() != adapter)
      fail("extend: got sequences under adapters {} and {}", adapter, sequence.adapter());
    const int64_t count = std::ssize(extension.tokens);
    if (count == 0 || !sequence.has_room(count) || sequence.length() + count > longest_sequence()) {
      fail("extend: cannot add {} tokens to a sequence of {} with {} pages; the limit is {} tokens", count,
           sequence.length(), sequence.pages().size(), longest_sequence());
    }
    sequence.add_to(batch, extension.tokens);
    for (auto back = static_cast<int32_t>(extension.wants_logits); back > 0; --back)
      batch.scored_rows.push_back(batch.offsets.back() - back);
  }
  try {
    lockstep_.run(adapter, batch);
  } catch (...) {
    // States are updated in place, so some layers may be ahead of their sequence.
    for (const Extension& extension : extensions) {
      if (cache_.states().size() > 0) extension.sequence->truncate(0);
    }
    throw;
  }
  for (const Extension& extension : extensions) extension.sequence->append(extension.tokens);
  return executor.output();
}

}  // namespace lathe
