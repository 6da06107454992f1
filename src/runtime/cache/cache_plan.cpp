#include "runtime/cache/cache_plan.h"

#include <algorithm>
#include <cmath>

#include "ops/nn/attention.h"

namespace lathe {
namespace {

// A chat needs the states at the end of its prompt and of its answer, and one at a shared prefix.
constexpr int64_t kLeastSnapshots = 3;

// Between runs a sequence holds the pages that its window spans. A run's tokens need more, until it ends: a
// sequence that adds n of them needs at most ceil((n - 1) / kPageTokens).
int64_t window_pages(const Program& program, const CacheCapacity& capacity) {
  const int64_t tokens = program.options.capacity.tokens,
                in_run = (tokens + std::min(tokens, capacity.sequences) * (kPageTokens - 2)) / kPageTokens;
  return std::min(capacity.pages, capacity.sequences * pages_spanned(program.graph.cache_window) + in_run);
}

}  // namespace

int64_t cache_layer_bytes(const ValueInfo& layer, int64_t blocks) {
  return round_up(blocks * layer.cols * size_of(layer.form.dtype), 256);
}

CachePlan::CachePlan(const Program& program, const CacheCapacity& capacity) : full{.blocks = capacity.pages} {
  for (const ValueInfo& value : program.graph.values) {
    if (value.storage != Storage::cache) continue;
    CachePart& part = of(value.cache_kind);
    if (value.cache_kind == CacheKind::window) part.blocks = window_pages(program, capacity);
    if (value.cache_kind == CacheKind::state)
      part.blocks = capacity.sequences + std::max(kLeastSnapshots, capacity.sequences / 2);
    ++part.layers;
    part.bytes += cache_layer_bytes(value, part.blocks);
  }
}

CacheCapacity fit_cache(const Program& program, const CacheCapacity& least, const CacheCapacity& most,
                        int64_t bytes) {
  const int64_t pages = std::max<int64_t>(most.pages - least.pages, 0),
                sequences = std::max<int64_t>(most.sequences - least.sequences, 0),
                steps = std::max<int64_t>({pages, sequences, 1});
  const auto after = [&](int64_t step) {
    const double share = static_cast<double>(step) / static_cast<double>(steps);
    return CacheCapacity{least.pages + std::llround(share * static_cast<double>(pages)),
                         least.sequences + std::llround(share * static_cast<double>(sequences))};
  };
  int64_t fits = 0;
  for (int64_t fails = steps + 1; fails - fits > 1;) {
    const int64_t middle = (fits + fails) / 2;
    (CachePlan(program, after(middle)).bytes() <= bytes ? fits : fails) = middle;
  }
  return after(fits);
}

}  // namespace lathe
