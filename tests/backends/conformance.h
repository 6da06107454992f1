#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "backends/backend.h"

namespace lathe {

// A backend and a compute dtype to check against the reference.
struct Subject {
  std::string name;
  DType compute_dtype;
  std::function<std::unique_ptr<Backend>()> open;
  bool deterministic = true;
};

// Every backend and instruction set of this machine, in each compute dtype that it has.
std::vector<Subject> subjects();

// Each element must be within `tolerance` of the largest expected one.
void expect_close(const std::vector<float>& actual, const std::vector<float>& expected, double tolerance);

// An operand of a test, in host memory. A default one is absent.
struct Operand {
  enum class Role { absent, activation, f32, index, weight };

  Role role = Role::absent;
  int64_t rows = 0, cols = 0;
  std::vector<float> values;  // empty for an output, which starts as NaN
  std::vector<int32_t> indices;
  Form form;  // of a weight
  bool dense = false;
  bool opaque = false;                       // laid out as the backend likes, so not compared
  std::optional<DType> dtype;                // of an activation that is not in the backend's usual type
  std::vector<std::string> blocks;           // of a weight in block formats, by segment
  std::vector<std::vector<int32_t>> orders;  // of its columns
};

// Activations that no rounding to int8 changes, in blocks of any width and after any order of columns: a
// power of two for each row, times integers of which every second is 127 or -127.
Operand exact_in_blocks(int64_t rows, int64_t cols);

class Conformance : public testing::TestWithParam<Subject> {
 protected:
  DType compute_dtype() const { return GetParam().compute_dtype; }
  DType activation_type() const { return backend_->activation_type(compute_dtype()); }
  Backend& backend() const { return *backend_; }

  // Seeded by the test's order of calls.
  int64_t pick(std::initializer_list<int64_t> choices);
  const Operand* activation(int64_t rows, int64_t cols, float stddev = 1);
  const Operand* floats(int64_t rows, int64_t cols, float stddev = 1);
  const Operand* floats(std::vector<float> values);
  const Operand* weight(int64_t rows, int64_t cols, Form form, float stddev);
  // Random blocks in the given formats. It is plain, or else in the backend's layout.
  const Operand* block_weight(int64_t cols, const RowFormats* formats, bool plain = false);
  const Operand* same_weight(const Operand* weight, Form form);
  const Operand* indices(std::vector<int32_t> values);
  const Operand* random_indices(int64_t rows, int64_t limit);
  const Operand* output(int64_t rows, int64_t cols, Operand::Role role = Operand::Role::activation);
  Operand* keep(Operand operand);

  template <class Kind>
  using Case = OperandsOf<Kind, const Operand*>;

  // Runs the op here and on the reference. Everything it writes must agree to `tolerance` of the tensor's
  // largest value, plus rounding to the activation type, and nothing else may change. An op that can work in
  // place is run that way too. Operands keep their contents for later calls, each side its own.
  template <class Kind>
  void check(const Kind& op, const Case<Kind>& operands, double tolerance) {
    const auto list = as_list<Kind, const Operand*>(operands);
    compare(op, {list.begin(), list.end()}, tolerance);
  }

  // What the backend holds for an operand that has been through check().
  std::vector<float> values(const Operand* operand);

  void TearDown() override;

 private:
  struct Placed;
  struct Side;

  void compare(const Op& op, const std::vector<const Operand*>& operands, double tolerance);

  std::unique_ptr<Backend> backend_ = GetParam().open();
  std::vector<std::unique_ptr<Operand>> operands_;
  std::shared_ptr<Side> subject_, reference_;
  uint64_t rng_counter_ = 0;
};

}  // namespace lathe
