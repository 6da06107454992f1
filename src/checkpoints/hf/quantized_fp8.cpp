// E4M3 codes, with a scale for the tensor, for each row, or for each block.
#include <fmt/ranges.h>

#include <cstring>

#include "checkpoints/hf/quantized.h"
#include "quant/block_format.h"
#include "quant/fp8.h"

namespace lathe {

StoredTensor join_fp8(NamedTensors& tensors, const std::string& name, const QuantizationConfig& config) {
  QuantizedLayer layer(tensors, name);
  const StoredTensor codes = layer.take(name, "F8_E4M3");
  // Despite its name, the first multiplies too.
  const StoredTensor scales =
      layer.take(name + (layer.has(name + "_scale_inv") ? "_scale_inv" : "_scale"), nullptr);
  if (codes.shape.size() != 2 && codes.shape.size() != 3)
    layer.refuse("it is not a matrix or a stack of them");
  const int64_t out = codes.shape.end()[-2], in = codes.shape.back(), matrices = codes.size() / (out * in);
  const int64_t each = scales.size() == 1 ? 1 : scales.size() / matrices,
                across = scales.shape.size() == codes.shape.size() ? scales.shape.back() : 1;
  if (scales.size() > 1 && (scales.size() % matrices != 0 || each % across != 0))
    layer.refuse(fmt::format("its scales have the shape {}", scales.shape));
  const QuantizationConfig::Group group = layer.group_of(config, out, in, {each / across, across});

  // Where a scale changes within 32 columns, the products are held instead.
  const BlockFormat& blocks = block_format(BlockType::fp8);
  const bool fits = in % blocks.width == 0 && (across == 1 || group.cols % blocks.width == 0);
  const BlockFormat& format = fits ? blocks : block_format(DType::f32);
  const int64_t width = format.width, bytes = format.bytes;
  return layer.view(format, codes.shape, [=](int64_t first, int64_t count, char* to) {
    for (int64_t line = first; line < first + count; ++line) {
      const int64_t start = scales.size() == 1 ? 0 : line / out * each + line % out / group.rows * across;
      for (int64_t col = 0; col < in; col += width, to += bytes) {
        const char* from = &codes.bytes[line * in + col];
        float value = value_at(scales, start + col / group.cols);
        if (fits) std::memcpy(to + sizeof value, from, width);
        if (!fits) value *= fp8_to_float(DType::e4m3, *from);
        std::memcpy(to, &value, sizeof value);
      }
    }
  });
}

}  // namespace lathe
