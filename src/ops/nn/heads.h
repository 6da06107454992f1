#pragma once

#include <cstdint>

namespace lathe {

// With fewer key and value heads than query heads, this is grouped-query attention (GQA).
// Queries, keys and values lie side by side in one row: [query heads | key heads | value heads].
struct Heads {
  int64_t query = 0;
  int64_t key_value = 0;
  int64_t width = 0;

  bool operator==(const Heads&) const = default;

  constexpr int64_t group() const { return query / key_value; }
  constexpr int64_t query_width() const { return query * width; }
  constexpr int64_t key_value_width() const { return key_value * width; }
  constexpr int64_t total_width() const { return query_width() + 2 * key_value_width(); }
  constexpr int64_t key_column(int64_t head) const { return query_width() + head * width; }
  constexpr int64_t value_column(int64_t head) const { return key_column(key_value + head); }
};

}  // namespace lathe
