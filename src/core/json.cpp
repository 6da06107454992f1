#include "core/json.h"

#include <algorithm>
#include <unordered_map>

#include "core/error.h"
#include "core/limits.h"

namespace lathe {
namespace {

// Copying and printing values recurse, so depth is bounded. Real files stay under 20.
constexpr int kMaxNesting = 200;

// Before any memory is taken.
void check_extent(std::string_view text, const std::string& file, int64_t line) {
  int depth = 0;
  int64_t values = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    line += c == '\n';
    if (c == '"') {
      in_string = !in_string;
    } else if (in_string) {
      i += c == '\\';
    } else if (c == ']' || c == '}') {
      --depth;
    } else if ((c == '[' || c == '{') && ++depth > kMaxNesting) {
      fail_input("{}:{}: JSON nested more than {} deep. Flatten it.", file, line, kMaxNesting);
    } else if ((c == '[' || c == '{' || c == ',') && ++values > kMostJsonValues) {
      fail_input("{}:{}: JSON with more than {} values. Split it up.", file, line, kMostJsonValues);
    }
  }
}

// The library's message without its error number and position.
std::string cause_of(const std::exception& error) {
  constexpr size_t kLongest = 200;
  const std::string_view message = error.what();
  size_t start = message.find(" - ");
  start = start != message.npos ? start + 3 : message.find("] ") + 2;
  return std::string(message.substr(start, kLongest));
}

// Receives nlohmann's SAX events. Json::parse() would search an object for each new key, in quadratic time.
class Builder {
 public:
  Builder(std::string_view text, const std::string& file, int64_t first_line)
      : text_(text), file_(file), first_line_(first_line), open_(1) {}

  Json take() { return std::move(open_[0].values[0]); }

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(value); }
  bool number_unsigned(uint64_t value) { return add(value); }
  bool number_float(double value, const std::string&) { return add(value); }
  bool string(const std::string& value) { return add(value); }
  bool binary(Json::binary_t&) { return false; }
  bool start_array(size_t) { return open(); }
  bool start_object(size_t) { return open(); }
  bool end_array() { return add(close().values); }

  bool key(const std::string& key) {
    open_.back().keys.push_back(key);
    return true;
  }

  // A key keeps its first place and its last value.
  bool end_object() {
    constexpr size_t kFewKeys = 16;
    Container members = close();
    Json::object_t object;
    object.reserve(members.keys.size());
    std::unordered_map<std::string_view, size_t> places;
    for (size_t i = 0; i < members.keys.size(); ++i) {
      const std::string& key = members.keys[i];
      if (members.keys.size() <= kFewKeys) {
        object[key] = std::move(members.values[i]);
        continue;
      }
      const size_t place = places.try_emplace(key, object.size()).first->second;
      if (place == object.size()) object.emplace_back(key, nullptr);
      object.data()[place].second = std::move(members.values[i]);
    }
    return add(std::move(object));
  }

  bool parse_error(size_t offset, const std::string&, const Json::exception& error) const {
    const std::string_view before = text_.substr(0, std::max<size_t>(offset, 1) - 1);
    fail_input("{}:{}: not valid JSON: {}", file_,
               first_line_ + std::count(before.begin(), before.end(), '\n'), cause_of(error));
  }

 private:
  struct Container {
    std::vector<std::string> keys;  // empty in an array
    Json::array_t values;
  };

  bool add(Json value) {
    open_.back().values.push_back(std::move(value));
    return true;
  }

  bool open() {
    open_.emplace_back();
    return true;
  }

  Container close() {
    Container closed = std::move(open_.back());
    open_.pop_back();
    return closed;
  }

  std::string_view text_;
  const std::string& file_;
  int64_t first_line_;
  std::vector<Container> open_;
};

}  // namespace

Json parse_json(std::string_view text, const std::string& file, int64_t first_line) {
  check_extent(text, file, first_line);
  Builder builder(text, file, first_line);
  Json::sax_parse(text, &builder);
  return builder.take();
}

Json read_json_object(const Path& path) {
  Json value = parse_json(read_small_file(path), path.string());
  if (!value.is_object())
    fail_input("{}: expected a JSON object, found {}", path.string(), value.type_name());
  return value;
}

std::string to_line(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace); }

void write_json(const Path& path, const Json& value) {
  write_file(path, value.dump(2, ' ', false, Json::error_handler_t::replace) + "\n");
}

}  // namespace lathe
