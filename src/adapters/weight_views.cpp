#include "adapters/weight_views.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "formats/tensor_views.h"

namespace lathe {
namespace {

// Calls visit(row, values) for rows [first, first + count), holding only a few of them.
template <class Visit>
void each_row(const StoredTensor& matrix, int64_t first, int64_t count, Visit visit) {
  constexpr int64_t kRows = 128;
  const int64_t width = matrix.shape[1];
  std::vector<float> rows(std::min(kRows, count) * width);
  for (int64_t done = 0; done < count; done += kRows) {
    const int64_t now = std::min(kRows, count - done);
    matrix.read((first + done) * width, now * width, rows.data(), DType::f32);
    for (int64_t i = 0; i < now; ++i) visit(done + i, std::span<const float>(&rows[i * width], width));
  }
}

// [count, cols] of a matrix, or of its transpose.
std::vector<float> rows_of(const StoredTensor& matrix, bool transposed, int64_t first, int64_t count) {
  const int64_t stored_width = matrix.shape[1], width = matrix.shape[transposed ? 0 : 1];
  std::vector<float> rows(count * width), column(transposed ? count : 0);
  if (!transposed) matrix.read(first * width, count * width, rows.data(), DType::f32);
  for (int64_t col = 0; transposed && col < width; ++col) {
    matrix.read(col * stored_width + first, count, column.data(), DType::f32);
    for (int64_t row = 0; row < count; ++row) rows[row * width + col] = column[row];
  }
  return rows;
}

// to += scale * left * right, where `left` has `rank` columns.
void add_product(float scale, const std::vector<float>& left, const std::vector<float>& right, int64_t rank,
                 float* to) {
  const int64_t width = std::ssize(right) / rank;
  for (int64_t row = 0; row < std::ssize(left) / rank; ++row, to += width) {
    for (int64_t r = 0; r < rank; ++r) {
      const float factor = scale * left[row * rank + r];
      const float* from = &right[r * width];
      for (int64_t col = 0; col < width; ++col) to[col] += factor * from[col];
    }
  }
}

// The weight as its family's floating-point checkpoints have it. Blocks are never transposed.
StoredTensor oriented(const StoredTensor& weight, bool transposed) {
  if (!transposed || !weight.format) return weight;
  if (weight.shape.size() == 2) {
    return computed(weight, {weight.shape[1], weight.shape[0]}, DType::f32,
                    [=](int64_t first, int64_t count, float* to) {
                      each_row(weight, 0, weight.row_count(), [&](int64_t col, auto values) {
                        for (int64_t row = 0; row < count; ++row)
                          to[row * weight.row_count() + col] = values[first + row];
                      });
                    });
  }
  const int64_t out = weight.shape[1], in = weight.shape[2];
  return computed(weight, {weight.shape[0], in, out}, DType::f32,
                  [=](int64_t first, int64_t count, float* to) {
                    std::vector<float> values(out * in);
                    for (int64_t expert = first; expert < first + count; ++expert, to += out * in) {
                      weight.read(expert * out * in, out * in, values.data(), DType::f32);
                      for (int64_t i = 0; i < out * in; ++i) to[i % in * out + i / in] = values[i];
                    }
                  });
}

// weight + scale * left * right, which are B and A, or the transposes of A and B.
StoredTensor with_update(const StoredTensor& weight, const LoraUpdate& u) {
  return computed(weight, weight.shape, DType::f32, [=](int64_t first, int64_t count, float* to) {
    const int64_t rank = u.a.shape[0], width = weight.shape[1];
    const std::vector<float> left = rows_of(u.transposed ? u.a : u.b, u.transposed, first, count),
                             right = rows_of(u.transposed ? u.b : u.a, u.transposed, 0, rank);
    weight.read(first * width, count * width, to, DType::f32);
    add_product(u.scale, left, right, rank, to);
  });
}

// The same for each of a stack of experts. Expert e has `rank` rows of A, and columns e, e + experts ... of
// B.
StoredTensor with_expert_updates(const StoredTensor& stack, const LoraUpdate& u) {
  const int64_t experts = stack.shape[0], rank = u.a.shape[0] / experts, in = u.a.shape[1],
                out = u.b.shape[0];
  return computed(stack, stack.shape, DType::f32, [=](int64_t first, int64_t count, float* to) {
    stack.read(first * out * in, count * out * in, to, DType::f32);
    for (int64_t e = first; e < first + count; ++e, to += out * in) {
      const std::vector<float> a =
          rows_of(row_range(u.a, e * rank, rank), u.transposed, 0, u.transposed ? in : rank);
      std::vector<float> b(out * rank);
      each_row(u.b, 0, out, [&](int64_t i, auto row) {
        for (int64_t r = 0; r < rank; ++r)
          b[u.transposed ? r * out + i : i * rank + r] = row[r * experts + e];
      });
      add_product(u.scale, u.transposed ? a : b, u.transposed ? b : a, rank, to);
    }
  });
}

// A weight of zeros stays zero.
float gain_of(float magnitude, double square_sum) {
  return square_sum > 0 ? static_cast<float>(magnitude / std::sqrt(square_sum)) : 0;
}

double square_sum(std::span<const float> row) {
  double sum = 0;
  for (const float value : row) sum += value * value;
  return sum;
}

}  // namespace

StoredTensor computed(const StoredTensor& source, std::vector<int64_t> shape, DType type, MakeRows make) {
  StoredTensor like{type,
                    type == DType::f32    ? "F32"
                    : type == DType::bf16 ? "BF16"
                                          : "F16",
                    std::move(shape)};
  like.path = source.path;
  const int64_t width = like.size() / like.row_count();
  const auto make_rows = [=, make = std::move(make)](int64_t first, int64_t count, char* to) {
    std::vector<float> rows(count * width);
    make(first, count, rows.data());
    convert(to, type, rows.data(), DType::f32, count * width);
  };
  return made_by(std::move(like), {width * size_of(type), make_rows, [source] { source.release(); }});
}

bool is_same_view(const StoredTensor& a, const StoredTensor& b) {
  return a.recipe == b.recipe && a.bytes.data() == b.bytes.data() && a.shape == b.shape;
}

std::vector<float> values_of(const StoredTensor& tensor) {
  std::vector<float> values(tensor.size());
  tensor.read(0, tensor.size(), values.data(), DType::f32);
  return values;
}

StoredTensor dora_gains(const StoredTensor& weight, const LoraUpdate& update) {
  const StoredTensor sum = with_update(oriented(weight, update.transposed), update),
                     magnitude = update.magnitude.value();
  if (!update.transposed) {
    return computed(weight, magnitude.shape, DType::f32, [=](int64_t first, int64_t count, float* to) {
      magnitude.read(first, count, to, DType::f32);
      each_row(sum, first, count, [&](int64_t i, auto row) { to[i] = gain_of(to[i], square_sum(row)); });
    });
  }
  // An output is a column, so every row counts for each gain.
  std::vector<double> squares(sum.shape[1]);
  each_row(sum, 0, sum.row_count(), [&](int64_t, auto row) {
    for (size_t col = 0; col < row.size(); ++col) squares[col] += row[col] * row[col];
  });
  weight.release();
  std::vector<float> gains = values_of(magnitude);
  for (size_t i = 0; i < gains.size(); ++i) gains[i] = gain_of(gains[i], squares[i]);
  return computed(magnitude, magnitude.shape, DType::f32, [gains](int64_t first, int64_t count, float* to) {
    std::copy_n(&gains[first], count, to);
  });
}

StoredTensor merged(const StoredTensor& weight, const LoraUpdate& update) {
  if (weight.format && update.transposed) return merged(oriented(weight, true), update);
  if (weight.shape.size() == 3) return with_expert_updates(weight, update);
  StoredTensor sum = with_update(weight, update);
  if (!update.magnitude) return sum;
  const bool by_column = update.transposed;
  const std::vector<float> factors = values_of(by_column ? dora_gains(weight, update) : *update.magnitude);
  return computed(weight, weight.shape, DType::f32, [=](int64_t first, int64_t count, float* to) {
    each_row(sum, first, count, [&](int64_t i, auto row) {
      const float gain = by_column ? 0 : gain_of(factors[first + i], square_sum(row));
      for (size_t col = 0; col < row.size(); ++col) *to++ = row[col] * (by_column ? factors[col] : gain);
    });
  });
}

StoredTensor resized(const StoredTensor& table, int64_t rows) {
  if (rows == table.row_count()) return table;
  if (rows < table.row_count()) return row_range(table, 0, rows);
  const std::vector<float> mean = mean_row(table);
  const int64_t width = table.shape[1];
  return computed(table, {rows, width}, table.value_type(), [=](int64_t first, int64_t count, float* to) {
    const int64_t known = std::clamp<int64_t>(table.row_count() - first, 0, count);
    table.read(first * width, known * width, to, DType::f32);
    for (int64_t row = known; row < count; ++row) std::copy(mean.begin(), mean.end(), to + row * width);
  });
}

StoredTensor with_rows(const StoredTensor& table, std::span<const TokenId> ids, std::vector<float> values,
                       DType type) {
  const int64_t width = table.shape[1];
  std::map<int64_t, int64_t> places;
  for (int64_t i = 0; i < std::ssize(ids); ++i) places[ids[i]] = i;
  return computed(table, table.shape, type,
                  [=, values = std::move(values)](int64_t first, int64_t count, float* to) {
                    table.read(first * width, count * width, to, DType::f32);
                    for (auto at = places.lower_bound(first); at != places.lower_bound(first + count); ++at)
                      std::copy_n(&values[at->second * width], width, to + (at->first - first) * width);
                  });
}

StoredTensor picked_rows(const StoredTensor& table, std::vector<TokenId> ids) {
  const int64_t rows = std::ssize(ids), width = table.shape[1];
  return computed(table, {rows, width}, DType::f32,
                  [=, ids = std::move(ids)](int64_t first, int64_t count, float* to) {
                    for (int64_t i = 0; i < count; ++i)
                      table.read(ids[first + i] * width, width, to + i * width, DType::f32);
                  });
}

std::vector<float> mean_row(const StoredTensor& table) {
  std::vector<double> sums(table.shape[1]);
  each_row(table, 0, table.row_count(), [&](int64_t, auto row) {
    for (size_t col = 0; col < row.size(); ++col) sums[col] += row[col];
  });
  table.release();
  std::vector<float> mean(sums.size());
  for (size_t col = 0; col < sums.size(); ++col)
    mean[col] = static_cast<float>(sums[col] / static_cast<double>(table.row_count()));
  return mean;
}

}  // namespace lathe
