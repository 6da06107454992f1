#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <span>
#include <string_view>
#include <type_traits>

#include "core/tensor.h"

// How an op declares its operands. An op is a struct with its attributes, a kName, and a template
// Operands<T>. T is a graph's Value while compiling, and a Tensor while running. Operands that are called
// optional may be absent. Indices are i32. Norm weights, biases, accumulators and whatever is marked f32 are
// f32 in every precision.
namespace lathe {

// What an op does to an operand. Memory planning, differentiation and recomputation go by this.
enum class Access : uint8_t {
  read,
  reuse,  // read, and the op's first written operand may share its memory
  write,
  update,  // read and written in place: state, such as a gradient accumulator or a KV cache
};

// What an operand is, where a pass has to treat it differently from an activation.
enum class OperandRole : uint8_t {
  other,
  weight,            // of x * weight^T
  backward_weight,   // of dy * weight
  recurrent_weight,  // these two multiply a recurrent state, in the type of activations
  backward_recurrent_weight,
  low_rank_weight,  // LoRA's A or B
  weight_gradient,  // of any of those
  table,            // its rows are looked up
  dropout_keys,     // a key for each row, from which dropout masks are derived
};

struct OperandInfo {
  Access access;
  OperandRole role;
};

// Operands<Declared> holds, in place of each operand, what the op declared about it.
struct Declared;

template <Access kAccess, OperandRole kRole>
struct Declaration {
  OperandInfo info{kAccess, kRole};
};

template <class T, Access kAccess, OperandRole kRole = OperandRole::other>
using Slot = std::conditional_t<std::is_same_v<T, Declared>, Declaration<kAccess, kRole>, T>;

// An op declares each operand with one of these. All of them are plain T.
// clang-format off
template <class T> using Read = Slot<T, Access::read>;
template <class T> using Reuse = Slot<T, Access::reuse>;
template <class T> using Written = Slot<T, Access::write>;
template <class T> using Updated = Slot<T, Access::update>;
template <class T> using Weight = Slot<T, Access::read, OperandRole::weight>;
template <class T> using BackwardWeight = Slot<T, Access::read, OperandRole::backward_weight>;
template <class T> using RecurrentWeight = Slot<T, Access::read, OperandRole::recurrent_weight>;
template <class T> using BackwardRecurrentWeight = Slot<T, Access::read, OperandRole::backward_recurrent_weight>;
template <class T> using LowRankWeight = Slot<T, Access::read, OperandRole::low_rank_weight>;
template <class T> using WeightGradient = Slot<T, Access::update, OperandRole::weight_gradient>;
template <class T> using Table = Slot<T, Access::read, OperandRole::table>;
template <class T> using DropoutKeys = Slot<T, Access::read, OperandRole::dropout_keys>;
// clang-format on

template <class Kind, class T>
using OperandsOf = typename Kind::template Operands<T>;

// As a kernel gets them.
template <class Kind>
using Args = OperandsOf<Kind, Tensor>;

template <class Kind>
constexpr size_t kOperandCount = sizeof(OperandsOf<Kind, char>);

template <class Kind>
inline constexpr auto kOperandInfo =
    std::bit_cast<std::array<OperandInfo, kOperandCount<Kind>>>(OperandsOf<Kind, Declared>{});

// Generic code sees an op's operands as a list, and code for one op sees them by name.
template <class Kind, class T>
std::array<T, kOperandCount<Kind>> as_list(const OperandsOf<Kind, T>& operands) {
  return std::bit_cast<std::array<T, kOperandCount<Kind>>>(operands);
}

[[noreturn]] void fail_operand_count(std::string_view op, size_t wanted, size_t given);

template <class Kind, class T>
OperandsOf<Kind, T> by_name(std::span<const T> operands) {
  std::array<T, kOperandCount<Kind>> list;
  if (operands.size() != list.size()) fail_operand_count(Kind::kName, list.size(), operands.size());
  std::copy_n(operands.begin(), list.size(), list.begin());
  return std::bit_cast<OperandsOf<Kind, T>>(list);
}

}  // namespace lathe
