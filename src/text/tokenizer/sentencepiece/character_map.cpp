#include "text/tokenizer/sentencepiece/character_map.h"

#include <cstdint>
#include <vector>

#include "core/little_endian.h"

// A map is the size of a trie in bytes, the trie, then the replacements. The trie is a double array of 32-bit
// units. Each node has a base: base ^ byte is its child, and the base itself holds its rule's replacement.
namespace lathe {
namespace {

constexpr uint32_t kBlock = 256;     // units: all that base ^ byte can reach
constexpr int kMaxNestedRules = 32;  // the library's buffer for the rules that match at one place

uint32_t word_at(std::string_view bytes, size_t index) {
  return number_at<uint32_t>(bytes.data() + sizeof(uint32_t) * index);
}

uint32_t label_of(uint32_t unit) { return unit & 0x800000ff; }
uint32_t offset_of(uint32_t unit) { return unit >> 10 << (unit & 0x200 ? 8 : 0); }
uint32_t value_of(uint32_t unit) { return unit & 0x7fffffff; }
bool ends_rule(uint32_t unit) { return (unit & 0x100) != 0; }

}  // namespace

bool is_sound_character_map(std::string_view map) {
  if (map.size() < sizeof(uint32_t)) return false;
  const size_t trie_bytes = word_at(map, 0);
  map.remove_prefix(sizeof(uint32_t));
  if (trie_bytes > map.size()) return false;
  const size_t replacement_bytes = map.size() - trie_bytes;
  const size_t units = trie_bytes / sizeof(uint32_t) / kBlock * kBlock;

  // Paths share nodes and may loop, so a base is visited again only when more rules end on the way to it.
  std::vector<int8_t> rules_before(units, -1);
  std::vector<uint32_t> waiting;
  const auto reach = [&](uint32_t base, int rules) {
    if (base >= units || rules > kMaxNestedRules) return false;
    if (rules > rules_before[base]) {
      rules_before[base] = static_cast<int8_t>(rules);
      waiting.push_back(base);
    }
    return true;
  };
  if (units == 0 || !reach(offset_of(word_at(map, 0)), 0)) return false;
  while (!waiting.empty()) {
    const uint32_t base = waiting.back();
    waiting.pop_back();
    for (uint32_t byte = 0; byte < kBlock; ++byte) {
      const uint32_t child = word_at(map, base ^ byte);
      if (label_of(child) != byte) continue;
      const uint32_t next = base ^ byte ^ offset_of(child);
      if (!reach(next, rules_before[base] + ends_rule(child))) return false;
      if (ends_rule(child) && value_of(word_at(map, next)) >= replacement_bytes) return false;
    }
  }
  return true;
}

}  // namespace lathe
