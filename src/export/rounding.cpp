#include "export/rounding.h"

#include <algorithm>
#include <cmath>

#include "ops/parameters/derive.h"
#include "quant/blocks.h"
#include "quant/encode/encoder.h"

namespace lathe {
namespace {

// The values that each weight may take.
class PlainGrid {
 public:
  PlainGrid(const Tensor& weight, DType type, Backend& host)
      : type_(type), rows_(weight.rows), blocks_(weight.size() / kBlockWidth) {
    std::vector<uint16_t> memory(plain_bytes(weight.rows, weight.cols, type) / 2);
    const Tensor rounded = Tensor::dense(memory.data(), weight.rows, weight.cols, type);
    host.run(DeriveOp{}, {weight, rounded});
    const BlockMatrix matrix(rounded);
    for (int64_t row = 0; row < rows_; ++row) {
      for (int64_t block = 0; block < matrix.row_blocks; ++block) {
        const float* values = weight.row(row) + block * kBlockWidth;
        int anchor = 0;
        for (int i = 1; i < kBlockWidth; ++i)
          anchor = std::abs(values[i]) > std::abs(values[anchor]) ? i : anchor;
        blocks_[block * rows_ + row] = {
            f16_to_float(matrix.scale(row, block)), static_cast<int16_t>(anchor),
            static_cast<int16_t>(code_at(type, matrix.codes(row, block), anchor))};
      }
    }
  }

  float nearest(int64_t row, int64_t col, float value) const {
    const GridBlock& block = blocks_[col / kBlockWidth * rows_ + row];
    const bool int8 = type_ == DType::int8;
    float lowest = int8 ? -127 : -8, highest = int8 ? 127 : 7;
    if (col % kBlockWidth == block.anchor) {
      const bool either = !int8 && block.anchor_code <= -7;  // int4's encoder tries the extreme at both
      lowest = either ? -8 : static_cast<float>(block.anchor_code);
      highest = either ? -7 : lowest;
    }
    return block.scale * nearest_integer(value * inverse_or_zero(block.scale), lowest, highest);
  }

 private:
  struct GridBlock {
    float scale;
    int16_t anchor, anchor_code;  // the column of the largest magnitude, and its code in plain rounding
  };

  DType type_;
  int64_t rows_;
  std::vector<GridBlock> blocks_;  // [block, row]
};

}  // namespace

void round_on_plain_grid(const Gptq& gptq, const Tensor& weight, DType type, DType stored, Backend& host) {
  for (int64_t first = 0; first < weight.rows; first += Gptq::kRowsAtOnce) {
    const Tensor rows = weight.row_range(first, std::min(Gptq::kRowsAtOnce, weight.rows - first));
    const auto store = [&] {
      for (float& value : std::span(rows.row(0), rows.size())) value = round_to(stored, value);
    };
    store();  // a block's extreme has to survive being stored, since the scale is found again from it
    const PlainGrid grid(rows, type, host);
    gptq.round(rows, [&](int64_t row, int64_t col, float value) { return grid.nearest(row, col, value); });
    store();
  }
}

std::string round_to_blocks(const Gptq& gptq, const Tensor& weight, const BlockFormat& format,
                            std::span<const int64_t> places, ThreadPool& threads) {
  const BlockEncoder& encoder = encoder_of(format.type);
  const int64_t cols = weight.cols, row_bytes = format.row_bytes(cols), groups = cols / encoder.group;
  const auto in_file_order = [&](const float* values) {
    std::vector<float> ordered(cols);
    for (int64_t col = 0; col < cols; ++col) ordered[places[col]] = values[col];
    return ordered;
  };
  const std::vector<float> importance = in_file_order(gptq.importance().data());
  std::string blocks(weight.rows * row_bytes, '\0');
  for (int64_t first = 0; first < weight.rows; first += Gptq::kRowsAtOnce) {
    const Tensor rows = weight.row_range(first, std::min(Gptq::kRowsAtOnce, weight.rows - first));
    const auto blocks_of = [&](int64_t row) {
      return reinterpret_cast<uint8_t*>(&blocks[(first + row) * row_bytes]);
    };
    std::vector<Grid> grids(groups * rows.rows);  // [group, row]
    threads.for_each(rows.rows, [&](int64_t row, int) {
      encoder.fit_scales(in_file_order(rows.row(row)).data(), importance.data(), cols, blocks_of(row));
      for (int64_t col = 0; col < cols; col += encoder.group) {
        grids[col / encoder.group * rows.rows + row] = encoder.grid(
            blocks_of(row) + col / encoder.width * encoder.bytes, static_cast<int>(col % encoder.width));
      }
    });
    gptq.round(rows, [&](int64_t row, int64_t col, float value) {
      const Grid& grid = grids[places[col] / encoder.group * rows.rows + row];
      return grid.weight_of(encoder.levels.at(encoder.levels.nearest(grid.level_of(value))));
    });
    threads.for_each(rows.rows, [&](int64_t row, int) {
      encoder.round(in_file_order(rows.row(row)).data(), cols, blocks_of(row));
    });
  }
  return blocks;
}

}  // namespace lathe
