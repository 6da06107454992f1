#include "ops/op.h"

#include "core/error.h"

namespace lathe {

Op::Op(const Op& other) : type_(other.type_), op_(other.op_ ? type_->clone(other.op_) : nullptr) {}

Op& Op::operator=(Op other) noexcept {
  std::swap(type_, other.type_);
  std::swap(op_, other.op_);
  return *this;
}

Op::~Op() {
  if (op_) type_->destroy(op_);
}

void Op::fail_kind(std::string_view wanted) const {
  fail("expected the op {}, got {}", wanted, type_ ? type_->kind_name : "none");
}

void fail_operand_count(std::string_view op, size_t wanted, size_t given) {
  fail("{}: expected {} operands, got {}", op, wanted, given);
}

}  // namespace lathe
