// Whole programs on every backend against the reference. Here, unlike in the tests of single ops, a batch is
// smaller than the capacity, memory is reused and starts as NaN, and decoding steps are fused and replayed.
#include "backends/conformance.h"
#include "backends/reference/backend.h"
#include "backends/small_decoder.h"

namespace lathe {
namespace {

class Programs : public testing::TestWithParam<Subject> {
 protected:
  // A result passes through up to 64 ops, each of which rounds or sums a few hundred terms, and their errors
  // add like a random walk.
  static double tolerance() {
    const DType type = GetParam().compute_dtype;
    return 8 * (type == DType::bf16 ? 0x1p-8 : type == DType::f16 ? 0x1p-11 : 16 * 0x1p-23);
  }

  template <class Check>
  void for_each_style(Purpose purpose, Check check) {
    for (const DecoderStyle style : {DecoderStyle::rotary, DecoderStyle::learned, DecoderStyle::adapted,
                                     DecoderStyle::prompted, DecoderStyle::token_rows}) {
      SCOPED_TRACE(testing::Message() << "style " << static_cast<int>(style));
      SmallDecoder actual(*backend_, GetParam().compute_dtype, style, purpose);
      SmallDecoder expected(*reference_, GetParam().compute_dtype, style, purpose);
      check(actual, expected);
    }
  }

  const std::unique_ptr<Backend> backend_ = GetParam().open(), reference_ = reference::open();
};

TEST_P(Programs, Train) {
  for_each_style(Purpose::train, [](SmallDecoder& actual, SmallDecoder& expected) {
    for (const std::vector<int32_t>& lengths : {std::vector{70, 1, 9}, {3}}) {
      actual.poison_arena();
      actual.train(lengths);
      expected.train(lengths);
      expect_close(actual.output(), expected.output(), tolerance());
    }
    const std::vector<std::vector<float>> gradients = actual.gradients(), wanted = expected.gradients();
    for (size_t i = 0; i < wanted.size(); ++i) {
      SCOPED_TRACE(testing::Message() << "gradient " << i);
      expect_close(gradients[i], wanted[i], tolerance());
    }
  });
}

// Steps of each size come twice, the first sequence crosses into a new page, and steps of 9 and 11 rows share
// a padded CUDA graph.
TEST_P(Programs, Decode) {
  for_each_style(Purpose::decode, [](SmallDecoder& actual, SmallDecoder& expected) {
    const auto ones = [](size_t count) { return std::vector<int32_t>(count, 1); };
    for (const std::vector<int32_t>& counts :
         {std::vector{62, 2, 5}, ones(1), ones(3), ones(1), ones(3), ones(9), ones(11), {2}}) {
      SCOPED_TRACE(testing::Message() << counts.size() << " sequences");
      actual.poison_arena();
      actual.extend(counts);
      expected.extend(counts);
      expect_close(actual.output(), expected.output(), tolerance());
    }
  });
}

TEST_P(Programs, TrainingIsDeterministic) {
  if (!GetParam().deterministic) GTEST_SKIP() << "it does not promise to";
  const auto gradients = [&] {
    SmallDecoder model(*backend_, GetParam().compute_dtype, DecoderStyle::rotary, Purpose::train);
    model.train({140, 30});
    return model.gradients();
  };
  EXPECT_TRUE(gradients() == gradients());
}

INSTANTIATE_TEST_SUITE_P(, Programs, testing::ValuesIn(subjects()),
                         [](const auto& info) { return info.param.name; });

}  // namespace
}  // namespace lathe
