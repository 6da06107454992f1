#include <cmath>

#include "bench/statistics.h"
#include "bench/workloads.h"
#include "core/progress.h"
#include "core/random.h"
#include "generate/decoder.h"
#include "graph/builder.h"

namespace lathe {
namespace {

constexpr Heads kHeads{16, 16, 128};
// The embedding and the head only lead into and out of the layer, so they are tiny.
constexpr int64_t kVocabulary = 16;
// The median of a few runs of a millisecond would be mostly noise.
constexpr double kLeastSeconds = 1;

Model attention_layer(int64_t window) {
  Model model{.name = "one attention layer"};
  const Scope s{model.graph()};
  const int64_t width = kHeads.query_width();
  const int32_t tokens = table(s / "tokens", kVocabulary, width, 1);
  const Value qkv = linear_group(s, embedding(s / "tokens", tokens, Input::ids),
                                 {{"q", width}, {"k", width}, {"v", width}}, {});
  logits(s / "head", attention(s, qkv, {kHeads, 1 / std::sqrt(static_cast<float>(kHeads.width)), window}, 0),
         tokens);
  for (Parameter& parameter : model.graph().parameters) parameter.stored = DType::bf16;
  return model;
}

// Computing 32,768 tokens would take far longer than the benchmark, and pages that were never written would
// cost nothing to read.
void fill_pages(Backend& backend, const Tensor& layer) {
  std::vector<float> values(layer.cols), page(layer.cols);
  fill_normal(values.data(), 0, layer.cols, 0, 1);
  // Any bytes are int8 codes, and their scales are f32.
  convert(page.data(), layer.dtype == DType::i32 ? DType::f32 : layer.dtype, values.data(), DType::f32,
          layer.cols);
  for (int64_t i = 0; i < layer.rows; ++i)
    backend.upload(layer.address(i, 0), page.data(), layer.cols * size_of(layer.dtype));
}

double median_milliseconds(DeviceContext& device, const BenchOptions& options, int64_t window) {
  const Model model = attention_layer(window);
  const int64_t length = options.cached_tokens + options.new_tokens;
  DecodePlan plan = plan_decoding(model, device,
                                  {.sequences = options.batch,
                                   .length = length,
                                   .tokens = options.batch * options.new_tokens,
                                   .pages = options.batch * ceil_div(length, kPageTokens)});
  require_fit(plan.memory, *device.backend, "Try a lower --cache, --new or --batch.");
  Session session = model.make_session(device, options.seed);
  Decoder decoder(session, std::move(plan));
  fill_pages(*device.backend, decoder.cache().layers().front());

  std::vector<TokenId> ids(length);
  for (int64_t i = 0; i < length; ++i)
    ids[i] = static_cast<TokenId>(random_bits(options.seed, i) % kVocabulary);
  std::vector<KvCache::Sequence> sequences(options.batch, KvCache::Sequence(decoder.cache()));
  std::vector<Extension> extensions;
  for (KvCache::Sequence& sequence : sequences) {
    // A run's worth at a time, which is all that a sliding layer has room for.
    while (const int64_t count =
               std::min(decoder.capacity().tokens, options.cached_tokens - sequence.length())) {
      sequence.reserve(count);
      sequence.append(std::span(ids).subspan(sequence.length(), count));
    }
    extensions.push_back({&sequence, std::span(ids).last(options.new_tokens)});
  }
  const auto extend = [&] {
    for (KvCache::Sequence& sequence : sequences) sequence.truncate(options.cached_tokens);
    const Stopwatch clock;
    for (KvCache::Sequence& sequence : sequences) sequence.reserve(options.new_tokens);
    decoder.extend(extensions);
    device.backend->synchronize();
    return clock.seconds() * 1e3;
  };
  extend();
  std::vector<double> times;
  for (const Stopwatch clock; std::ssize(times) < options.steps || clock.seconds() < kLeastSeconds;)
    times.push_back(extend());
  return quantile(times, 0.5);
}

}  // namespace

Figures bench_extend(DeviceContext& device, const BenchOptions& options) {
  // One kernel writes the cache and attends. With a window of one key, little but the write is left of it.
  return {{"write_ms", median_milliseconds(device, options, 1)},
          {"step_ms", median_milliseconds(device, options, 0)}};
}

}  // namespace lathe
