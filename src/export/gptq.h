#pragma once

#include <functional>
#include <vector>

#include "backends/backend.h"
#include "core/threads.h"

namespace lathe {

// GPTQ (Frantar et al., 2022) rounds a matrix column by column, and lets the columns that are still to come
// make up for each error in the layer's output. Everything here is in host memory, and `host` multiplies.
class Gptq {
 public:
  // `hessian` is x^T * x over the layer's inputs x, [cols, cols]. `name` is for messages.
  Gptq(const std::vector<float>& hessian, int64_t cols, const std::string& name, Backend& host,
       ThreadPool& threads);

  // Gives the value that a weight may take that is nearest to `value`. Threads call it at once.
  using Nearest = std::function<float(int64_t row, int64_t col, float value)>;
  // Rows are independent, and this many are best rounded at a time.
  static constexpr int64_t kRowsAtOnce = 1024;

  // Moves each value of `weight`, which is f32, to one that it may take.
  void round(const Tensor& weight, const Nearest& nearest) const;
  // By column, what a squared rounding error costs once the later columns have made up for it.
  std::vector<float> importance() const;

 private:
  bool factor(const std::vector<float>& hessian, float damping);
  Tensor factor_view() const;

  Backend& host_;
  ThreadPool& threads_;
  std::vector<int32_t> order_;  // the columns, by rising size of their inputs; the last is rounded first
  std::vector<float> factor_;   // upper triangular R, with R^T * R the damped Hessian in that order
};

}  // namespace lathe
