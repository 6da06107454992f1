// Decoding with sliding, shared and recurrent layers, on every backend against the reference.
#include "backends/conformance.h"
#include "backends/reference/backend.h"
#include "core/random.h"
#include "runtime/cache/kv_cache.h"
#include "runtime/executor.h"
#include "support/hybrid_graph.h"

namespace lathe {
namespace {

class HybridDecoder {
 public:
  static constexpr int64_t kSequences = 12, kPages = 20, kVocabulary = 23;

  HybridDecoder(Backend& backend, DType compute_dtype)
      : program_(compile(hybrid_graph({.window = 5}, kVocabulary),
                         {Purpose::decode, compute_dtype, {80, kSequences, kSequences, kPages}, {256}},
                         backend)),
        store_(backend, program_.graph.parameters, fill),
        arena_(backend),
        cache_(backend, program_, {kPages, kSequences}),
        sequences_(kSequences, KvCache::Sequence(cache_)),
        executor_(program_, store_, arena_, nullptr, cache_.layers()) {}

  std::vector<float> extend(const std::vector<int64_t>& counts) {
    Batch batch;
    for (size_t s = 0; s < counts.size(); ++s) {
      std::vector<TokenId> ids(counts[s]);
      for (TokenId& id : ids) id = static_cast<TokenId>(random_bits(1, drawn_++) % kVocabulary);
      EXPECT_TRUE(sequences_[s].reserve(counts[s]));
      sequences_[s].add_to(batch, ids);
      batch.scored_rows.push_back(batch.offsets.back() - 1);
    }
    executor_.run(batch);
    for (size_t s = 0; s < counts.size(); ++s)
      sequences_[s].append(std::span(batch.ids).subspan(batch.offsets[s], counts[s]));
    return executor_.read_output();
  }

  void fork(size_t to, size_t from) { sequences_[to] = sequences_[from]; }

 private:
  static void fill(const Parameter& parameter, void* to) {
    fill_normal(static_cast<float*>(to), 0, parameter.size(), hash_text(parameter.name()), 0.3f);
  }

  const Program program_;
  ParameterStore store_;
  Arena arena_;
  KvCache cache_;
  std::vector<KvCache::Sequence> sequences_;
  Executor executor_;
  uint64_t drawn_ = 0;
};

class CacheKinds : public testing::TestWithParam<Subject> {};

// The first sequence leaves a page behind and is forked, and steps of 9 and 11 rows share a padded CUDA
// graph.
TEST_P(CacheKinds, Decode) {
  const std::unique_ptr<Backend> backend = GetParam().open(), reference = reference::open();
  const DType type = GetParam().compute_dtype;
  HybridDecoder actual(*backend, type), expected(*reference, type);
  // As for the other whole programs.
  const double tolerance = 8 * (type == DType::bf16 ? 0x1p-8 : type == DType::f16 ? 0x1p-11 : 16 * 0x1p-23);
  const auto ones = [](size_t count) { return std::vector<int64_t>(count, 1); };
  for (const std::vector<int64_t>& counts :
       {std::vector<int64_t>{63, 2, 5}, ones(3), ones(9), {7}, ones(11), {60, 3}, ones(9)}) {
    SCOPED_TRACE(testing::Message() << counts.size() << " sequences");
    expect_close(actual.extend(counts), expected.extend(counts), tolerance);
    for (HybridDecoder* decoder : {&actual, &expected}) decoder->fork(2, 0);
  }
}

INSTANTIATE_TEST_SUITE_P(, CacheKinds, testing::ValuesIn(subjects()),
                         [](const auto& info) { return info.param.name; });

}  // namespace
}  // namespace lathe
