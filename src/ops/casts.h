#pragma once

#include <array>
#include <string_view>

#include "ops/nn/linear.h"
#include "ops/operands.h"

// Casts to FP8, and the linear ops that read them.
namespace lathe {

// A matrix [rows, cols] in E4M3 or E5M2. Its values are rounded to bf16, scaled as Fp8Scale says, and rounded
// again. `scale` is one f32 that takes the codes back to values. `transposed` is [cols, any]: a column for
// each row, then zeros up to a multiple of 16. Either it or `cast` may be absent.
template <class T>
struct Fp8 {
  T cast, transposed, scale;
};

struct Fp8CastOp {
  static constexpr std::string_view kName = "fp8_cast";
  template <class T>
  struct Operands {
    Read<T> x;
    Fp8<Written<T>> y;
  };
};

// Two strings end to end.
template <const std::string_view& kFirst, const std::string_view& kSecond>
struct Joined {
  static constexpr auto kLetters = [] {
    std::array<char, kFirst.size() + kSecond.size()> letters{};
    for (size_t i = 0; i < letters.size(); ++i)
      letters[i] = i < kFirst.size() ? kFirst[i] : kSecond[i - kFirst.size()];
    return letters;
  }();
  static constexpr std::string_view kText{kLetters.data(), kLetters.size()};
};

// An op, and then Fp8CastOp on the last operand that it writes.
template <class Kind>
struct CastingOp {
  Kind producer;
  bool keeps_result = true;  // else only the cast is read, and that operand may be left unwritten

  static constexpr std::string_view kSuffix = "+cast", kName = Joined<Kind::kName, kSuffix>::kText;
  template <class T>
  struct Operands {
    typename Kind::template Operands<T> producer;
    Fp8<Written<T>> y;
  };
};

// A LinearOp whose matmul multiplies x's cast by a weight in the form kFp8Weight. linear.x is present
// only for LoRA.
struct Fp8LinearOp {
  LinearOp linear;

  static constexpr std::string_view kName = "fp8_linear";
  template <class T>
  struct Operands {
    LinearOp::Operands<T> linear;
    Fp8<Read<T>> x;
  };
};

// dx comes from dy's cast, which is always present, and d_weight from the transposes of dy and x. linear.x
// and linear.dy are present only for LoRA and the bias.
struct Fp8LinearBackwardOp {
  LinearBackwardOp linear;

  static constexpr std::string_view kName = "fp8_linear_backward";
  template <class T>
  struct Operands {
    LinearBackwardOp::Operands<T> linear;
    Fp8<Read<T>> x, dy;
  };
};

}  // namespace lathe
