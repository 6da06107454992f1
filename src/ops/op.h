#pragma once

#include <span>
#include <string_view>
#include <utility>

#include "ops/operands.h"

namespace lathe {

// What generic code knows of a kind of op.
struct OpType {
  std::string_view kind_name;
  std::span<const OperandInfo> operands;
  bool is_cheap;

  // These take the op's struct.
  void* (*clone)(const void* op);
  void (*destroy)(void* op);
  std::string_view (*name)(const void* op);
  int64_t (*attention_flops)(const void* op);
  int64_t (*token_flops)(const void* op);
  void (*set_compute_dtype)(void* op, DType dtype);
  void (*disable_dropout)(void* op);
};

// Each of these members of an op's struct is optional:
//   kIsCheap            true if recomputing the op in the backward pass is better than saving its results
//   name()              replaces kName where it depends on the attributes
//   attention_flops()   FLOPs for each pair of positions in a sequence. Those of weights are counted anyway
//   token_flops()       FLOPs for each token, apart from those two kinds
//   compute_dtype       the precision pass sets it, or that of a member `forward` or `attention`
//   disable_dropout()   called outside training
template <class Kind>
struct OpMembers {
  static constexpr bool is_cheap() {
    if constexpr (requires { Kind::kIsCheap; }) return Kind::kIsCheap;
    return false;
  }
  static void* clone(const void* op) { return new Kind(*static_cast<const Kind*>(op)); }
  static void destroy(void* op) { delete static_cast<Kind*>(op); }
  static std::string_view name([[maybe_unused]] const void* op) {
    if constexpr (requires(Kind kind) { kind.name(); }) return static_cast<const Kind*>(op)->name();
    return Kind::kName;
  }
  static int64_t attention_flops([[maybe_unused]] const void* op) {
    if constexpr (requires(Kind kind) { kind.attention_flops(); })
      return static_cast<const Kind*>(op)->attention_flops();
    return 0;
  }
  static int64_t token_flops([[maybe_unused]] const void* op) {
    if constexpr (requires(Kind kind) { kind.token_flops(); })
      return static_cast<const Kind*>(op)->token_flops();
    return 0;
  }
  static void set_compute_dtype([[maybe_unused]] void* op, [[maybe_unused]] DType dtype) {
    if constexpr (requires(Kind kind) { kind.compute_dtype; }) static_cast<Kind*>(op)->compute_dtype = dtype;
    if constexpr (requires(Kind kind) { kind.forward.compute_dtype; })
      static_cast<Kind*>(op)->forward.compute_dtype = dtype;
    if constexpr (requires(Kind kind) { kind.attention.compute_dtype; })
      static_cast<Kind*>(op)->attention.compute_dtype = dtype;
  }
  static void disable_dropout([[maybe_unused]] void* op) {
    if constexpr (requires(Kind kind) { kind.disable_dropout(); }) static_cast<Kind*>(op)->disable_dropout();
  }
};

template <class Kind>
inline constexpr OpType kOpType{.kind_name = Kind::kName,
                                .operands = kOperandInfo<Kind>,
                                .is_cheap = OpMembers<Kind>::is_cheap(),
                                .clone = OpMembers<Kind>::clone,
                                .destroy = OpMembers<Kind>::destroy,
                                .name = OpMembers<Kind>::name,
                                .attention_flops = OpMembers<Kind>::attention_flops,
                                .token_flops = OpMembers<Kind>::token_flops,
                                .set_compute_dtype = OpMembers<Kind>::set_compute_dtype,
                                .disable_dropout = OpMembers<Kind>::disable_dropout};

// Holds an op of any kind by value. It is not a std::variant, so that code compiles only the kinds that it
// names.
class Op {
 public:
  Op() = default;
  template <class Kind, class = decltype(Kind::kName)>
  Op(const Kind& op) : type_(&kOpType<Kind>), op_(new Kind(op)) {}

  Op(const Op& other);
  Op(Op&& other) noexcept : type_(other.type_), op_(std::exchange(other.op_, nullptr)) {}
  Op& operator=(Op other) noexcept;
  ~Op();

  template <class Kind>
  bool is() const {
    return type_ == &kOpType<Kind>;
  }
  // Null if it is of another kind.
  template <class Kind>
  const Kind* get_if() const {
    return is<Kind>() ? static_cast<const Kind*>(op_) : nullptr;
  }
  // Throws if it is of another kind.
  template <class Kind>
  const Kind& as() const {
    if (!is<Kind>()) fail_kind(Kind::kName);
    return *static_cast<const Kind*>(op_);
  }

  const OpType* type() const { return type_; }
  std::span<const OperandInfo> operands() const { return type_->operands; }
  bool is_cheap() const { return type_->is_cheap; }
  std::string_view name() const { return type_->name(op_); }
  int64_t attention_flops() const { return type_->attention_flops(op_); }
  int64_t token_flops() const { return type_->token_flops(op_); }
  void set_compute_dtype(DType dtype) { type_->set_compute_dtype(op_, dtype); }
  void disable_dropout() { type_->disable_dropout(op_); }

  [[noreturn]] void fail_kind(std::string_view wanted) const;

 private:
  const OpType* type_ = nullptr;
  void* op_ = nullptr;
};

inline std::string_view name_of(const Op& op) { return op.name(); }

}  // namespace lathe
