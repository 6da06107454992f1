#include "text/tokenizer/tokenizer_file.h"

#include <algorithm>

#include "core/error.h"
#include "core/json.h"
#include "core/limits.h"

namespace lathe {
namespace {

// Sequences of steps may nest, but real files stay under 10.
constexpr size_t kMaxNesting = 50;

// Receives nlohmann's SAX events.
class Reader {
 public:
  Reader(Json& root, Vocabulary& vocabulary, MergeList& merges)
      : root_(root), vocabulary_(vocabulary), merges_(merges) {}

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(value); }
  bool number_float(double value, const std::string&) { return add(value); }
  bool binary(Json::binary_t&) { return false; }

  bool parse_error(size_t offset, const std::string&, const Json::exception&) {
    error_offset_ = offset;
    return false;
  }
  size_t error_offset() const { return error_offset_; }

  bool number_unsigned(uint64_t value) {
    if (part_ != Part::vocabulary) return add(value);
    vocabulary_.add(key_, static_cast<int64_t>(value));
    return true;
  }

  bool string(std::string& value) {
    if (part_ == Part::merges) {
      merges_.add_line(value);
    } else if (part_ == Part::merge) {
      merges_.add_half(value);
    } else {
      add(value);
    }
    return true;
  }

  bool key(std::string& key) {
    key_ = key;
    return true;
  }

  bool start_object(size_t) {
    if (!is_model_field("vocab")) return open(Json::object());
    part_ = Part::vocabulary;
    return true;
  }

  bool start_array(size_t) {
    if (part_ != Part::merges && !is_model_field("merges")) return open(Json::array());
    part_ = part_ == Part::merges ? Part::merge : Part::merges;
    merges_before_ = merges_.size();
    return true;
  }

  bool end_object() { return close(); }
  bool end_array() { return close(); }

 private:
  enum class Part { settings, vocabulary, merges, merge };

  bool is_model_field(std::string_view name) const {
    return part_ == Part::settings && open_.size() == 2 && open_.back() == model_ && key_ == name;
  }

  Json& place() {
    if (part_ == Part::vocabulary) fail_input("the id of token '{}' is not a whole number from 0 up", key_);
    if (part_ != Part::settings) fail_input("merge {} is not a pair of tokens", merges_.size() + 1);
    if (open_.empty()) return root_;
    if (++values_ > kMaxJsonValues) fail_input("the JSON has more than {} values", kMaxJsonValues);
    return open_.back()->is_array() ? open_.back()->emplace_back() : (*open_.back())[key_];
  }

  bool add(Json value) {
    place() = std::move(value);
    return true;
  }

  bool open(Json container) {
    if (open_.size() == kMaxNesting) fail_input("the JSON is nested more than {} deep", kMaxNesting);
    Json& opened = place() = std::move(container);
    if (open_.size() == 1) model_ = key_ == "model" ? &opened : nullptr;
    open_.push_back(&opened);
    return true;
  }

  bool close() {
    if (part_ == Part::merge && (merges_.size() != merges_before_ + 1 || merges_.ends_with_half()))
      fail_input("merge {} is not a pair of tokens", merges_before_ + 1);
    if (part_ == Part::settings) open_.pop_back();
    part_ = part_ == Part::merge ? Part::merges : Part::settings;
    return true;
  }

  Json& root_;
  Vocabulary& vocabulary_;
  MergeList& merges_;
  Part part_ = Part::settings;
  std::vector<Json*> open_;
  const Json* model_ = nullptr;
  std::string key_;
  int64_t values_ = 0;
  size_t merges_before_ = 0;
  size_t error_offset_ = 0;
};

}  // namespace

Json parse_tokenizer_file(std::string_view text, const std::string& file, Vocabulary& vocabulary,
                          MergeList& merges) {
  Json root;
  Reader reader(root, vocabulary, merges);
  bool valid = false;
  try {
    valid = Json::sax_parse(text, &reader);
  } catch (const InputError& error) {
    fail_input("{}: {}", file, error.what());
  }
  if (valid) return root;
  const std::string_view before = text.substr(0, reader.error_offset());
  fail_input("{}:{}: not valid JSON. If the file was cut short, download it again.", file,
             1 + std::count(before.begin(), before.end(), '\n'));
}

}  // namespace lathe
