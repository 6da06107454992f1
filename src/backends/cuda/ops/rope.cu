#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/ops/fp8.cuh"
#include "backends/cuda/ops/kernels.h"

namespace lathe::cuda {
namespace {

// They are passed as a kernel parameter, so they need no device memory of their own.
struct Frequencies {
  static constexpr int kMax = 256;

  double values[kMax];
  int count;
};

// A block for each token. With a `short_length`, it writes only the rows of the sequences that are longer.
__global__ void rope_table_kernel(const __grid_constant__ Frequencies frequencies, float scale,
                                  int64_t short_length, View<int32_t> positions, View<float> table) {
  pdl_release_and_wait();
  const int j = thread_index();
  if (j >= frequencies.count) return;
  if (short_length > 0) {
    const int64_t telling = RopeTableOp::telling_row(blockIdx.x, positions[blockIdx.x], short_length);
    if (telling < 0 || telling >= gridDim.x || positions[telling] != short_length) return;
  }
  double sine, cosine;
  sincos(positions[blockIdx.x] * frequencies.values[j], &sine, &cosine);
  *table.at(blockIdx.x, j) = static_cast<float>(scale * cosine);
  *table.at(blockIdx.x, frequencies.count + j) = static_cast<float>(scale * sine);
}

// The rows of `packs` are the first halves of the rotated parts of all heads of all tokens.
template <class T>
__global__ void rope_kernel(Packs packs, uint32_t heads, int64_t width, float direction, View<T> x,
                            View<float> table, View<T> y) {
  pdl_release_and_wait();
  const Packs::Position p = packs.mine();
  if (p.count == 0) return;
  const int64_t half = packs.cols, row = static_cast<uint32_t>(p.row) / heads;
  const int64_t col = (p.row - row * heads) * width + p.col;
  const Pack<T> first = load_pack(x.at(row, col), p.count),
                second = load_pack(x.at(row, col + half), p.count);
  const Floats cosine = load(table.at(row, p.col), p.count),
               sine = load(table.at(row, half + p.col), p.count);
  Floats a = first.widened(), b = second.widened();
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    const float rotated = a[i] * cosine[i] - b[i] * sine[i] * direction;
    b[i] = b[i] * cosine[i] + a[i] * sine[i] * direction;
    a[i] = rotated;
  }
  store(y.at(row, col), p.count, a);
  store(y.at(row, col + half), p.count, b);
}

// A source for fp8.cuh.
struct Rotated {
  static constexpr int kMaxParts = 1;

  int half, first_value;
  float direction;
  View<Bf16> x;
  View<float> table;

  __device__ void get(int64_t row, int col, Floats (&y)[1]) const {
    const bool rotated = col < first_value, is_first = col / half % 2 == 0;
    const Pack<Bf16> own = load_aligned(x.at(row, col)),
                     partner = load_aligned(x.at(row, !rotated   ? col
                                                      : is_first ? col + half
                                                                 : col - half));
    const Floats cosine = load_aligned(table.at(row, col % half)).widened(),
                 sine = load_aligned(table.at(row, half + col % half)).widened();
    const Floats other = partner.widened();
    y[0] = own.widened();
#pragma unroll
    for (int i = 0; i < kPack; ++i)
      y[0][i] =
          rotated ? y[0][i] * cosine[i] + other[i] * sine[i] * (is_first ? -direction : direction) : y[0][i];
  }
};

}  // namespace

void run(const RopeTableOp& op, const Args<RopeTableOp>& t, Context& c) {
  require_at_most(2 * std::ssize(op.frequencies), 2 * Frequencies::kMax, "columns in a head");
  const auto write = [&](const std::vector<double>& values, int64_t short_length) {
    Frequencies frequencies{.values = {}, .count = static_cast<int>(values.size())};
    std::copy(values.begin(), values.end(), frequencies.values);
    const Grid grid{.x = t.table.rows, .threads = static_cast<int>(round_up(frequencies.count, kWarp))};
    launch(c, rope_table_kernel, grid.with_pdl(), frequencies, op.scale, short_length, t.positions, t.table);
  };
  write(op.frequencies, 0);
  if (!op.long_frequencies.empty()) write(op.long_frequencies, op.short_length);
}

void run(const RopeOp& op, const Args<RopeOp>& t, Context& c) {
  const int64_t heads = op.heads.query + op.heads.key_value;
  const int64_t first = t.table.cols < op.heads.width ? 0 : op.heads.value_column(0),
                copied = t.y.cols - first;
  copy_matrix(t.qkv.col_range(first, copied), t.y.col_range(first, copied), c);
  const Packs packs(t.y.rows * heads, t.table.cols / 2);
  with_type(t.y.dtype, [&]<class T>(T) {
    launch(c, rope_kernel<T>, packs.grid().with_pdl(), packs, heads, op.heads.width,
           op.inverse ? -1.0f : 1.0f, t.qkv, t.table, t.y);
  });
}

void run(const CastingOp<RopeOp>& op, const Args<CastingOp<RopeOp>>& t, Context& c) {
  const Heads& heads = op.producer.heads;
  const Args<RopeOp>& p = t.producer;
  // A source cannot be stored in place, since another thread still needs the partner.
  if (op.keeps_result || heads.width % (2 * kPack) != 0 || p.table.cols < heads.width) {
    run(op.producer, p, c);
    return run(Fp8CastOp{}, {p.y, t.y}, c);
  }
  const Rotated source{static_cast<int>(heads.width / 2), static_cast<int>(heads.value_column(0)),
                       op.producer.inverse ? -1.0f : 1.0f, p.qkv, p.table};
  Caster(p.y, t.y, c).produce(source, p.y, false);
}

}  // namespace lathe::cuda
