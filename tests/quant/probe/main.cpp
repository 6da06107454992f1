// blocks_probe int8|int4 ROWS COLS: reads a matrix of f32, and writes it twice: as GGUF blocks, each a scale
// and its codes, and as the f32 values that Lathe takes those to mean.
// blocks_probe FORMAT: reads blocks of a format of the table, and writes its GGUF type and their f32 values.
#include <iostream>
#include <iterator>
#include <string>
#include <vector>

#include "quant/block_format.h"
#include "quant/blocks.h"

int main(int count, char** words) {
  using namespace lathe;
  const auto write = [](const void* data, int64_t bytes) {
    std::cout.write(static_cast<const char*>(data), bytes);
  };
  if (const BlockFormat* format = count == 2 ? find_block_format(words[1]) : nullptr) {
    const std::string blocks(std::istreambuf_iterator<char>(std::cin), {});
    std::vector<float> values(std::ssize(blocks) / format->bytes * format->width);
    format->unpack(blocks.data(), std::ssize(values), values.data());
    write(&format->gguf_type, 4);
    write(values.data(), std::ssize(values) * 4);
    return 0;
  }
  if (count != 4) return 2;
  const DType type = words[1] == name_of(DType::int8) ? DType::int8 : DType::int4;
  const int64_t rows = std::stol(words[2]), cols = std::stol(words[3]);

  std::vector<char> memory(plain_bytes(rows, cols, type));
  const BlockMatrix matrix(Tensor::dense(memory.data(), rows, cols, type));
  std::vector<float> values(cols);
  for (int64_t row = 0; row < rows; ++row) {
    if (!std::cin.read(reinterpret_cast<char*>(values.data()), cols * 4)) return 2;
    encode_row(matrix, row, values.data());
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t block = 0; block < matrix.row_blocks; ++block) {
      write(&matrix.scale(row, block), 2);
      write(matrix.codes(row, block), code_bytes(type));
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    decode_row(matrix, row, values.data());
    write(values.data(), cols * 4);
  }
}
