#include <algorithm>
#include <array>
#include <utility>

#include "backends/cpu/ops/kernels.h"
#include "backends/cpu/ops/row_sums.h"

namespace lathe::cpu {
namespace {

// A tile is some rows of one sequence, and this many channels: long enough for the hardware to prefetch, and
// short enough that the weights and the rows under them stay in L1.
constexpr int64_t kTileChannels = 512;
// A tile's own rows, and those on both sides that it reads.
constexpr int64_t kMostTileRows = kChunkRows + 2 * kMostTaps;
static_assert(kChunkRows >= kMostTaps, "only a sequence's first tile may read its state");

class ConvTile {
 public:
  // For the channels from `channel` on.
  ConvTile(Context& c, int thread, const CausalConvOp& op, const Tensor& x, const Tensor& weight,
           const Tensor& bias, int64_t channel)
      : width(std::min(kTileChannels, op.channels - channel)),
        simd_(c.simd),
        op_(op),
        x_(x.col_range(channel, x.cols - channel)),
        bias_(bias ? bias.row(0) + channel : nullptr),
        next_(c.scratch(thread, 3 * kMostTileRows * kTileChannels)) {
    float* transposed = take(op.taps);
    simd_.transpose(weight.row(0) + channel * op.taps, op.taps, width, op.taps, transposed, kTileChannels);
    for (int64_t k = 0; k < op.taps; ++k) weights[k] = transposed + k * kTileChannels;
    zeros = std::fill_n(take(1), width, 0.0f) - width;
    rows_start_ = next_;
  }

  // Finds u for rows [first - taps + 1, end) of a sequence that starts at `begin`, from `state` or from
  // zeros. It takes back the scratch rows that were handed out.
  void load_inputs(int64_t begin, int64_t first, int64_t end, const float* state) {
    next_ = rows_start_;
    for (int64_t row = first - op_.taps + 1, i = 0; row < end; ++row, ++i) {
      inputs[i] = row >= begin ? input(row, op_.gated ? take(1) : nullptr)
                  : state      ? state + (row - begin + op_.taps - 1) * op_.channels
                               : zeros;
    }
  }

  // u of a row. If it has to be computed, that is into `spare`.
  const float* input(int64_t row, float* spare) const {
    if (!op_.gated) return x_.row(row);
    multiply(x_.row(row), x_.row(row) + 2 * op_.channels, spare);
    return spare;
  }
  const float* gate(int64_t row) const { return op_.gated ? x_.row(row) + op_.channels : nullptr; }
  // z of row `first` + i.
  void convolve(int64_t i, float* z) const {
    simd_.sum_products(weights.data(), &inputs[i], op_.taps, bias_, width, z);
  }
  void multiply(const float* a, const float* b, float* y) const {
    simd_.sum_products(&a, &b, 1, nullptr, width, y);
  }
  float* take(int64_t rows) { return std::exchange(next_, next_ + rows * kTileChannels); }

  const int64_t width;
  const float* zeros;
  std::array<const float*, kMostTaps> weights;
  std::array<const float*, kMostTileRows> inputs;

 private:
  const VectorKernels& simd_;
  const CausalConvOp& op_;
  const Tensor x_;
  const float* bias_;
  float *next_, *rows_start_;
};

// The gradients of rows [first, end) of the sequence [begin, limit), in the tile's channels. d_weight and
// d_bias may be null.
void conv_tile_backward(ConvTile& tile, const VectorKernels& simd, const CausalConvOp& op,
                        const Args<CausalConvBackwardOp>& t, int64_t channel, int64_t begin, int64_t first,
                        int64_t end, int64_t limit, float* d_weight, float* d_bias) {
  // The gradient of a row's u needs dz of the taps - 1 rows after it.
  const int64_t reach = std::min(end + op.taps - 1, limit), rows = end - first;
  tile.load_inputs(begin, first, reach, nullptr);
  float *spare = tile.take(1), *unwanted = tile.take(1);
  std::array<const float*, kMostTileRows> dz;
  dz.fill(tile.zeros);
  for (int64_t row = first; row < reach; ++row) {
    const float* dy = dz[row - first] = t.dy.row(row) + channel;
    if (!op.silu && !op.gated) continue;
    float *own = tile.take(1),
          *d_gate = op.gated && row < end ? t.dx.row(row) + op.channels + channel : unwanted;
    tile.convolve(row - first, spare);
    if (op.silu) {
      simd.activate_backward(Activation::silu, spare, tile.gate(row), dy, tile.width, own,
                             op.gated ? d_gate : nullptr);
    } else {
      tile.multiply(dy, spare, d_gate);
      tile.multiply(dy, tile.gate(row), own);
    }
    dz[row - first] = own;
  }

  std::array<const float*, kMostTaps> reversed;
  std::reverse_copy(tile.weights.begin(), tile.weights.begin() + op.taps, reversed.begin());
  for (int64_t row = first; row < end; ++row) {
    float* dx = t.dx.row(row) + channel;
    simd.sum_products(reversed.data(), &dz[row - first], op.taps, nullptr, tile.width, op.gated ? spare : dx);
    if (op.gated) {
      tile.multiply(spare, t.x.row(row) + channel + 2 * op.channels, dx);
      tile.multiply(spare, t.x.row(row) + channel, dx + 2 * op.channels);
    }
    if (d_bias) simd.add(d_bias + channel, dz[row - first], tile.width, d_bias + channel);
  }
  for (int64_t k = 0; k < op.taps && d_weight; ++k) {
    simd.sum_products(dz.data(), &tile.inputs[k], rows, nullptr, tile.width, spare);
    for (int64_t j = 0; j < tile.width; ++j) d_weight[(channel + j) * op.taps + k] += spare[j];
  }
}

}  // namespace

void run(const CausalConvOp& op, const Args<CausalConvOp>& t, Context& c) {
  std::vector<std::pair<int64_t, int64_t>> starts;  // a sequence, and the first row of a tile
  for (int64_t s = 0; s + 1 < t.offsets.rows; ++s) {
    for (int64_t row = index_at(t.offsets, s); row < index_at(t.offsets, s + 1); row += kChunkRows)
      starts.emplace_back(s, row);
  }
  const int64_t across = ceil_div(op.channels, kTileChannels);
  c.for_ranges(std::ssize(starts) * across, 1, [&](int64_t task, int64_t, int thread) {
    const auto [s, first] = starts[task / across];
    const int64_t channel = task % across * kTileChannels;
    const int64_t begin = index_at(t.offsets, s), limit = index_at(t.offsets, s + 1),
                  end = std::min(first + kChunkRows, limit);
    float* state = t.state && first == begin ? t.state.row(index_at(t.slots, s)) + channel : nullptr;
    ConvTile tile(c, thread, op, t.x, t.weight, t.bias, channel);
    tile.load_inputs(begin, first, end, state && index_at(t.positions, begin) > 0 ? state : nullptr);
    for (int64_t row = first; row < end; ++row) {
      float* y = t.y.row(row) + channel;
      tile.convolve(row - first, y);
      if (op.silu) {
        c.simd.activate(Activation::silu, y, tile.gate(row), tile.width, y);
      } else if (op.gated) {
        tile.multiply(y, tile.gate(row), y);
      }
    }
    // In rising order, because after few tokens the state's later rows move to its earlier ones.
    for (int64_t row = limit - op.taps + 1; state && row < limit; ++row, state += op.channels) {
      const float* kept = row < begin ? tile.inputs[row - begin + op.taps - 1] : tile.input(row, state);
      if (kept != state) std::copy_n(kept, tile.width, state);
    }
  });
}

int64_t workspace(const CausalConvBackwardOp&, const Args<CausalConvBackwardOp>& t, const VectorKernels&) {
  return partial_bytes(t.x.rows, t.d_weight, t.d_bias);
}

void run(const CausalConvBackwardOp& backward, const Args<CausalConvBackwardOp>& t, Context& c) {
  const CausalConvOp& op = backward.forward;
  const int32_t* offsets = t.offsets.row<int32_t>(0);
  const auto chunk = [&](int64_t first, int64_t end, float* d_weight, float* d_bias, int thread) {
    for (int64_t channel = 0; channel < op.channels; channel += kTileChannels) {
      ConvTile tile(c, thread, op, t.x, t.weight, t.bias, channel);
      for (int64_t row = first; row < end;) {
        const int32_t* limit = std::upper_bound(offsets, offsets + t.offsets.rows, row);
        const int64_t stop = std::min<int64_t>(end, *limit);
        conv_tile_backward(tile, c.simd, op, t, channel, limit[-1], row, stop, *limit, d_weight, d_bias);
        row = stop;
      }
    }
  };
  for_chunks_with_sums(c, c.workspace, t.x.rows, t.d_weight, t.d_bias, chunk);
}

}  // namespace lathe::cpu
