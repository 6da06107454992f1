#include "generate/decoder.h"

#include <algorithm>
#include <limits>

#include "core/error.h"
#include "ops/nn/attention.h"

namespace lathe {
namespace {

CacheCapacity wanted_cache(const DecodeOptions& options) {
  const int64_t sequences = options.held > 0 ? options.held : options.sequences;
  return {options.pages > 0 ? options.pages : sequences * ceil_div(options.length, kPageTokens), sequences};
}

}  // namespace

void DecodePlan::size_cache(const CacheCapacity& most, int64_t bytes) {
  cache = fit_cache(program, {ceil_div(program.options.limits.sequence_length, kPageTokens), 1}, most, bytes);
  memory.kv_cache = CachePlan(program, cache).bytes();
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
  const int64_t tokens = std::max(options.tokens > 0 ? options.tokens : useful_tokens, options.sequences);
  const CompileOptions how{
      .purpose = Purpose::decode,
      .compute_dtype = device.compute_dtype,
      .capacity = {tokens, options.sequences, options.sequences, options.sequences * pages_each},
      .limits = {options.length}};
  DecodePlan plan{compile(model.graph(), how, backend)};
  for (const Model& other : adapted) plan.adapted.push_back(compile(other.graph(), how, backend));
  std::vector<const Program*> programs{&plan.program};
  for (const Program& program : plan.adapted) programs.push_back(&program);
  plan.memory = plan_memory(programs, backend);
  plan.size_cache(wanted_cache(options), options.pages > 0 ? std::numeric_limits<int64_t>::max()
                                                           : usable_memory(backend) - plan.memory.total());
  return plan;
}

void require_fit(const DecodePlan& plan, const DeviceContext& device) {
  require_fit(plan.memory, *device.backend,
              "Try a lower --max-new-tokens, --context or --batch, shorter prompts, or a smaller model.");
}

DecodePlan plan_decoding_in(Session& session, const Model& model, const DecodeOptions& options,
                            std::string_view remedy) {
  DecodePlan plan = plan_decoding(model, session.device(), options);
  session.trim_arena(plan.program.arena_bytes);
  plan.memory = {.activations = session.arena_growth(plan.program)};
  // Half of the spare memory, because the session may get more programs and caches.
  plan.size_cache(wanted_cache(options), (usable_memory(session.backend()) - plan.memory.activations) / 2);
  require_fit(plan.memory, session.backend(), remedy);
  return plan;
}

Decoder::Decoder(Session& session, DecodePlan plan)
    : store_(session.store()),
      weights_version_(store_.version()),
      cache_(session.backend(), plan.program, plan.cache) {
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
  Executor& executor = *executors_.at(adapter);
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
    executor.run(batch);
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
