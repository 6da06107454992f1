// With e the error of one row, the layer's output is off by |R * e|^2, and element k of R * e depends on e[k]
// and the later ones alone. So, from the last column back, each is rounded towards the value that makes its
// element zero. That is GPTQ's update, without the inverse of the Hessian.
#include "export/gptq.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "ops/nn/linear.h"

namespace lathe {
namespace {

// Columns that are worked through one by one. Everything between such panels is matmuls.
constexpr int64_t kPanel = 128;
// A thread's part of a panel is this wide, 32 KiB, and stays in L1.
constexpr int64_t kLanes = 64;
// Rows of the factor that one matmul updates. Fewer would waste less below the diagonal, but pack more
// often.
constexpr int64_t kStripRows = 768;

void multiply(Backend& host, const Args<LinearBackwardOp>& t) {
  std::vector<std::byte> workspace(
      host.workspace_bytes(LinearBackwardOp{}, as_list<LinearBackwardOp, Tensor>(t), {}));
  host.run(LinearBackwardOp{}, t, {workspace.data()});
}

void add_multiple(float* __restrict to, float factor, const float* __restrict from, int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i] += factor * from[i];
}

// Finishes row k of a panel's columns [begin, end), and takes it out of the rows below. The panel starts at
// the diagonal, and row k is already finished in the square there.
void eliminate(const Tensor& panel, int64_t k, int64_t begin, int64_t end) {
  float* row = panel.row(k);
  const float inverse = 1 / row[k];
  for (int64_t col = begin; col < end; ++col) row[col] *= inverse;
  for (int64_t i = k + 1; i < panel.rows; ++i)
    add_multiple(panel.row(i) + begin, -row[i], row + begin, end - begin);
}

// Cholesky's, in the upper triangle. False unless the matrix is positive definite.
bool factor_in_place(const Tensor& a, Backend& host, ThreadPool& threads) {
  std::vector<float> negated;
  for (int64_t first = 0; first < a.rows; first += kPanel) {
    const int64_t side = std::min(kPanel, a.rows - first), next = first + side, rest = a.rows - next;
    const Tensor panel = a.row_range(first, side).col_range(first, side + rest);
    for (int64_t k = 0; k < side; ++k) {
      float& pivot = panel.row(k)[k];
      if (!(pivot > 0)) return false;
      pivot = std::sqrt(pivot);
      eliminate(panel, k, k + 1, side);
    }
    negated.resize(side * rest);
    const Tensor minus = Tensor::dense(negated.data(), side, rest);
    threads.for_ranges(rest, kLanes, [&](int64_t begin, int64_t end, int) {
      for (int64_t k = 0; k < side; ++k) {
        eliminate(panel, k, side + begin, side + end);
        for (int64_t col = begin; col < end; ++col) minus.row(k)[col] = -panel.row(k)[side + col];
      }
    });
    for (int64_t top = 0; top < rest; top += kStripRows) {
      const int64_t rows = std::min(kStripRows, rest - top);
      multiply(host, {.x = panel.col_range(side + top, rest - top),
                      .dy = minus.col_range(top, rows),
                      .d_weight = a.row_range(next + top, rows).col_range(next + top, rest - top)});
    }
  }
  return true;
}

}  // namespace

Gptq::Gptq(const std::vector<float>& hessian, int64_t cols, const std::string& name, Backend& host,
           ThreadPool& threads)
    : host_(host), threads_(threads), order_(cols), factor_(cols * cols) {
  const auto diagonal = [&](int64_t col) { return hessian[col * (cols + 1)]; };
  double sum = 0;
  for (int64_t col = 0; col < cols; ++col) sum += diagonal(col);
  if (!std::isfinite(sum)) fail("the inputs of {} are not numbers. Check the model's weights.", name);
  std::iota(order_.begin(), order_.end(), 0);
  std::stable_sort(order_.begin(), order_.end(),
                   [&](int32_t a, int32_t b) { return diagonal(a) < diagonal(b); });
  const auto mean = static_cast<float>(sum / static_cast<double>(cols));
  // The first is the usual damping. Rounding errors can call for more.
  for (const float share : {0.01f, 0.1f, 1.0f}) {
    if (factor(hessian, mean > 0 ? share * mean : 1)) return;
  }
  fail("the inputs of {} cannot be factored. Try --dtype f32.", name);
}

Tensor Gptq::factor_view() const {
  return Tensor::dense(const_cast<float*>(factor_.data()), std::ssize(order_), std::ssize(order_));
}

bool Gptq::factor(const std::vector<float>& hessian, float damping) {
  const Tensor a = factor_view();
  threads_.for_each(a.rows, [&](int64_t row, int) {
    const float* from = &hessian[order_[row] * a.cols];
    for (int64_t col = row; col < a.cols; ++col) a.row(row)[col] = from[order_[col]];
    a.row(row)[row] += damping;
  });
  return factor_in_place(a, host_, threads_);
}

std::vector<float> Gptq::importance() const {
  const Tensor r = factor_view();
  std::vector<float> costs(r.rows);
  for (int64_t k = 0; k < r.rows; ++k) costs[order_[k]] = r.row(k)[k] * r.row(k)[k];
  return costs;
}

void Gptq::round(const Tensor& weight, const Nearest& nearest) const {
  const Tensor r = factor_view();
  // Both are transposed and in the factor's order, with a lane for each row of the weight.
  const int64_t stride = round_up(weight.rows, 32) + 16;
  std::vector<float> memory((weight.cols + kPanel) * stride);
  const Tensor errors{memory.data(), weight.cols, weight.rows, stride};
  const Tensor pull{errors.row(weight.cols), kPanel, weight.rows, stride};  // R * e, as far as e is known

  for (int64_t end = weight.cols; end > 0; end -= kPanel) {
    const int64_t first = std::max<int64_t>(end - kPanel, 0), later = weight.cols - end;
    if (later > 0) {
      multiply(host_, {.weight = errors.row_range(end, later),
                       .dy = r.row_range(first, end - first).col_range(end, later),
                       .dx = pull.row_range(0, end - first)});
    }
    threads_.for_ranges(weight.rows, kLanes, [&](int64_t top, int64_t bottom, int) {
      for (int64_t k = end; k-- > first;) {
        const float inverse = 1 / r.row(k)[k];
        for (int64_t row = top; row < bottom; ++row) {
          float& value = weight.row(row)[order_[k]];
          const float rounded = nearest(row, order_[k], value + pull.row(k - first)[row] * inverse);
          errors.row(k)[row] = value - rounded;
          value = rounded;
        }
        for (int64_t i = first; i < k; ++i)
          add_multiple(pull.row(i - first) + top, r.row(i)[k], errors.row(k) + top, bottom - top);
      }
    });
  }
}

}  // namespace lathe
