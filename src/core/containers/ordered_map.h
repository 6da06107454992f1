#pragma once

#include <compare>
#include <functional>
#include <string_view>
#include <utility>
#include <vector>

#include "core/containers/key_index.h"

namespace lathe {

// A map from strings that keeps insertion order, with the part of std::map's interface that nlohmann's JSON
// needs of an object. Look-up takes constant time, and erasing linear time. Never change a key in place.
template <class Key, class T, class... Ignored>
class OrderedMap {
 public:
  using key_type = Key;
  using mapped_type = T;
  // With a const key, a growing vector would copy the values and not move them.
  using value_type = std::pair<Key, T>;
  using size_type = size_t;
  using key_compare = std::equal_to<>;
  using iterator = typename std::vector<value_type>::iterator;
  using const_iterator = typename std::vector<value_type>::const_iterator;

  OrderedMap() = default;
  template <class Iterator>
  OrderedMap(Iterator first, Iterator last) {
    insert(first, last);
  }

  iterator begin() { return entries_.begin(); }
  iterator end() { return entries_.end(); }
  const_iterator begin() const { return entries_.begin(); }
  const_iterator end() const { return entries_.end(); }
  const_iterator cbegin() const { return entries_.begin(); }
  const_iterator cend() const { return entries_.end(); }

  bool empty() const { return entries_.empty(); }
  size_t size() const { return entries_.size(); }
  size_t max_size() const { return entries_.max_size(); }
  void reserve(size_t count) { entries_.reserve(count); }

  iterator find(std::string_view key) { return begin() + position_of(key); }
  const_iterator find(std::string_view key) const { return begin() + position_of(key); }
  size_t count(std::string_view key) const { return find(key) != end(); }

  // Version 3.10 of the JSON library looks keys up with this, and catches std::out_of_range.
  T& at(std::string_view key) { return entries_.at(position_of(key)).second; }

  // Does nothing if the key is there already.
  std::pair<iterator, bool> emplace(Key key, T value) {
    if (const auto found = find(key); found != end()) return {found, false};
    entries_.emplace_back(std::move(key), std::move(value));
    index_new_keys();
    return {end() - 1, true};
  }

  T& operator[](Key key) { return emplace(std::move(key), T()).first->second; }
  std::pair<iterator, bool> insert(const value_type& entry) { return emplace(entry.first, entry.second); }

  template <class Iterator>
  void insert(Iterator first, Iterator last) {
    for (; first != last; ++first) emplace(first->first, first->second);
  }

  iterator erase(iterator first, iterator last) {
    const auto next = entries_.erase(first, last);
    index_ = {};
    index_new_keys();
    return next;
  }

  iterator erase(iterator entry) { return erase(entry, entry + 1); }

  size_t erase(std::string_view key) {
    const auto found = find(key);
    if (found == end()) return 0;
    erase(found);
    return 1;
  }

  void clear() {
    entries_.clear();
    index_ = {};
  }

  // The order of the keys counts.
  bool operator==(const OrderedMap& other) const { return entries_ == other.entries_; }
  std::partial_ordering operator<=>(const OrderedMap& other) const { return entries_ <=> other.entries_; }

 private:
  size_t position_of(std::string_view key) const {
    return index_.find(
        size(), [&] { return hash_key(key); }, [&](size_t i) { return entries_[i].first == key; });
  }

  void index_new_keys() {
    index_.extend(size(), [&](size_t i) { return hash_key(entries_[i].first); });
  }

  std::vector<value_type> entries_;
  KeyIndex index_;
};

}  // namespace lathe
