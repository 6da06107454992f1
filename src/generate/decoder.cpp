#include "generate/decoder.h"

#include <algorithm>

#include "core/error.h"

namespace lathe {

int64_t resolve_context(int64_t context, const Model& model) {
  model.check_length(context, "--context");
  if (context > 0) return context;
  return std::min(std::clamp<int64_t>(model.architecture.context_length, 1024, 8192),
                  model.architecture.position_limit());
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

  const int64_t fitting = (usable_memory(backend) - plan.memory.total()) / page_bytes(plan.program);
  plan.pages = std::max(
      pages_each, options.pages > 0 ? options.pages : std::min(options.sequences * pages_each, fitting));
  plan.memory.kv_cache = plan.pages * page_bytes(plan.program);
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
  const int64_t pages_each = ceil_div(options.length, kPageTokens), page = page_bytes(plan.program);
  const int64_t growth = session.arena_growth(plan.program),
                spare = usable_memory(session.backend()) - growth;
  // Half of the spare memory, because the session may get more programs and caches.
  plan.pages = std::clamp(spare / 2 / std::max<int64_t>(page, 1), pages_each,
                          options.pages > 0 ? options.pages : options.sequences * pages_each);
  plan.memory = {.activations = growth, .kv_cache = plan.pages * page};
  require_fit(plan.memory, session.backend(), remedy);
  return plan;
}

Decoder::Decoder(Session& session, DecodePlan plan)
    : store_(session.store()),
      weights_version_(store_.version()),
      cache_(session.backend(), plan.program, plan.pages) {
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
    const int64_t end = sequence.length() + std::ssize(extension.tokens), pages = ceil_div(end, kPageTokens);
    if (extension.tokens.empty() || pages > std::ssize(sequence.pages()) || end > longest_sequence()) {
      fail("extend: cannot add {} tokens to a sequence of {} with {} pages; the limit is {} tokens",
           extension.tokens.size(), sequence.length(), sequence.pages().size(), longest_sequence());
    }
    batch.ids.insert(batch.ids.end(), extension.tokens.begin(), extension.tokens.end());
    for (int64_t position = sequence.length(); position < end; ++position)
      batch.positions.push_back(static_cast<int32_t>(position));
    batch.offsets.push_back(static_cast<int32_t>(batch.ids.size()));
    batch.pages.insert(batch.pages.end(), sequence.pages().begin(), sequence.pages().begin() + pages);
    batch.page_offsets.push_back(static_cast<int32_t>(batch.pages.size()));
    for (auto back = static_cast<int32_t>(extension.wants_logits); back > 0; --back)
      batch.scored_rows.push_back(batch.offsets.back() - back);
  }
  executor.run(batch);
  for (const Extension& extension : extensions) extension.sequence->append(extension.tokens);
  return executor.output();
}

}  // namespace lathe
