#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

namespace lathe {

// Seeded anew in each process, so that no file or request can be written to make its keys collide.
uint32_t hash_key(std::string_view bytes);

// A hash index over keys that its owner keeps in a vector, in insertion order. Up to kFewKeys a linear search
// is faster, and the index is only a null pointer.
class KeyIndex {
 public:
  static constexpr size_t kFewKeys = 16;

  KeyIndex() = default;
  KeyIndex(const KeyIndex& other);
  KeyIndex(KeyIndex&&) = default;
  KeyIndex& operator=(const KeyIndex& other) { return *this = KeyIndex(other); }
  KeyIndex& operator=(KeyIndex&&) = default;

  // The position below `count` where matches(position) holds, or `count`. hash() is that of the wanted key.
  template <class Hash, class Matches>
  size_t find(size_t count, const Hash& hash, const Matches& matches) const {
    if (!table_) {
      size_t position = 0;
      while (position < count && !matches(position)) ++position;
      return position;
    }
    const std::vector<Slot>& slots = table_->slots;
    const uint32_t wanted = hash();
    for (size_t probe = wanted;; ++probe) {
      const Slot slot = slots[probe & (slots.size() - 1)];
      if (slot.position == kEmpty) return count;
      if (slot.hash == wanted && matches(slot.position)) return slot.position;
    }
  }

  // Indexes the keys that were appended since the last call. After any other change, start a new index.
  template <class HashAt>
  void extend(size_t count, const HashAt& hash_at) {
    if (count <= kFewKeys) return;
    for (size_t position = table_ ? table_->count : 0; position < count; ++position)
      append(hash_at(position));
  }

 private:
  static constexpr uint32_t kEmpty = UINT32_MAX;

  struct Slot {
    uint32_t hash = 0;
    uint32_t position = kEmpty;
  };

  // Open addressing with linear probing. The number of slots is a power of two, and at most half are used.
  struct Table {
    std::vector<Slot> slots;
    uint32_t count = 0;
  };

  void append(uint32_t hash);

  std::unique_ptr<Table> table_;
};

}  // namespace lathe
