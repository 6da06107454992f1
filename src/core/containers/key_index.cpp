#include "core/containers/key_index.h"

#include <xxhash.h>

#include <random>
#include <utility>

namespace lathe {

uint32_t hash_key(std::string_view bytes) {
  static const uint64_t seed = std::random_device()();
  return static_cast<uint32_t>(XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed));
}

KeyIndex::KeyIndex(const KeyIndex& other)
    : table_(other.table_ ? std::make_unique<Table>(*other.table_) : nullptr) {}

void KeyIndex::append(uint32_t hash) {
  if (!table_) table_ = std::make_unique<Table>(Table{std::vector<Slot>(4 * kFewKeys)});
  std::vector<Slot>& slots = table_->slots;
  const auto insert = [&](Slot slot) {
    size_t probe = slot.hash;
    while (slots[probe & (slots.size() - 1)].position != kEmpty) ++probe;
    slots[probe & (slots.size() - 1)] = slot;
  };
  if (table_->count == slots.size() / 2) {
    const std::vector<Slot> old = std::exchange(slots, std::vector<Slot>(2 * slots.size()));
    for (const Slot slot : old) {
      if (slot.position != kEmpty) insert(slot);
    }
  }
  insert({hash, table_->count++});
}

}  // namespace lathe
