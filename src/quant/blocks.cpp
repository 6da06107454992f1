#include "quant/blocks.h"

namespace lathe {
namespace {

template <DType kType>
void encode_blocks(const BlockMatrix& matrix, int64_t row, const float* values) {
  for (int64_t block = 0; block < matrix.row_blocks; ++block, values += kBlockWidth) {
    matrix.scale(row, block) = float_to_f16(choose_scale<kType>(values));
    encode_block<kType>(values, f16_to_float(matrix.scale(row, block)), matrix.codes(row, block));
  }
}

}  // namespace

void encode_row(const BlockMatrix& matrix, int64_t row, const float* values) {
  if (matrix.type == DType::int8) return encode_blocks<DType::int8>(matrix, row, values);
  encode_blocks<DType::int4>(matrix, row, values);
}

void decode_row(const BlockMatrix& matrix, int64_t row, float* values) {
  for (int64_t block = 0; block < matrix.row_blocks; ++block, values += kBlockWidth) {
    const float scale = f16_to_float(matrix.scale(row, block));
    const uint8_t* codes = matrix.codes(row, block);
    for (int i = 0; i < kBlockWidth; ++i)
      values[i] = scale * static_cast<float>(code_at(matrix.type, codes, i));
  }
}

}  // namespace lathe
