// FP8 ops on every backend. test_fp8.py holds the codec itself against PyTorch's.
#include "ops/fp8.h"

#include <gmock/gmock.h>

#include <cmath>

#include "backends/conformance.h"
#include "backends/reference/backend.h"
#include "backends/small_decoder.h"
#include "core/error.h"
#include "core/random.h"
#include "ops/nn/activation.h"
#include "ops/nn/norm.h"
#include "ops/nn/rope.h"
#include "ops/parameters/derive.h"

namespace lathe {
namespace {

using Codes = std::vector<uint8_t>;

std::vector<Subject> fp8_subjects() {
  std::vector<Subject> all = subjects();
  std::erase_if(all, [](const Subject& subject) {
    if (subject.compute_dtype != DType::bf16 || subject.name.ends_with("deterministic")) return true;
    try {
      subject.open()->activation_type(DType::e4m3);
      return false;
    } catch (const InputError&) {
      return true;
    }
  });
  all.push_back({"reference", DType::bf16, reference::open});
  return all;
}

class Fp8Ops : public testing::TestWithParam<Subject> {
 protected:
  // Filled with ones, which is NaN in every type.
  void* poisoned(int64_t bytes) {
    void* memory = memory_.emplace_back(backend_->allocate(bytes)).get();
    backend_->upload(memory, Codes(bytes, 0xff).data(), bytes);
    return memory;
  }

  Tensor blank(int64_t rows, int64_t cols, DType type) {
    return Tensor::dense(poisoned(rows * cols * size_of(type)), rows, cols, type);
  }

  Tensor put(const std::vector<float>& values, int64_t cols, DType type) {
    const Tensor tensor = blank(std::ssize(values) / cols, cols, type);
    Codes bytes(values.size() * size_of(type));
    convert(bytes.data(), type, values.data(), DType::f32, tensor.size());
    backend_->upload(tensor.data, bytes.data(), std::ssize(bytes));
    return tensor;
  }

  std::vector<float> normal(int64_t count, float stddev = 1) {
    std::vector<float> values(count);
    fill_normal(values.data(), 0, count, rng_counter_++, stddev);
    return values;
  }
  Tensor random(int64_t rows, int64_t cols, DType type) { return put(normal(rows * cols), cols, type); }

  // Values that a cast to `format` does not change.
  std::vector<float> lossless(int64_t count, DType format, float unit) {
    std::vector<float> values = normal(count, largest_fp8(format) / 4);
    values[count / 2] = largest_fp8(format);
    for (float& value : values) value = unit * fp8_to_float(format, float_to_fp8(format, value));
    return values;
  }

  // The transpose has room to spare, as in a program.
  Fp8<Tensor> fp8_buffers_for(const Tensor& x, DType format) {
    return {blank(x.rows, x.cols, format), blank(x.cols, round_up(x.rows, 16) + 16, format),
            blank(1, 1, DType::f32)};
  }

  Fp8<Tensor> cast(const Tensor& x, DType format) {
    const Fp8<Tensor> y = fp8_buffers_for(x, format);
    run(Fp8CastOp{}, {x, y});
    return y;
  }

  Tensor derived(const Tensor& weight, Form form) {
    const Tensor copy{poisoned(backend_->weight_bytes(weight.rows, weight.cols, form)),
                      weight.rows,
                      weight.cols,
                      weight.cols,
                      form.dtype,
                      form.layout};
    run(DeriveOp{}, {weight, copy});
    return copy;
  }

  template <class Kind>
  void run(const Kind& op, const Args<Kind>& operands) {
    backend_->run(op, operands,
                  {poisoned(backend_->workspace_bytes(op, as_list<Kind, Tensor>(operands), {}))});
  }

  Codes bytes_of(const Tensor& tensor) {
    Codes bytes(tensor.size() * size_of(tensor.dtype));
    backend_->download(bytes.data(), tensor.data, std::ssize(bytes));
    return bytes;
  }

  std::vector<float> values_of(const Tensor& tensor) {
    std::vector<float> values(tensor.size());
    convert(values.data(), DType::f32, bytes_of(tensor).data(), tensor.dtype, tensor.size());
    return values;
  }

  void expect_cast_of(const std::vector<float>& values, const Fp8<Tensor>& y, float to_codes) {
    const int64_t rows = y.cast.rows, cols = y.cast.cols, pitch = y.transposed.cols;
    Codes straight(rows * cols), transposed(cols * pitch, 0xff);
    for (int64_t i = 0; i < round_up(rows, 16) * cols; ++i) {
      if (i < rows * cols)
        straight[i] = float_to_fp8(y.cast.dtype, round_to(DType::bf16, values[i]) * to_codes);
      transposed[i % cols * pitch + i / cols] = i < rows * cols ? straight[i] : 0;
    }
    EXPECT_TRUE(bytes_of(y.cast) == straight);
    EXPECT_TRUE(bytes_of(y.transposed) == transposed);
  }

  // `operands` gives fresh outputs at each call.
  template <class Kind>
  void expect_fused_cast(const Kind& op, DType format, const std::function<Args<Kind>()>& operands) {
    SCOPED_TRACE(Kind::kName);
    const Args<Kind> apart = operands();
    const Tensor result = result_of<Kind, Tensor>(apart);
    run(op, apart);
    const Fp8<Tensor> expected = cast(result, format);
    for (const bool keeps_result : {true, false}) {
      const Args<CastingOp<Kind>> fused{operands(), fp8_buffers_for(result, format)};
      run(CastingOp<Kind>{op, keeps_result}, fused);
      // A compiler may contract the same formula differently in two kernels, which moves a code now and then.
      for (const auto part : {&Fp8<Tensor>::cast, &Fp8<Tensor>::transposed}) {
        const Codes ours = bytes_of(fused.y.*part), theirs = bytes_of(expected.*part);
        size_t moved = 0;
        for (size_t i = 0; i < ours.size(); ++i) moved += ours[i] != theirs[i];
        EXPECT_LE(moved, ours.size() / 2000);
      }
      EXPECT_EQ(values_of(fused.y.scale), values_of(expected.scale));
      if (keeps_result)
        expect_close(values_of(result_of<Kind, Tensor>(fused.producer)), values_of(result), 0x1p-8);
    }
  }

  const std::unique_ptr<Backend> backend_ = GetParam().open();
  const DType activation_ = backend_->activation_type(DType::e4m3);
  std::vector<Backend::Memory> memory_;
  uint64_t rng_counter_ = 0;
};

TEST_P(Fp8Ops, ACastAndItsTransposeFillTheFormatAtAnyScale) {
  for (const DType format : {DType::e4m3, DType::e5m2}) {
    for (const auto& [rows, cols, amax] :
         {std::tuple{1, 16, 3.0f}, {17, 80, 5 * 0x1p-40f}, {131, 144, 7000.0f}}) {
      std::vector<float> values = normal(int64_t{rows} * cols, amax / 8);
      values.back() = -amax;
      const Fp8<Tensor> y = cast(put(values, cols, activation_), format);
      const float to_codes = largest_fp8(format) / round_to(DType::bf16, amax);
      expect_cast_of(values, y, to_codes);
      EXPECT_THAT(values_of(y.scale), testing::ElementsAre(1 / to_codes));
    }
  }
}

TEST_P(Fp8Ops, AWeightHasTheSameCodesWhetherItCameAsF32OrBf16) {
  for (const DType stored : {DType::f32, DType::bf16}) {
    std::vector<float> values = normal(int64_t{48} * 80, 0.02f);
    values[100] = 0.375f;
    expect_cast_of(values, fp8_parts(derived(put(values, 80, stored), kFp8Weight)), 448 / 0.375f);
  }
}

TEST_P(Fp8Ops, ZerosStayZerosAndWhatIsNotFiniteShows) {
  for (const DType format : {DType::e4m3, DType::e5m2}) {
    std::vector<float> values(32);
    const Fp8<Tensor> zeros = cast(put(values, 16, activation_), format);
    expect_cast_of(values, zeros, 1);
    EXPECT_EQ(values_of(zeros.scale)[0], 1);
    values[3] = NAN;
    EXPECT_TRUE(
        std::isnan(fp8_to_float(format, bytes_of(cast(put(values, 16, activation_), format).cast)[3])));
    values[3] = -INFINITY;
    EXPECT_TRUE(std::isnan(values_of(cast(put(values, 16, activation_), format).scale)[0]));
  }
}

TEST_P(Fp8Ops, FusingACastIntoItsProducerChangesNothing) {
  constexpr int64_t kRows = 37, kWidth = 96;
  const auto output = [&](int64_t cols) { return blank(kRows, cols, activation_); };
  const Tensor x = random(kRows, kWidth, activation_), other = random(kRows, kWidth, activation_),
               wide = random(kRows, 2 * kWidth, activation_), weight = random(1, kWidth, DType::f32);
  for (const bool more : {false, true}) {
    const NormOp norm{more ? NormKind::layer : NormKind::rms, 1e-5f};
    const auto if_more = [&](const Tensor& tensor) { return more ? tensor : Tensor{}; };
    expect_fused_cast(norm, DType::e4m3, [&] {
      return Args<NormOp>{
          x, if_more(other), weight, if_more(weight), if_more(output(kWidth)), output(kWidth)};
    });
    expect_fused_cast(NormBackwardOp{norm}, DType::e5m2, [&] {
      return Args<NormBackwardOp>{x,          weight,         other,
                                  if_more(x), output(kWidth), if_more(blank(1, kWidth, DType::f32))};
    });
    const ActivationOp function{more ? Activation::silu : Activation::gelu_tanh, more};
    const Tensor& input = more ? wide : x;
    expect_fused_cast(function, DType::e4m3, [&] { return Args<ActivationOp>{input, output(kWidth)}; });
    expect_fused_cast(ActivationBackwardOp{function}, DType::e5m2, [&] {
      return Args<ActivationBackwardOp>{input, other, output(input.cols)};
    });
    const Heads heads = more ? Heads{4, 1, 32} : Heads{4, 2, 24};
    const Tensor table = random(kRows, heads.width, DType::f32);
    expect_fused_cast(RopeOp{heads, true}, DType::e5m2, [&] {
      return Args<RopeOp>{wide, table, output(2 * kWidth)};
    });
  }
}

// Each operand has another scale, and none is 1.
TEST_P(Fp8Ops, MatmulsOfLosslessOperandsEqualThoseInBf16) {
  constexpr int64_t kIn = 48, kOut = 80, kRank = 4;
  for (const int64_t rows : {1, 21, 70}) {
    const bool adapted = rows == 70, biased = rows > 1;
    const LinearOp op{DType::bf16, adapted ? Lora{kRank, {{16, 64, 0, 2}}} : Lora{}};
    const DType low_rank = backend_->weight_form(WeightUse::low_rank, DType::f32, DType::bf16).dtype;
    const Tensor x = put(lossless(rows * kIn, DType::e4m3, 0x1p-7f), kIn, activation_),
                 weight = put(lossless(kOut * kIn, DType::e4m3, 0x1p-6f), kIn, DType::bf16),
                 dy = put(lossless(rows * kOut, DType::e5m2, 0x1p-20f), kOut, activation_),
                 bias = biased ? random(1, kOut, DType::f32) : Tensor{},
                 a = adapted ? random(kRank, kIn, low_rank) : Tensor{},
                 b = adapted ? random(kRank, 64, low_rank) : Tensor{};
    const auto results = [&](bool fp8) {
      const auto sums = [&](const Tensor& like) {
        return like ? put(std::vector<float>(like.size(), 0.01f), like.cols, DType::f32) : Tensor{};
      };
      const Tensor w = fp8 ? derived(weight, kFp8Weight) : weight,
                   low = adapted ? blank(rows, kRank, activation_) : Tensor{},
                   plain_x = fp8 && !adapted ? Tensor{} : x, plain_dy = fp8 && !biased ? Tensor{} : dy;
      const Args<LinearOp> f{plain_x, w, bias, a, b, {}, blank(rows, kOut, activation_), low};
      const Args<LinearBackwardOp> t{plain_x,      w,          a,        b,
                                     {},           low,        plain_dy, blank(rows, kIn, activation_),
                                     sums(weight), sums(bias), sums(a),  sums(b)};
      fp8 ? run(Fp8LinearOp{op}, {f, cast(x, DType::e4m3)}) : run(op, f);
      fp8 ? run(Fp8LinearBackwardOp{{op}}, {t, cast(x, DType::e4m3), cast(dy, DType::e5m2)})
          : run(LinearBackwardOp{op}, t);
      std::vector<std::vector<float>> all;
      for (const Tensor& result : {f.y, t.dx, t.d_weight, t.d_bias, t.d_lora_a, t.d_lora_b})
        all.push_back(result ? values_of(result) : std::vector<float>());
      return all;
    };
    const auto actual = results(true), expected = results(false);
    // A GPU stores bf16, twice with LoRA, and its FP8 tensor cores keep about 14 bits of a sum.
    for (size_t i = 0; i < expected.size(); ++i) {
      SCOPED_TRACE(testing::Message() << rows << " rows, result " << i);
      expect_close(actual[i], expected[i], activation_ == DType::f32 ? 0x1p-18 : 2 * 0x1p-8);
    }
  }
}

double relative_distance(const std::vector<float>& actual, const std::vector<float>& expected) {
  double error = 0, length = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    error += std::pow(actual[i] - expected[i], 2);
    length += std::pow(expected[i], 2);
  }
  return std::sqrt(error / length);
}

// Rounding to E4M3 moves an element by 2.7% on average, and to E5M2 by 5.3%. A gradient passes through up to
// 8 layers, each with three roundings of the first kind and one of the second, and their errors add like a
// random walk.
TEST_P(Fp8Ops, WholeProgramsStayWithinTheirRoundingOfBf16) {
  const double bound = std::sqrt(8 * (3 * 0.027 * 0.027 + 0.053 * 0.053));
  for (const DecoderStyle style : {DecoderStyle::rotary, DecoderStyle::learned, DecoderStyle::adapted}) {
    const auto gradients = [&](DType compute_dtype) {
      SmallDecoder model(*backend_, compute_dtype, style, Purpose::train, 64);
      model.poison_arena();
      model.train({20, 1, 14});
      model.train({3});
      return model.gradients();
    };
    const auto actual = gradients(DType::e4m3), expected = gradients(DType::bf16);
    for (size_t i = 0; i < expected.size(); ++i) {
      EXPECT_THAT(relative_distance(actual[i], expected[i]),
                  testing::AllOf(testing::Gt(0.005), testing::Lt(bound)))
          << "style " << static_cast<int>(style) << ", gradient " << i;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Fp8Ops, testing::ValuesIn(fp8_subjects()),
                         [](const auto& info) { return info.param.name; });

}  // namespace
}  // namespace lathe
