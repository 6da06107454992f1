#pragma once

#include "backends/cuda/common/tiles.cuh"
#include "backends/cuda/ops/attention/cache.cuh"

// Our own flash attention, which goes tile by tile and never holds all the scores. For GQA, the query heads
// that share a KV head are packed together: a sequence's queries are numbered token * group + head in the
// group. That fills a tile even when each sequence brings one token.
namespace lathe::cuda {

constexpr float kLog2E = 1.44269504f;

// Heads are padded with zeros to kWidth. A tile holds 16 KiB at most, so that the five of backward fit the
// 99 KiB of the smallest GPUs.
template <class Type, int kPaddedWidth>
struct Tiling {
  using T = Type;
  static constexpr int kWidth = kPaddedWidth;
  static constexpr int kRows = std::min<int>(kPageTokens, (16 << 10) / (kWidth * sizeof(T)));
  static constexpr int kThreads = kRows / kWarpRows * kWarp;

  using Vectors = Tile<T, kWidth>;
  using Scores = Tile<T, kRows>;
};

template <class Function>
void with_tiling(DType dtype, int64_t width, Function f) {
  require_at_most(width, 256, "columns in a head");
  with_type(dtype, [&]<class T>(T) {
    if (width <= 64) return f(Tiling<T, 64>{});
    if (width <= 128) return f(Tiling<T, 128>{});
    f(Tiling<T, 256>{});
  });
}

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
  View<int32_t> offsets;
  View<uint32_t> row_keys;
  int sequences, group, width;

  VarlenBatch(const AttentionOp& op, const Tensor& qkv, const Tensor& offsets, const Tensor& row_keys)
      : op(op),
        qkv(qkv),
        offsets(offsets),
        row_keys(row_keys),
        sequences(static_cast<int>(offsets.rows) - 1),
        group(static_cast<int>(op.heads.group())),
        width(static_cast<int>(op.heads.width)) {}

  struct TileLocation {
    int sequence, first_row, length;
    int first;  // the tile's first query or key; past the end for a tile too many
  };

  __device__ TileLocation locate(int tile, int per_token, int tile_rows) const {
    const auto start = [&](int s) { return offsets[s] * per_token / tile_rows + s; };
    const int s = last_at_or_before(tile, sequences, start);
    return {s, offsets[s], offsets[s + 1] - offsets[s], (tile - start(s)) * tile_rows};
  }

  struct Query {
    bool exists;
    int token, head;
    int64_t row;
  };

  __device__ Query query(const TileLocation& location, int number) const {
    const int token = number / group;
    return {token < location.length, token, static_cast<int>(blockIdx.y) * group + number % group,
            location.first_row + token};
  }

  __device__ DropoutMask mask(const Query& q) const {
    return op.dropout && q.exists ? op.dropout.mask(row_keys[q.row], q.head) : DropoutMask{};
  }

  __device__ bool sees(int position, int key) const {
    return key <= position && (op.window == 0 || position - key < op.window);
  }

  // Sources for Tile::fill(): queries from `first` on, in qkv or in a matrix like y...
  __device__ auto queries(View<T> matrix, const TileLocation& location, int first) const {
    return [this, matrix, location, first](int i) {
      const Query q = query(location, first + i);
      return q.exists ? matrix.at(q.row, q.head * width) : nullptr;
    };
  }

  // ...and rows that lie `stride` apart, of which [begin, end) exist.
  __device__ static auto rows(const T* first, int64_t stride, int begin, int end) {
    return [=](int i) { return i >= begin && i < end ? first + i * stride : nullptr; };
  }

  __device__ const T* keys(const TileLocation& location, int first) const {
    return qkv.at(location.first_row + first, op.heads.key_column(blockIdx.y));
  }
};

}  // namespace lathe::cuda
