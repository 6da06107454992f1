#include "checkpoints/gguf/tensor_rule.h"

#include <algorithm>
#include <cmath>

namespace lathe {
namespace {

void swap_axes(std::span<float> values, int64_t first, int64_t second, int64_t run) {
  // It follows the permutation's cycles, because a copy of a layer's experts could take gigabytes.
  const int64_t runs = first * second;
  const auto place_of = [&](int64_t index) { return index % second * first + index / second; };
  for (float* group = values.data(); group != values.data() + values.size(); group += runs * run) {
    std::vector<bool> placed(runs);
    for (int64_t start = 0; start < runs; ++start) {
      float* held = group + start * run;
      for (int64_t to = place_of(start); to != start && !placed[to]; to = place_of(to)) {
        std::swap_ranges(held, held + run, group + to * run);
        placed[to] = true;
      }
      placed[start] = true;
    }
  }
}

}  // namespace

int64_t Reordering::place_in_file(int64_t index) const {
  if (index < start || !moves()) return index;
  const int64_t place = (index - start) / run % (first * second);
  return index + (place % second * first + place / second - place) * run;
}

void Reordering::apply(std::span<float> values, int64_t width) const {
  if (moves()) swap_axes(values.subspan(start * width), first, second, run * width);
}

float ValueChange::to_file(float value) const {
  return negative_exp ? -std::exp(value) : (value + offset) * factor;
}

float ValueChange::from_file(float value) const {
  return negative_exp ? std::log(-value) : value / factor - offset;
}

std::vector<int64_t> TensorRule::shape_in_file(const Parameter& parameter, const Piece& piece) const {
  if (!shape.empty()) return shape;
  if (parameter.role == Parameter::Role::vector) return {piece.cols / std::ssize(names)};
  return {piece.rows / std::ssize(names), piece.cols};
}

void TensorRule::to_file(std::span<float> values, int64_t row_width) const {
  if (change.changes()) {
    for (float& value : values) value = change.to_file(value);
  }
  rows.apply(values, row_width);
  columns.apply(values, 1);
}

}  // namespace lathe
