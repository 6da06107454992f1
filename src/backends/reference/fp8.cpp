#include <cmath>

#include "backends/reference/kernels.h"
#include "backends/reference/matrix.h"

namespace lathe::reference {
namespace {

struct Zeros {
  std::vector<float> values;
  Tensor tensor;

  explicit Zeros(const Tensor& like)
      : values(like.size() + 1), tensor(Tensor::dense(values.data(), like.rows, like.cols)) {}
};

Matrix decoded(const Tensor& codes, const Tensor& scale) {
  Matrix values(codes.rows, codes.cols);
  values.each([&](int64_t i, int64_t j) {
    values(i, j) = double{fp8_to_float(codes.dtype, codes.row<uint8_t>(i)[j])} * *scale.row(0);
  });
  return values;
}

}  // namespace

void run(const Fp8CastOp&, const Args<Fp8CastOp>& t) {
  const Matrix x = Matrix(t.x).rounded(DType::bf16);
  const DType format = format_of(t.y);
  double amax = 0;
  x.each([&](int64_t i, int64_t j) { amax = std::fmax(amax, std::abs(x(i, j))); });
  const Fp8Scale scale(format, static_cast<float>(amax));
  *t.y.scale.row(0) = scale.to_values;
  for (int64_t i = 0; i < round_up(x.rows, kFp8Multiple); ++i) {
    for (int64_t j = 0; j < x.cols; ++j) {
      const uint8_t code =
          i < x.rows ? float_to_fp8(format, static_cast<float>(x(i, j)) * scale.to_codes) : 0;
      if (t.y.cast && i < x.rows) t.y.cast.row<uint8_t>(i)[j] = code;
      if (t.y.transposed) t.y.transposed.row<uint8_t>(j)[i] = code;
    }
  }
}

// In both directions, the plain op on a weight of zeros gives everything but the large matmuls.
void run(const Fp8LinearOp& op, const Args<Fp8LinearOp>& t) {
  const Zeros no_x(t.x.cast), no_weight(t.linear.weight);
  Args<LinearOp> rest = t.linear;
  rest.weight = no_weight.tensor;
  if (!rest.x) rest.x = no_x.tensor;
  run(op.linear, rest);
  const Fp8<Tensor> weight = fp8_parts(t.linear.weight);
  (decoded(t.x.cast, t.x.scale) * decoded(weight.cast, weight.scale).transposed()).add_to(t.linear.y);
}

void run(const Fp8LinearBackwardOp& op, const Args<Fp8LinearBackwardOp>& t) {
  const int64_t rows = t.dy.cast.rows;
  const Zeros no_dy(t.dy.cast), no_weight(t.linear.weight);
  Args<LinearBackwardOp> rest = t.linear;
  rest.weight = no_weight.tensor;
  rest.d_weight = {};
  if (!rest.dy) rest.dy = no_dy.tensor;
  run(op.linear, rest);
  if (t.linear.dx) {
    const Fp8<Tensor> weight = fp8_parts(t.linear.weight);
    (decoded(t.dy.cast, t.dy.scale) * decoded(weight.transposed, weight.scale).transposed())
        .add_to(t.linear.dx);
  }
  if (t.linear.d_weight) {
    (decoded(filled_transpose(t.dy, rows), t.dy.scale) *
     decoded(filled_transpose(t.x, rows), t.x.scale).transposed())
        .add_to(t.linear.d_weight);
  }
}

}  // namespace lathe::reference
