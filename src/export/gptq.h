#pragma once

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

  // Moves each value of `weight`, which is f32, to a code times the scale that plain rounding to `type` gives
  // its block, and then to the nearest value of `stored`. Each block keeps a code at the end of the range, so
  // that quantizing the result finds this grid again.
  void round(const Tensor& weight, DType type, DType stored) const;

 private:
  bool factor(const std::vector<float>& hessian, float damping);
  void round_rows(const Tensor& weight, DType type, DType stored) const;
  Tensor factor_view() const;

  Backend& host_;
  ThreadPool& threads_;
  std::vector<int32_t> order_;  // the columns, by rising size of their inputs; the last is rounded first
  std::vector<float> factor_;   // upper triangular R, with R^T * R the damped Hessian in that order
};

}  // namespace lathe
