#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/containers/key_index.h"

namespace lathe::jinja {

// Limits that keep a faulty template from exhausting memory or the stack.
constexpr size_t kMaxTextBytes = size_t{64} << 20;
constexpr size_t kMaxItems = 4'000'000;
constexpr int kMaxValueDepth = 300;

class DictBuilder;
class Object;
class Value;
using List = std::vector<Value>;

// A Python value as a template sees it. Only objects can change, so copies are cheap and shared.
class Value {
 public:
  enum class Kind : uint8_t { undefined, none, boolean, integer, real, string, list, dict, object };
  enum class Flavor : uint8_t {
    plain,
    markup,     // a string from |safe, which escapes what is added to it
    tuple,      // a list that prints in parentheses
    generator,  // a list that counts as true even when empty
  };

  Value() = default;
  Value(std::nullptr_t) : kind_(Kind::none) {}
  Value(bool value) : kind_(Kind::boolean), integer_(value) {}
  Value(int64_t value) : kind_(Kind::integer), integer_(value) {}
  Value(double value) : kind_(Kind::real), real_(value) {}
  Value(std::string text, Flavor flavor = Flavor::plain);
  Value(std::string_view text) : Value(std::string(text)) {}
  Value(const char* text) : Value(std::string(text)) {}
  explicit Value(List items, Flavor flavor = Flavor::plain);
  explicit Value(std::shared_ptr<Object> object) : kind_(Kind::object), data_(std::move(object)) {}

  // A real that prints as `digits`, the text that it was read from.
  static Value written_number(double value, std::string_view digits);
  // `keys` are distinct.
  static Value dict(List keys, List values);
  // Remembers the name that was looked for, to report it.
  static Value undefined(const Value& name);

  Kind kind() const { return kind_; }
  Flavor flavor() const { return flavor_; }
  bool is_defined() const { return kind_ != Kind::undefined; }
  bool is_absent() const { return kind_ == Kind::undefined || kind_ == Kind::none; }
  bool is_integer() const { return kind_ == Kind::boolean || kind_ == Kind::integer; }
  bool is_number() const { return is_integer() || kind_ == Kind::real; }
  bool is_string() const { return kind_ == Kind::string; }
  bool is_list() const { return kind_ == Kind::list; }
  bool is_dict() const { return kind_ == Kind::dict; }
  bool is_true() const;
  std::string_view type_name() const;

  // Each throws InputError for a value of another kind.
  int64_t integer() const;
  double number() const;
  const std::string& string() const;
  const List& list() const;
  const List& keys() const;
  const List& values() const;
  Object& object() const;

  // Null unless it is a written_number().
  const std::string* digits() const;

  // A dict's entry; undefined if there is none, or if this is no dict.
  Value get(const Value& key) const;
  bool has_key(const Value& key) const;
  // A copy of a dict with one entry set, or removed if `value` is undefined.
  Value with(const Value& key, const Value& value) const;

  // The work of visiting it, in steps: its own level only, or everything in it.
  int64_t shallow_cost() const;
  int64_t deep_cost() const;
  int depth() const;

  [[noreturn]] void fail_expected(std::string_view expected) const;

 private:
  friend class DictBuilder;
  struct Container;
  const Container& container() const;

  Kind kind_ = Kind::undefined;
  Flavor flavor_ = Flavor::plain;
  union {
    int64_t integer_ = 0;
    double real_;
  };
  std::shared_ptr<void> data_;
};

struct Arguments {
  List positional;
  std::vector<std::pair<std::string_view, Value>> named;

  // Undefined past the end.
  const Value& operator[](size_t index) const;
  // Moves the named arguments to their positions. `callee` is for errors.
  void bind(std::string_view callee, const std::vector<std::string_view>& parameters);
};

// A function, macro, namespace or loop.
class Object {
 public:
  // `depth` is that of the deepest value that it keeps alive.
  explicit Object(int depth = 0);
  virtual ~Object() = default;

  virtual std::string_view type_name() const { return "function"; }
  virtual Value attribute(const Value& name) { return Value::undefined(name); }
  virtual Value call(Arguments& arguments);

  int depth() const { return depth_; }

 private:
  int depth_;
};

// A dict that can be changed. A key that is set twice keeps its first position and its last value.
class DictBuilder {
 public:
  void set(const Value& key, Value value);
  const Value* find(const Value& key) const;
  void clear();
  // Leaves the builder empty.
  Value build();

 private:
  friend class Value;

  // keys_.size() if the key is absent.
  size_t position_of(const Value& key) const;
  void index_new_keys();

  List keys_;
  List values_;
  KeyIndex index_;
};

bool operator==(const Value& a, const Value& b);

// Throws InputError past kMaxTextBytes.
void append_text(std::string& text, std::string_view more);
void check_text_size(size_t bytes);

}  // namespace lathe::jinja
