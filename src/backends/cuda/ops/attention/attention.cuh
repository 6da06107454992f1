#pragma once

#include <bit>

#include "backends/cuda/common/tiles.cuh"
#include "backends/cuda/ops/attention/wide_attention.cuh"

// Our own attention, after FlashAttention-2, which goes tile by tile and never holds all the scores. For GQA,
// the query heads that share a KV head are packed together: a sequence's queries are numbered token * group +
// head in the group. That fills a tile even when each sequence brings one token.
namespace lathe::cuda {

constexpr float kLog2E = 1.44269504f;

// An SM of sm_86, sm_89 or sm_120 has 100 KiB of shared memory, and keeps 1 KiB of it for each block. Static
// arrays may take 2 KiB.
constexpr int kSharedBytesOfOneBlock = 97 << 10, kSharedBytesOfTwoBlocks = 49 << 10;

// Heads are padded with zeros to kWidth. A tile holds 16 KiB at most, so that five fit the smallest GPUs.
// Only the general kernels have dropout and shared prompts, since the others have no register to spare.
template <class Type, int kPaddedWidth, bool kIsGeneral>
struct Tiling {
  using T = Type;
  static constexpr int kWidth = kPaddedWidth;
  static constexpr bool kGeneral = kIsGeneral;
  static constexpr int kRows = std::min<int>(kPageTokens, (16 << 10) / (kWidth * sizeof(T)));
  static constexpr int kThreads = kRows / kWarpRows * kWarp;
  static constexpr bool kTensorCores = sizeof(T) == 2;

  using Vectors = Tile<T, kWidth>;
  using Scores = Tile<T, kRows>;

  // What multiply_scores() needs.
  static constexpr int kStagingBytes = kTensorCores ? 0 : Scores::bytes(kRows);

  template <int kPitch, class Source>
  __device__ static void fill(Tile<T, kWidth, kPitch> tile, const Source& source, int width) {
    tile.template fill<kRows, kThreads>(source, 0, width);
  }

  // sums += scores * b. In f32 the scores go through the shared memory at `staging`.
  template <int kCols, int kPitch>
  __device__ static void multiply_scores(Accumulator<kCols>& sums, const Accumulator<kRows>& scores,
                                         Tile<T, kWidth, kPitch> b, std::byte* staging) {
    if constexpr (kTensorCores) {
      warp_matmul<kRows, Major::k, Major::mn>(sums, Fragments<T, kRows>(scores), b);
    } else {
      const Scores staged = Scores::take(staging, kRows).from(warp_index() * kWarpRows);
      scores.stage(staged);
      warp_matmul<kRows, Major::k, Major::mn>(sums, staged, b);
    }
  }
};

template <class Function>
void with_tiling(DType dtype, const AttentionOp& op, const Tensor& prompts, Function f) {
  require_at_most(op.heads.width, kWidestTiledHead, "columns in a head");
  const auto with_width = [&]<class T, bool kGeneral>(T, std::bool_constant<kGeneral>) {
    if (op.heads.width <= 64) return f(Tiling<T, 64, kGeneral>{});
    if (op.heads.width <= 128) return f(Tiling<T, 128, kGeneral>{});
    f(Tiling<T, 256, kGeneral>{});
  };
  with_type(dtype, [&]<class T>(T type) {
    // Beside f32's scalar products, a mask that drops nothing costs too little to be worth more kernels.
    if constexpr (sizeof(T) == 2) {
      if (!op.dropout && !prompts) return with_width(type, std::false_type{});
    }
    with_width(type, std::true_type{});
  });
}

// Divides any int that is not negative with a multiplication and a shift (Granlund and Montgomery).
struct Divisor {
  int value, shift;
  uint32_t multiplier;

  explicit Divisor(int64_t divisor)
      : value(static_cast<int>(divisor)),
        shift(31 + static_cast<int>(std::bit_width(static_cast<uint32_t>(divisor - 1)))),
        multiplier(static_cast<uint32_t>(((uint64_t{1} << shift) + value - 1) / value)) {}

  __device__ int divide(int n) const {
    return static_cast<int>(uint64_t{static_cast<uint32_t>(n)} * multiplier >> shift);
  }
};

// A source for Tile::fill(): a sequence's packed queries from number `first` on, of which `count` exist.
template <class T>
struct QueryRows {
  const T* origin;  // query 0
  int64_t stride;
  Divisor group;
  int width, first, count;

  __device__ bool aligned() const { return is_aligned(origin) && (stride | width) % (16 / sizeof(T)) == 0; }
  __device__ bool has(int row) const { return first + row < count; }
  __device__ const T* at(int row) const {
    const int token = group.divide(first + row);
    return origin + token * stride + (first + row - token * group.value) * width;
  }
  __device__ QueryRows from(int row, int col) const {
    return {origin + col, stride, group, width, first + row, count};
  }
};

// A source for Tile::fill() that leaves a shared prompt: `gap` elements more lie before row `split`.
template <class T>
struct SplitRows {
  StridedRows<T> rows;
  int split;
  int64_t gap;

  __device__ bool aligned() const { return rows.aligned(); }
  __device__ bool has(int row) const { return rows.has(row); }
  __device__ const T* at(int row) const { return rows.at(row) + (row >= split ? gap : 0); }
  __device__ SplitRows from(int row, int col) const { return {rows.from(row, col), split - row, gap}; }
};

// Only the device knows the sequences' lengths. So sequence s starts at tile offsets[s] * per_token /
// tile_rows + s. That gives it enough tiles, and at most one too many.
inline int64_t tile_count(const Tensor& qkv, const Tensor& offsets, int64_t per_token, int64_t tile_rows) {
  return qkv.rows == 0 ? 0 : qkv.rows * per_token / tile_rows + offsets.rows - 1;
}

// A packed batch of variable-length sequences, and the tile of it that this block owns. blockIdx.y is the KV
// head.
template <class T>
struct VarlenBatch {
  AttentionOp op;
  View<T> qkv;
  View<int32_t> offsets, prompts;
  View<uint32_t> row_keys;
  int sequences, group, width;
  Divisor by_group;
  uint32_t window;  // INT32_MAX for none

  VarlenBatch(const AttentionOp& op, const Tensor& qkv, const Tensor& offsets, const Tensor& prompts,
              const Tensor& row_keys)
      : op(op),
        qkv(qkv),
        offsets(offsets),
        prompts(prompts),
        row_keys(row_keys),
        sequences(static_cast<int>(offsets.rows) - 1),
        group(static_cast<int>(op.heads.group())),
        width(static_cast<int>(op.heads.width)),
        by_group(group),
        window(op.window > 0 && op.window < INT32_MAX ? op.window : INT32_MAX) {}

  struct TileLocation {
    int sequence, first_row, length;
    int first;  // the tile's first query or key; past the end for a tile too many
    SharedPrompt prompt;
  };

  template <class Shape>
  __device__ TileLocation locate(int tile, int per_token) const {
    constexpr int kRows = Shape::kRows;
    const auto start = [&](int s) { return offsets[s] * per_token / kRows + s; };
    const int s = last_at_or_before(tile, sequences, start);
    return {s, offsets[s], offsets[s + 1] - offsets[s], (tile - start(s)) * kRows,
            Shape::kGeneral ? SharedPrompt::of(offsets, prompts, s) : SharedPrompt{}};
  }

  // Of a row of `sequence` or of one of its continuations, counted from the start of `sequence`.
  __device__ int position_in(int sequence, int64_t row) const {
    int own = sequence;
#pragma unroll 1
    while (row >= offsets[own + 1]) ++own;
    return static_cast<int>(row) - offsets[own] +
           (own > sequence ? offsets[sequence + 1] - offsets[sequence] : 0);
  }

  struct Query {
    bool exists;
    int token, head;
    int64_t row;
  };

  __device__ Query query(const TileLocation& location, int number) const {
    const int token = by_group.divide(number);
    return {token < location.length, token, static_cast<int>(blockIdx.y) * group + number - token * group,
            location.first_row + token};
  }

  __device__ DropoutMask mask(const Query& q) const {
    return op.dropout && q.exists ? op.dropout.mask(row_keys[q.row], q.head) : DropoutMask{};
  }

  // A later key wraps around to 2^31 or more.
  __device__ bool sees(int position, int key) const { return static_cast<uint32_t>(position - key) < window; }

  // Whether every query from one position to another sees all `count` keys, so that the tile needs no mask.
  __device__ bool is_interior(int first_position, int last_position, int first_key, int count) const {
    return sees(first_position, first_key + count - 1) && sees(last_position, first_key);
  }

  // In qkv, or in a matrix like y.
  __device__ QueryRows<T> queries(View<T> matrix, const TileLocation& location, int first) const {
    return {matrix.at(location.first_row, static_cast<int>(blockIdx.y) * group * width),
            matrix.stride,
            by_group,
            width,
            first,
            location.length * group};
  }

  // From position `first` on. The rows are right only up to the end of a shared prompt; see fill_keys().
  __device__ StridedRows<T> keys(const TileLocation& location, int first) const {
    return {qkv.at(location.prompt.row_of(first, location.first_row), op.heads.key_column(blockIdx.y)),
            static_cast<uint32_t>(qkv.stride), 0, location.prompt.length + location.length - first};
  }

  __device__ StridedRows<T> values(const TileLocation& location, int first) const {
    return keys(location, first).from(0, static_cast<int>(op.heads.key_value_width()));
  }

  // Fills a tile with the keys or values `rows`, which start at position `first`.
  template <class Shape, class Vectors>
  __device__ void fill_keys(Vectors tile, const StridedRows<T>& rows, const TileLocation& location,
                            int first) const {
    if constexpr (Shape::kGeneral) {
      const SharedPrompt& prompt = location.prompt;
      const int split = prompt.length - first;
      const int64_t gap = (location.first_row - prompt.row - prompt.length) * qkv.stride;
      if (split > 0 && split < Shape::kRows) return Shape::fill(tile, SplitRows<T>{rows, split, gap}, width);
    }
    Shape::fill(tile, rows, width);
  }
};

}  // namespace lathe::cuda
