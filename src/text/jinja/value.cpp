#include "text/jinja/value.h"

#include <algorithm>

#include "core/error.h"
#include "core/little_endian.h"
#include "text/jinja/steps.h"

namespace lathe::jinja {
namespace {

// Lists that share their items can describe far more than they hold.
constexpr int64_t kMaxDeepCost = 4 * kMaxItems;

int nest(int inner_depth) {
  if (inner_depth >= kMaxValueDepth) fail_input("a value is nested more than {} deep", kMaxValueDepth);
  return inner_depth + 1;
}

// Equal values hash alike, as 1, 1.0 and true do. Rare kinds of key, such as tuples, all share a hash.
uint32_t hash_of(const Value& key) {
  if (key.is_number()) return hash_key(bytes_of(key.number() + 0.0));  // the sum turns -0.0 into 0.0
  if (!key.is_string()) return 0;
  spend(key.shallow_cost());
  return hash_key(key.string());
}

}  // namespace

struct Value::Container {
  DictBuilder entries;  // a list has values only
  int depth = 1;
  int64_t cost = 1;

  explicit Container(DictBuilder contents) : entries(std::move(contents)) {
    for (const List* part : {&entries.keys_, &entries.values_}) {
      for (const Value& value : *part) {
        depth = std::max(depth, nest(value.depth()));
        cost += value.deep_cost();
      }
    }
    if (items().size() > kMaxItems || cost > kMaxDeepCost) fail_input("a list or dict has grown too large");
    spend(1 + std::ssize(items()));
  }

  const List& items() const { return entries.values_; }
};

Value::Value(std::string text, Flavor flavor) : kind_(Kind::string), flavor_(flavor) {
  check_text_size(text.size());
  data_ = std::make_shared<std::string>(std::move(text));
  spend(shallow_cost());
}

Value::Value(List items, Flavor flavor) : kind_(Kind::list), flavor_(flavor) {
  DictBuilder contents;
  contents.values_ = std::move(items);
  data_ = std::make_shared<Container>(std::move(contents));
}

Value Value::written_number(double value, std::string_view digits) {
  Value number(value);
  number.data_ = std::make_shared<std::string>(digits);
  return number;
}

const std::string* Value::digits() const {
  return kind_ == Kind::real ? static_cast<const std::string*>(data_.get()) : nullptr;
}

Value Value::dict(List keys, List values) {
  DictBuilder dict;
  dict.keys_ = std::move(keys);
  dict.values_ = std::move(values);
  dict.index_new_keys();
  return dict.build();
}

Value Value::undefined(const Value& name) {
  Value undefined;
  if (name.is_string()) undefined.data_ = name.data_;
  return undefined;
}

bool Value::is_true() const {
  switch (kind_) {
    case Kind::boolean:
    case Kind::integer: return integer_ != 0;
    case Kind::real: return real_ != 0;
    case Kind::string: return !string().empty();
    case Kind::list:
    case Kind::dict: return flavor_ == Flavor::generator || !container().items().empty();
    default: return kind_ == Kind::object;
  }
}

std::string_view Value::type_name() const {
  constexpr std::string_view kNames[] = {"undefined", "none",   "boolean", "integer",
                                         "float",     "string", "list",    "dict"};
  return kind_ == Kind::object ? object().type_name() : kNames[static_cast<int>(kind_)];
}

void Value::fail_expected(std::string_view expected) const {
  if (!is_defined() && data_) fail_input("'{}' is undefined", *static_cast<const std::string*>(data_.get()));
  fail_input("expected {}, found {}", expected, type_name());
}

int64_t Value::integer() const {
  if (!is_integer()) fail_expected("an integer");
  return integer_;
}

double Value::number() const {
  if (!is_number()) fail_expected("a number");
  return kind_ == Kind::real ? real_ : static_cast<double>(integer_);
}

const std::string& Value::string() const {
  if (!is_string()) fail_expected("a string");
  return *static_cast<const std::string*>(data_.get());
}

const List& Value::list() const {
  if (!is_list()) fail_expected("a list");
  return container().items();
}

const List& Value::keys() const {
  if (!is_dict()) fail_expected("a dict");
  return container().entries.keys_;
}

const List& Value::values() const {
  if (!is_dict()) fail_expected("a dict");
  return container().items();
}

Object& Value::object() const {
  if (kind_ != Kind::object) fail_expected("a function or a namespace");
  return *static_cast<Object*>(data_.get());
}

const Value::Container& Value::container() const { return *static_cast<const Container*>(data_.get()); }

Value Value::get(const Value& key) const {
  const Value* found = is_dict() ? container().entries.find(key) : nullptr;
  return found != nullptr ? *found : undefined(key);
}

bool Value::has_key(const Value& key) const { return is_dict() && container().entries.find(key) != nullptr; }

Value Value::with(const Value& key, const Value& value) const {
  if (!is_dict()) fail_expected("a dict");
  DictBuilder copy = container().entries;
  if (value.is_defined()) {
    copy.set(key, value);
  } else if (const auto at = static_cast<ptrdiff_t>(copy.position_of(key)); at < std::ssize(keys())) {
    copy.keys_.erase(copy.keys_.begin() + at);
    copy.values_.erase(copy.values_.begin() + at);
    return dict(std::move(copy.keys_), std::move(copy.values_));
  }
  return copy.build();
}

int64_t Value::shallow_cost() const {
  if (is_string()) return 1 + std::ssize(string()) / kBytesPerStep;
  return is_list() || is_dict() ? 1 + std::ssize(container().items()) : 1;
}

int64_t Value::deep_cost() const { return is_list() || is_dict() ? container().cost : shallow_cost(); }

int Value::depth() const {
  if (kind_ == Kind::object) return object().depth();
  return is_list() || is_dict() ? container().depth : 0;
}

bool operator==(const Value& a, const Value& b) {
  if (a.is_string()) {
    if (!b.is_string() || a.string().size() != b.string().size()) return false;
    if (std::ssize(a.string()) >= kBytesPerStep) spend(a.shallow_cost());
    return a.string() == b.string();
  }
  if (a.is_integer() && b.is_integer()) return a.integer() == b.integer();
  if (a.is_number() && b.is_number()) return a.number() == b.number();
  if (a.kind() != b.kind()) return false;
  spend(std::min(a.shallow_cost(), b.shallow_cost()));
  if (a.is_list()) return a.flavor() == b.flavor() && a.list() == b.list();
  if (!a.is_dict()) return a.is_absent() || &a.object() == &b.object();
  if (a.keys().size() != b.keys().size()) return false;
  for (size_t i = 0; i < a.keys().size(); ++i) {
    if (b.get(a.keys()[i]) != a.values()[i]) return false;
  }
  return true;
}

const Value& Arguments::operator[](size_t index) const {
  static const Value kMissing{};
  return index < positional.size() ? positional[index] : kMissing;
}

void Arguments::bind(std::string_view callee, const std::vector<std::string_view>& parameters) {
  if (positional.size() > parameters.size())
    fail_input("'{}' takes at most {} arguments, not {}", callee, parameters.size(), positional.size());
  spend(std::ssize(named) * std::ssize(parameters));
  for (auto& [name, value] : named) {
    const size_t index = std::find(parameters.begin(), parameters.end(), name) - parameters.begin();
    if (index == parameters.size()) fail_input("'{}' has no parameter '{}'", callee, name);
    positional.resize(std::max(positional.size(), index + 1));
    positional[index] = std::move(value);
  }
  named.clear();
}

Object::Object(int depth) : depth_(nest(depth)) {}

Value Object::call(Arguments&) { fail_input("a {} cannot be called", type_name()); }

void DictBuilder::set(const Value& key, Value value) {
  const size_t position = position_of(key);
  if (position == keys_.size()) {
    keys_.push_back(key);
    values_.emplace_back();
    index_new_keys();
  }
  values_[position] = std::move(value);
}

const Value* DictBuilder::find(const Value& key) const {
  const size_t position = position_of(key);
  return position < keys_.size() ? &values_[position] : nullptr;
}

void DictBuilder::clear() {
  keys_.clear();
  values_.clear();
  index_ = {};
}

Value DictBuilder::build() {
  Value dict;
  dict.kind_ = Value::Kind::dict;
  dict.data_ = std::make_shared<Value::Container>(std::move(*this));
  return dict;
}

size_t DictBuilder::position_of(const Value& key) const {
  const bool is_indexed = keys_.size() > KeyIndex::kFewKeys;
  const auto matches = [&](size_t position) {
    if (is_indexed) spend(1);  // for keys that share a hash
    return keys_[position] == key;
  };
  return index_.find(
      keys_.size(), [&] { return hash_of(key); }, matches);
}

void DictBuilder::index_new_keys() {
  index_.extend(keys_.size(), [&](size_t position) { return hash_of(keys_[position]); });
}

void check_text_size(size_t bytes) {
  if (bytes > kMaxTextBytes) fail_input("the text has grown past {} MiB", kMaxTextBytes >> 20);
}

void append_text(std::string& text, std::string_view more) {
  check_text_size(text.size() + more.size());
  text += more;
}

}  // namespace lathe::jinja
