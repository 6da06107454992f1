#include "generate/constraint/grammar/characters.h"

#include <algorithm>
#include <iterator>

namespace lathe::grammar {
namespace {

constexpr char32_t kFirstSurrogate = 0xd800, kLastSurrogate = 0xdfff, kLastCharacter = 0x10ffff;

}  // namespace

Characters::Characters(char32_t first, char32_t last) { append(first, last); }

Characters Characters::of(std::u32string_view characters) {
  Characters set;
  for (const char32_t c : characters) set = set | Characters(c, c);
  return set;
}

// No range so far starts later than this one.
void Characters::append(char32_t first, char32_t last) {
  const Range parts[] = {{first, std::min<char32_t>(last, kFirstSurrogate - 1)},
                         {std::max<char32_t>(first, kLastSurrogate + 1), std::min(last, kLastCharacter)}};
  for (const auto& [low, high] : parts) {
    if (low > high) continue;
    if (ranges_.empty() || low > ranges_.back().second + 1) ranges_.emplace_back(low, high);
    ranges_.back().second = std::max(ranges_.back().second, high);
  }
}

Characters Characters::operator|(const Characters& other) const {
  std::vector<Range> all;
  std::merge(ranges_.begin(), ranges_.end(), other.ranges_.begin(), other.ranges_.end(),
             std::back_inserter(all));
  Characters set;
  for (const auto& [first, last] : all) set.append(first, last);
  return set;
}

Characters Characters::operator~() const {
  Characters set;
  char32_t next = 0;
  for (const auto& [first, last] : ranges_) {
    if (first > next) set.append(next, first - 1);
    next = last + 1;
  }
  set.append(next, kLastCharacter);
  return set;
}

int64_t Characters::size() const {
  int64_t count = 0;
  for (const auto& [first, last] : ranges_) count += last - first + 1;
  return count;
}

}  // namespace lathe::grammar
