// 4-bit codes, eight to an int32, with a scale and a zero point for each group of a row's columns.
#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "checkpoints/hf/quantized.h"
#include "quant/block_format.h"

namespace lathe {
namespace {

using Int4Method = QuantizationConfig::Method;
constexpr int64_t kInt4Block = 32;

//          codes          zero points        scales
// GPTQ     [in / 8, out]  [groups, out / 8]  [groups, out]  its first version stores the zero point less one
// AWQ      [in, out / 8]  [groups, out / 8]  [groups, out]  an int32 holds outputs 0, 2, 4, 6, 1, 3, 5, 7
// packed   [out, in / 8]  [out / 8, groups]  [out, groups]  without zero points, they are 8
struct Int4Matrix {
  Int4Method method;
  StoredTensor codes, zeros, scales;
  int64_t out = 0, in = 0, groups = 0;
  std::vector<int32_t> group_of, order;  // by column; and the columns, sorted by group

  static int nibble(const StoredTensor& words, int64_t word, int64_t place) {
    return static_cast<uint8_t>(words.bytes[4 * word + place / 2]) >> (place % 2 * 4) & 15;
  }
  int64_t place_of(int64_t row) const {
    return method == Int4Method::awq ? row % 2 * 4 + row % 8 / 2 : row % 8;
  }

  int code(int64_t row, int64_t col) const {
    if (method == Int4Method::awq) return nibble(codes, col * (out / 8) + row / 8, place_of(row));
    return nibble(codes, method == Int4Method::packed ? row * (in / 8) + col / 8 : col / 8 * out + row,
                  col % 8);
  }
  int zero(int64_t row, int64_t group) const {
    if (method == Int4Method::packed)
      return zeros.bytes.empty() ? 8 : nibble(zeros, row / 8 * groups + group, row % 8);
    const int stored = nibble(zeros, group * ceil_div(out, 8) + row / 8, place_of(row));
    return method == Int4Method::gptq ? (stored + 1) % 16 : stored;  // as GPTQModel stores 0
  }
  float scale(int64_t row, int64_t group) const {
    return value_at(scales, method == Int4Method::packed ? row * groups + group : group * out + row);
  }

  // Whether Q4_ZP holds it exactly: each block lies in one group, and has a scale in f16.
  bool fits_blocks() const {
    bool fits = in % kInt4Block == 0;
    for (int64_t j = 0; fits && j < in; ++j) fits = group_of[order[j]] == group_of[order[j - j % kInt4Block]];
    for (int64_t i = 0; fits && scales.dtype != DType::f16 && i < scales.size(); ++i)
      fits = round_to(DType::f16, value_at(scales, i)) == value_at(scales, i);
    return fits;
  }

  // Rows are the inner loop, because GPTQ and AWQ store neighbouring rows together.
  void make_blocks(int64_t first, int64_t count, char* to) const {
    constexpr int64_t kHalf = kInt4Block / 2, kBytes = 4 + kHalf;
    for (int64_t j = 0; j < in; j += kInt4Block) {
      const int64_t group = group_of[order[j]];
      for (int64_t row = first; row < first + count; ++row) {
        char* block = to + ((row - first) * in + j) / kInt4Block * kBytes;
        const uint16_t start[] = {float_to_f16(scale(row, group)),
                                  float_to_f16(static_cast<float>(zero(row, group)))};
        std::memcpy(block, start, sizeof start);
        for (int64_t i = 0; i < kHalf; ++i)
          block[4 + i] = static_cast<char>(code(row, order[j + i]) | code(row, order[j + i + kHalf]) << 4);
      }
    }
  }

  void make_floats(int64_t first, int64_t count, char* to) const {
    for (int64_t col = 0; col < in; ++col) {
      for (int64_t row = first; row < first + count; ++row) {
        const float value =
            scale(row, group_of[col]) * static_cast<float>(code(row, col) - zero(row, group_of[col]));
        std::memcpy(to + ((row - first) * in + col) * sizeof value, &value, sizeof value);
      }
    }
  }
};

Int4Matrix take_int4_matrix(QuantizedLayer& layer, const std::string& module, Int4Method method) {
  const bool packed = method == Int4Method::packed, awq = method == Int4Method::awq;
  Int4Matrix m{method, layer.take(module + (packed ? "weight_packed" : "qweight"), "I32")};
  m.scales = layer.take(module + (packed ? "weight_scale" : "scales"), nullptr);
  const std::string zeros = module + (packed ? "weight_zero_point" : "qzeros");
  if (!packed || layer.has(zeros)) m.zeros = layer.take(zeros, "I32");
  // The config gives the shape too, and the tensors are checked against that.
  layer.drop(module + "weight_shape");
  const auto& codes = m.codes.shape;
  if (codes.size() != 2 || m.scales.shape.size() != 2) layer.refuse("its codes or scales are not a matrix");
  m.out = packed ? codes[0] : awq ? 8 * codes[1] : codes[1];
  m.in = packed ? 8 * codes[1] : awq ? codes[0] : 8 * codes[0];
  m.groups = m.scales.shape[packed ? 1 : 0];
  const auto by_group = [&](int64_t rows) {
    return packed ? std::vector{rows, m.groups} : std::vector{m.groups, rows};
  };
  if (m.scales.shape != by_group(m.out) ||
      (!m.zeros.bytes.empty() && m.zeros.shape != by_group(ceil_div(m.out, 8))))
    layer.refuse(fmt::format("scales {} and zero points {} do not fit 4-bit codes {}", m.scales.shape,
                             m.zeros.shape, codes));
  return m;
}

// With act-order, a tensor gives each column's group.
void assign_groups(Int4Matrix& m, QuantizedLayer& layer, const std::string& module,
                   const QuantizationConfig& config) {
  const std::string name = module + (m.method == Int4Method::packed ? "weight_g_idx" : "g_idx");
  m.group_of.resize(m.in);
  if (layer.has(name)) {
    const StoredTensor listed = layer.take(name, "I32");
    if (listed.shape != std::vector{m.in}) layer.refuse(fmt::format("{} does not have {} items", name, m.in));
    std::memcpy(m.group_of.data(), listed.bytes.data(), listed.bytes.size());
    if (std::ranges::min(m.group_of) < 0 || std::ranges::max(m.group_of) >= m.groups)
      layer.refuse(fmt::format("{} names a group outside its {}", name, m.groups));
  } else {
    const int64_t size = layer.group_of(config, m.out, m.in, {m.out, m.groups}).cols;
    for (int64_t col = 0; col < m.in; ++col) m.group_of[col] = static_cast<int32_t>(col / size);
  }
  m.order.resize(m.in);
  std::iota(m.order.begin(), m.order.end(), 0);
  std::ranges::stable_sort(m.order, {}, [&](int32_t col) { return m.group_of[col]; });
}

}  // namespace

StoredTensor join_int4(NamedTensors& tensors, const std::string& module, const QuantizationConfig& config) {
  QuantizedLayer layer(tensors, module + (config.method == Int4Method::packed ? "weight_packed" : "qweight"));
  const auto m = std::make_shared<Int4Matrix>(take_int4_matrix(layer, module, config.method));
  assign_groups(*m, layer, module, config);
  const bool reorders = !std::ranges::is_sorted(m->order);
  // A stack of experts has one order of columns.
  if (!m->fits_blocks() || (reorders && module.find(".experts.") != module.npos)) {
    return layer.view(block_format(DType::f32), {m->out, m->in},
                      [m](int64_t first, int64_t count, char* to) { m->make_floats(first, count, to); });
  }
  StoredTensor tensor =
      layer.view(block_format(BlockType::q4_zp), {m->out, m->in},
                 [m](int64_t first, int64_t count, char* to) { m->make_blocks(first, count, to); });
  if (reorders) tensor.column_order = {m, &m->order};
  return tensor;
}

}  // namespace lathe
