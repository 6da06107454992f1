#include "chat/output/arguments.h"

#include <algorithm>
#include <cctype>

#include "core/ascii.h"
#include "core/error.h"
#include "core/json.h"
#include "core/json_numbers.h"
#include "formats/python_literal.h"
#include "text/schema/document.h"
#include "text/schema/keywords.h"
#include "text/schema/validator.h"
#include "text/utf8.h"

namespace lathe {
namespace {

constexpr std::string_view kBlanks = " \t\r\n";
constexpr size_t kLongestKey = 256;
constexpr int kMaxArgumentNesting = 100;

// The text up to the first of `ends`, if that is short and on one line.
std::optional<std::string> read_key(TextCursor& cursor, std::string_view ends) {
  const size_t size = cursor.rest.substr(0, kLongestKey).find_first_of(ends);
  const std::string_view key = trimmed(cursor.rest.substr(0, size));
  if (size == key.npos || key.empty() || key.find('\n') != key.npos) return std::nullopt;
  cursor.rest.remove_prefix(size);
  return std::string(key);
}

// Up to the end of the brackets that open first, or to a comma or closing bracket outside any.
std::string_view read_balanced(TextCursor& cursor) {
  const std::string_view text = cursor.rest;
  size_t end = 0;
  char quote = 0;
  for (int64_t depth = 0; end < text.size(); ++end) {
    const char c = text[end];
    const bool closes = c == ')' || c == ']' || c == '}';
    if (quote != 0) {
      end += c == '\\';
      if (c == quote) quote = 0;
    } else if (c == '"' || c == '\'') {
      quote = c;
    } else if (c == '(' || c == '[' || c == '{') {
      ++depth;
    } else if (depth == 0 ? closes || c == ',' : closes && --depth == 0) {
      end += closes && end > 0 && std::string_view("([{").find(text[0]) != text.npos;
      break;
    }
  }
  cursor.rest.remove_prefix(std::min(end, text.size()));
  return text.substr(0, end);
}

// Templates that print values with Jinja's own means write True, None and single quotes.
std::optional<Json> json_or_python(std::string_view text) {
  if (auto value = strict_json(text)) return value;
  text = trimmed(text);
  if (is_one_of(text, {"True", "False", "None"})) return text == "None" ? Json() : Json(text == "True");
  if (text.find_first_of("[{('\"") != 0) return std::nullopt;
  try {
    // By way of a list, so that a string alone is read too.
    const Json list = parse_literal(fmt::format("[{}]", text), "an argument");
    return list.size() == 1 ? strict_json(to_line(list[0])) : std::nullopt;
  } catch (const InputError&) {
    return std::nullopt;
  }
}

// A string is written as it is, so 7 may be a number or a string. The tool's schema decides.
class TaggedArguments {
 public:
  explicit TaggedArguments(const Tool& tool) : document_(tool.parameters.get()) {}

  void add(const std::string& key, std::string_view text) {
    Json chosen = std::string(text);
    if (std::optional<Json> other = json_or_python(text); other && !other->is_string()) {
      if (!document_ || fits(document_->root(), key, *other) || !fits(document_->root(), key, chosen))
        std::swap(chosen, *other);
      if (document_ && other_readings_.size() < kMaxOpenReadings)
        other_readings_.emplace_back(key, std::move(*other));
    }
    arguments_[key] = std::move(chosen);
  }

  // Under anyOf or oneOf, only the whole object shows which reading of each value is right.
  Json finish() {
    for (size_t flips = 0; !other_readings_.empty() && flips < size_t{1} << other_readings_.size(); ++flips) {
      Json tried = arguments_;
      for (size_t i = 0; i < other_readings_.size(); ++i) {
        if ((flips >> i & 1) != 0) tried[other_readings_[i].first] = other_readings_[i].second;
      }
      if (satisfies(document_->root(), tried)) return tried;
    }
    return arguments_;
  }

 private:
  static constexpr size_t kMaxOpenReadings = 6;

  bool satisfies(const Json& schema, const Json& value) {
    try {
      return schema::validates(*document_, schema, parse_json_or_null(to_line(value)), budget_);
    } catch (const InputError&) {
      return false;
    }
  }

  // By what `owner` says of this member, itself or through $ref and allOf.
  bool fits(const Json& owner, const std::string& key, const Json& value) {
    if ((budget_.steps -= 10) < 0) return false;
    const std::vector<const Json*> own = document_->member_schemas(owner, key);
    const Json* target = document_->target_of(owner);
    const Json& parts = schema::keyword_or_empty(owner, "allOf");
    return std::all_of(own.begin(), own.end(),
                       [&](const Json* schema) { return satisfies(*schema, value); }) &&
           (!target || fits(*target, key, value)) &&
           std::all_of(parts.begin(), parts.end(), [&](const Json& part) { return fits(part, key, value); });
  }

  const schema::Document* document_;
  schema::Budget budget_{1'000'000};
  Json arguments_ = Json::object();
  std::vector<std::pair<std::string, Json>> other_readings_;
};

std::optional<Json> read_tagged(TextCursor& cursor, const CallFormat& format, const Tool& tool) {
  const std::string_view after_key = format.after_key, after_value = format.after_value;
  const std::string_view end_tag = trimmed(after_value);
  const std::string_view lead = after_key.substr(after_key.find_last_not_of(kBlanks) + 1);
  const std::string_view trail = after_value.substr(0, after_value.find_first_not_of(kBlanks));
  TaggedArguments arguments(tool);
  while (cursor.skip(format.before_key)) {
    const auto key = read_key(cursor, trimmed(after_key).substr(0, 1));
    if (!key || !cursor.skip(after_key)) return std::nullopt;
    // A value may quote its own end tag. The real one has another argument or the end of the call after it.
    std::string_view value = cursor.rest;
    size_t end = value.find(end_tag);
    for (; end != value.npos; end = value.find(end_tag, end + 1)) {
      cursor.rest = value.substr(end + end_tag.size());
      if (TextCursor next = cursor; next.skip(format.before_key) || next.skip(format.closing) ||
                                    (format.allows_several && next.skip(format.between)))
        break;
    }
    if (end == value.npos) return std::nullopt;
    value = value.substr(0, end);
    if (value.starts_with(lead)) value.remove_prefix(lead.size());
    if (value.ends_with(trail)) value.remove_suffix(trail.size());
    arguments.add(*key, value);
  }
  return arguments.finish();
}

std::optional<std::string> read_quoted(TextCursor& cursor, std::string_view quote) {
  const size_t end = cursor.rest.find(quote);
  if (end == std::string_view::npos) return std::nullopt;
  std::string text(cursor.rest.substr(0, end));
  cursor.rest.remove_prefix(end + quote.size());
  return text;
}

std::optional<Json> read_unquoted(TextCursor& cursor, std::string_view quote, int depth) {
  if (cursor.skip(quote)) {
    const auto text = read_quoted(cursor, quote);
    return text ? std::optional<Json>(std::in_place, *text) : std::nullopt;
  }
  const bool is_object = cursor.skip("{");
  if (!is_object && !cursor.skip("[")) return json_or_python(read_balanced(cursor));
  if (depth == kMaxArgumentNesting) return std::nullopt;
  Json items = is_object ? Json::object() : Json::array();
  while (!cursor.skip(is_object ? "}" : "]")) {
    if (!items.empty() && !cursor.skip(",")) return std::nullopt;
    std::optional<std::string> key;
    if (is_object) {
      key = cursor.skip(quote) ? read_quoted(cursor, quote) : read_key(cursor, ":");
      if (!key || !cursor.skip(":")) return std::nullopt;
    }
    std::optional<Json> item = read_unquoted(cursor, quote, depth + 1);
    if (!item) return std::nullopt;
    (key ? items[*key] : items.emplace_back()) = std::move(*item);
  }
  return items;
}

// The closing bracket is left for the format's own texts.
std::optional<Json> read_keyword_arguments(TextCursor& cursor) {
  Json arguments = Json::object();
  while (!TextCursor(cursor).skip(")")) {
    if (!arguments.empty() && !cursor.skip(",")) return std::nullopt;
    const auto key = read_key(cursor, "=,()\"'");
    if (!key || !cursor.skip("=")) return std::nullopt;
    cursor.skip_spaces();
    const std::string_view text = trimmed(read_balanced(cursor));
    std::optional<Json> value = json_or_python(text);
    // LFM2's templates do not escape line breaks.
    if (!value) value = json_or_python(replace_all(text, "\n", "\\n"));
    if (!value) return std::nullopt;
    arguments[*key] = std::move(*value);
  }
  return arguments;
}

}  // namespace

void TextCursor::skip_spaces() { rest.remove_prefix(std::min(rest.find_first_not_of(kBlanks), rest.size())); }

bool TextCursor::skip(std::string_view expected) {
  TextCursor next = *this;
  for (const char c : expected) {
    if (kBlanks.find(c) != kBlanks.npos) continue;
    next.skip_spaces();
    size_t size = next.rest.starts_with(c);
    while (c == kCallIdPlace && size < next.rest.size() &&
           std::isalnum(static_cast<uint8_t>(next.rest[size])))
      ++size;
    if (size == 0) return false;
    next.rest.remove_prefix(size);
  }
  *this = next;
  return true;
}

std::optional<Json> strict_json(std::string_view text) {
  if (parse_json_or_null(text).is_null())
    return trimmed(text) == "null" ? std::optional(Json()) : std::nullopt;
  return parse_json_keeping_digits(text, "a tool call");
}

std::optional<Json> read_braced_json(TextCursor& cursor) {
  cursor.skip_spaces();
  return cursor.rest.starts_with('{') ? strict_json(read_balanced(cursor)) : std::nullopt;
}

std::optional<Json> read_arguments(TextCursor& cursor, const CallFormat& format, const Tool& tool) {
  switch (format.syntax) {
    case ArgumentSyntax::json: return read_braced_json(cursor);
    case ArgumentSyntax::tagged: return read_tagged(cursor, format, tool);
    case ArgumentSyntax::python: return read_keyword_arguments(cursor);
    case ArgumentSyntax::unquoted: break;
  }
  return TextCursor(cursor).skip("{") ? read_unquoted(cursor, format.quote, 0) : std::nullopt;
}

}  // namespace lathe
