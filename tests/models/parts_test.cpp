// A tensor rank's part of a parameter, against the same elements cut out of the whole.
#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <atomic>

#include "formats/tensor_views.h"
#include "graph/tensor_part.h"
#include "models/block_weights.h"
#include "support/models.h"
#include "support/random_blocks.h"

namespace lathe {
namespace {

using PartAxis = TensorPart::Axis;

int64_t any_from(int64_t least, int64_t most) {
  return *rc::gen::resize(100, rc::gen::inRange(least, most + 1));
}

// At least one stripe, in multiples of `unit`.
std::vector<Stripe> any_stripes(int64_t extent, int64_t unit) {
  std::vector<Stripe> stripes;
  for (int64_t from = 0, units = extent / unit; from < units && stripes.size() < 3;) {
    const int64_t first = any_from(from, units - 1), count = any_from(1, units - first);
    stripes.push_back({first * unit, count * unit});
    from = first + count;
  }
  return stripes;
}

// Of two pieces, one under the other, or a stack of experts, or a vector.
Parameter any_parameter(int64_t cols, bool may_transpose) {
  const bool transposed = may_transpose && any_from(0, 1) == 1;
  const int64_t kind = any_from(may_transpose ? 0 : 1, 2), rows = any_from(2, 150), more = any_from(2, 40);
  if (kind == 0) return {Parameter::Role::vector, 1, cols, {{"a", 0, 1, 0, cols}}};
  if (kind == 1)
    return {Parameter::Role::experts, 4 * more, cols, {{"a", 0, 4 * more, 0, cols, transposed, {}, 4}}};
  return {Parameter::Role::linear,
          rows + more,
          cols,
          {{"a", 0, rows, 0, cols, transposed}, {"b", rows, more, 0, cols, transposed}}};
}

Parameter any_part(const Parameter& whole, int64_t column_unit) {
  if (whole.rows == 1 || any_from(0, 1) == 1)
    return make_part(whole, PartAxis::cols, any_stripes(whole.cols, column_unit));
  const int64_t experts = whole.pieces.front().experts;
  return make_part(whole, PartAxis::rows, any_stripes(whole.rows, experts > 0 ? whole.rows / experts : 1));
}

// Either in memory, as from a mapped file, or made by a recipe.
struct RandomTensors {
  RandomTensors(const Parameter& whole, BlockType type, bool by_recipe) {
    const BlockFormat& format = block_format(type);
    for (const Piece& piece : whole.pieces) {
      StoredTensor tensor{type == BlockType::f32 ? DType::f32 : DType::blocks, std::string(format.name),
                          stored_shape(whole, piece)};
      tensor.format = type == BlockType::f32 ? nullptr : &format;
      tensor.bytes = bytes[piece.name] = random_blocks(format, tensor.size(), hash_text(piece.name));
      const auto copy = [this, tensor](int64_t first, int64_t count, char* to) {
        bytes_read += static_cast<int64_t>(
            tensor.bytes.copy(to, count * tensor.row_bytes(), first * tensor.row_bytes()));
      };
      named[piece.name] = by_recipe ? made_by(tensor, {tensor.row_bytes(), copy, [] {}}) : tensor;
    }
  }

  std::map<std::string, std::string> bytes;
  NamedTensors named;
  std::atomic<int64_t> bytes_read = 0;
};

std::vector<float> values_of(const Parameter& parameter, const ParameterSource& source) {
  std::vector<float> values(parameter.size(), NAN);
  source(parameter, values.data());
  return values;
}

std::vector<float> cut_from_whole(const Parameter& part, const ParameterSource& source) {
  std::vector<float> values(part.size());
  take_part(part, values_of(part.whole(), source).data(), values.data(), 4);
  return values;
}

RC_GTEST_PROP(Parts, InitialValuesDoNotDependOnTheSplit, ()) {
  ThreadPool threads(1);
  Parameter whole = any_parameter(any_from(1, 70), true);
  whole.initial = {static_cast<Initial::Kind>(any_from(0, 2)), 0.5f};
  const Parameter part = any_part(whole, 1);
  const ParameterSource source = make_source({}, 7, threads);
  RC_ASSERT(values_of(part, source) == cut_from_whole(part, source));
}

RC_GTEST_PROP(Parts, AreReadFromAnyStoredLayoutAndRowsOfOtherRanksAreNot, (bool by_recipe)) {
  ThreadPool threads(1);
  const Parameter whole = any_parameter(any_from(1, 150), true), part = any_part(whole, 1);
  RandomTensors tensors(whole, BlockType::f32, by_recipe);
  const ParameterSource source = make_source(tensors.named, 0, threads);
  const std::vector<float> values = values_of(part, source);
  const Piece& piece = whole.pieces.front();
  if (by_recipe && part.part->axis == PartAxis::rows && (!piece.transposed || piece.experts > 0))
    RC_ASSERT(tensors.bytes_read.load() == 4 * part.size());
  RC_ASSERT(values == cut_from_whole(part, source));
}

RC_GTEST_PROP(Parts, KeepTheirStoredBlocks, (bool by_recipe)) {
  constexpr BlockType kTypes[] = {BlockType::q4_0, BlockType::q6_k, BlockType::q4_zp, BlockType::fp8};
  ThreadPool threads(1);
  const BlockFormat& format = block_format(kTypes[any_from(0, 3)]);
  Parameter whole = any_parameter(format.width * any_from(1, 4), false);
  for (Piece& piece : whole.pieces) piece.format = &format;
  const Parameter part = any_part(whole, format.width);
  const RandomTensors tensors(whole, format.type, by_recipe);
  const ParameterSource source = make_source(tensors.named, 0, threads);

  std::vector<float> unpacked(part.size(), NAN);
  give_blocks(part, tensors.named, {}, threads, [&](const BlockRows& rows) {
    format.unpack(rows.blocks, rows.rows * part.cols, &unpacked[rows.row * part.cols]);
  });
  const std::vector<float> expected = cut_from_whole(part, source);
  RC_ASSERT(unpacked == expected);
  RC_ASSERT(values_of(part, source) == expected);
}

}  // namespace
}  // namespace lathe
