#include "export/gguf_tensors.h"

#include <cstring>

#include "core/error.h"
#include "core/random.h"
#include "ops/parameters/derive.h"
#include "quant/blocks.h"
#include "quant/encode/merge.h"

namespace lathe {

const StoredTensor* MatrixEncoder::base_of(const GgufMatrix& matrix) const {
  if (!base_) return nullptr;
  auto found = base_->find(matrix.name);
  // An adapter may have untied the head.
  if (found == base_->end() && matrix.name == "output.weight") found = base_->find("token_embd.weight");
  return found == base_->end() ? nullptr : &found->second;
}

const BlockFormat& MatrixEncoder::format_for(const GgufMatrix& matrix) const {
  if (const StoredTensor* base = base_of(matrix))
    return base->format ? *base->format : block_format(base->value_type());
  if (matrix.piece.format) return *matrix.piece.format;
  return block_format(matrix.parameter.quantized.value_or(dtype_.value_or(matrix.parameter.stored)));
}

GgufTensor MatrixEncoder::tensor_for(const GgufMatrix& matrix) {
  const BlockFormat& format = format_for(matrix);
  return {matrix.name, &format, matrix.shape, [this, matrix, &format]() -> const void* {
            if (format.type == BlockType::f32) return matrix.values().data;
            try {
              encode(matrix, format);
            } catch (const InputError& error) {
              fail_input("{}: {}", matrix.piece.name, error.what());
            }
            return bytes_.data();
          }};
}

void MatrixEncoder::encode(const GgufMatrix& matrix, const BlockFormat& format) {
  const Tensor values = matrix.values();  // which also has the calibrator round them
  const int64_t row_bytes = format.row_bytes(values.cols);
  bytes_.resize(values.rows * row_bytes);
  if (matrix.parameter.quantized) return encode_as_loaded(values, *matrix.parameter.quantized);
  if (const std::string* blocks = calibrator_ ? calibrator_->blocks_of(matrix.piece) : nullptr) {
    for (int64_t row = 0; row < matrix.piece.rows; ++row) {
      const int64_t place = matrix.place_of_row(row);
      if (place >= 0 && place < values.rows)
        std::memcpy(&bytes_[place * row_bytes], &(*blocks)[row * row_bytes], row_bytes);
    }
    return;
  }
  // An adapter may have added rows to a table, or dropped some.
  const StoredTensor* base = format.width > 1 ? base_of(matrix) : nullptr;
  std::string buffer;
  const std::string_view kept = base ? base->rows(0, base->row_count(), buffer).substr(0, bytes_.size()) : "";
  kept.copy(bytes_.data(), kept.size());
  const uint64_t key = hash_text(matrix.name);
  threads_.for_each(values.rows, [&](int64_t row, int) {
    char* blocks = &bytes_[row * row_bytes];
    if (row * row_bytes < std::ssize(kept)) {
      merge_into_blocks(format, values.row(row), values.cols, random_bits(key, row), blocks);
    } else {
      format.encode(values.row(row), nullptr, values.cols, blocks);
    }
  });
  if (base) base->release();
}

// int8 and int4 get the blocks that loading makes. In the file, each block's scale stands before its codes.
void MatrixEncoder::encode_as_loaded(const Tensor& values, DType type) {
  const int64_t block_bytes = block_format(type).bytes;
  constexpr int64_t kRowsAtOnce = 1024;
  std::vector<uint16_t> memory(plain_bytes(kRowsAtOnce, values.cols, type) / 2);
  char* to = bytes_.data();
  for (int64_t first = 0; first < values.rows; first += kRowsAtOnce) {
    const Tensor rows = values.row_range(first, std::min(kRowsAtOnce, values.rows - first));
    const Tensor plain = Tensor::dense(memory.data(), rows.rows, rows.cols, type);
    host_.run(DeriveOp{}, {rows, plain});
    const BlockMatrix matrix(plain);
    for (int64_t block = 0; block < rows.rows * matrix.row_blocks; ++block, to += block_bytes) {
      std::memcpy(to, &matrix.scale(0, block), 2);
      std::memcpy(to + 2, matrix.codes(0, block), code_bytes(type));
    }
  }
}

}  // namespace lathe
