#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <vector>

// Python's pickle format, protocols 2 to 5, as a description of objects. Nothing is imported or called.
namespace lathe {

// A tensor takes about 35 of these.
inline constexpr int64_t kMaxPickleOperations = 1 << 21;

struct Pickled {
  enum class Kind : uint8_t {
    other,       // None, a boolean, a float, bytes, or an integer beyond 64 bits
    integer,     // `number`
    text,        // `text`, which need not be UTF-8
    sequence,    // a tuple, list or set of `items`
    dictionary,  // `items` are keys and values in turn
    global,      // `text` is "module.name"
    call,        // of the global in `text`; the one item is the sequence of arguments
    persistent,  // the one item is the id of something that is stored outside the pickle
  };

  Kind kind = Kind::other;
  int64_t number = 0;
  std::string_view text;
  std::vector<int32_t> items;  // indices into Pickle::objects
};

// Objects may share items and contain themselves, so whatever walks them needs limits of its own.
struct Pickle {
  std::vector<Pickled> objects;
  int32_t root = 0;
  size_t size = 0;  // bytes consumed

  // Refuses an object that is too short, or an item of another kind.
  const Pickled& item(const Pickled& object, size_t index, Pickled::Kind kind) const;
};

// Reads the pickle that `bytes` start with. Its texts point into `bytes` and `globals`. Throws InputError,
// with a cause that names no file, for damage and for any global that is not among `globals`.
Pickle read_pickle(std::string_view bytes, const std::set<std::string>& globals);

}  // namespace lathe
