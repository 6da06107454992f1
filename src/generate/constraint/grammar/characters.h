#pragma once

#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

namespace lathe::grammar {

// A set of Unicode characters. Surrogates are never in one.
class Characters {
 public:
  using Range = std::pair<char32_t, char32_t>;  // with both ends

  Characters() = default;
  Characters(char32_t first, char32_t last);
  static Characters of(std::u32string_view characters);

  Characters operator|(const Characters& other) const;
  Characters operator-(const Characters& other) const { return ~(~*this | other); }
  Characters operator~() const;

  int64_t size() const;
  bool empty() const { return ranges_.empty(); }
  // Rising, and apart from one another.
  const std::vector<Range>& ranges() const { return ranges_; }

 private:
  void append(char32_t first, char32_t last);

  std::vector<Range> ranges_;
};

}  // namespace lathe::grammar
