#include "text/jinja/print.h"

#include <utf8proc.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "text/jinja/operators.h"
#include "text/jinja/steps.h"
#include "text/utf8.h"

namespace lathe::jinja {
namespace {

using ValueKind = Value::Kind;

// fmt, like Python, prints the shortest digits and turns to an exponent at 1e16 and below 1e-4.
std::string float_text(double number) {
  if (std::isnan(number)) return "nan";
  const std::string text = fmt::format("{}", number);
  return text.find_first_of(".ei") == text.npos ? text + ".0" : text;
}

bool is_printable(char32_t code) {
  const utf8proc_category_t category = utf8proc_category(static_cast<int32_t>(code));
  return code == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

std::string python_escape(uint32_t code) {
  if (is_printable(code)) return "";
  if (code < 0x100) return fmt::format("\\x{:02x}", code);
  return code < 0x10000 ? fmt::format("\\u{:04x}", code) : fmt::format("\\U{:08x}", code);
}

std::string json_escape(uint32_t code, bool ensure_ascii) {
  if (code == '\b' || code == '\f') return code == '\b' ? "\\b" : "\\f";
  if (code >= ' ' && (code < 0x7f || !ensure_ascii)) return "";
  if (code < 0x10000) return fmt::format("\\u{:04x}", code);
  return fmt::format("\\u{:04x}\\u{:04x}", 0xd800 + ((code - 0x10000) >> 10), 0xdc00 + (code & 0x3ff));
}

// `escape` gives an empty string for a character that stands for itself.
template <class Escape>
void write_quoted(std::string& out, std::string_view text, char quote, const Escape& escape) {
  out += quote;
  for (size_t at = 0; at < text.size();) {
    const auto [code, size] = character_at(text, at);
    if (text[at] == quote || code == '\\') {
      out += {'\\', text[at]};
    } else if (code == '\n' || code == '\r' || code == '\t') {
      out += code == '\n' ? "\\n" : code == '\r' ? "\\r" : "\\t";
    } else {
      const std::string escaped = escape(code);
      append_text(out, escaped.empty() ? text.substr(at, size) : escaped);
    }
    at += size;
  }
  out += quote;
}

void write_repr(std::string& out, const Value& value) {
  if (value.is_string()) {
    const std::string& text = value.string();
    const bool double_quotes = text.find('\'') != text.npos && text.find('"') == text.npos;
    write_quoted(out, text, double_quotes ? '"' : '\'', python_escape);
  } else if (value.is_list() || value.is_dict()) {
    const bool tuple = value.flavor() == Value::Flavor::tuple;
    const List& items = value.is_dict() ? value.values() : value.list();
    out += value.is_dict() ? '{' : tuple ? '(' : '[';
    for (size_t i = 0; i < items.size(); ++i) {
      if (i > 0) out += ", ";
      if (value.is_dict()) append_text(out, to_repr(value.keys()[i]) + ": ");
      write_repr(out, items[i]);
    }
    if (tuple && items.size() == 1) out += ',';
    out += value.is_dict() ? '}' : tuple ? ')' : ']';
  } else {
    append_text(out, value.is_defined() ? to_text(value) : "Undefined");
  }
}

class JsonWriter {
 public:
  explicit JsonWriter(const JsonStyle& style) : style_(style) {}

  std::string take() { return std::move(out_); }

  void write(const Value& value, int level) {
    if (value.is_string()) {
      write_string(value.string());
    } else if (value.is_list() || value.is_dict()) {
      write_container(value, level);
    } else {
      append_text(out_, scalar_text(value));
    }
  }

 private:
  static std::string scalar_text(const Value& value) {
    if (value.kind() == ValueKind::none) return "null";
    if (value.kind() == ValueKind::boolean) return value.is_true() ? "true" : "false";
    if (!value.is_number()) value.fail_expected("a value that JSON can hold");
    if (std::isinf(value.number())) return value.number() > 0 ? "Infinity" : "-Infinity";
    return std::isnan(value.number()) ? "NaN" : to_text(value);
  }

  void write_string(std::string_view text) {
    write_quoted(out_, text, '"', [&](char32_t code) { return json_escape(code, style_.ensure_ascii); });
  }

  void start_line(int level) {
    if (!style_.indent) return;
    out_ += '\n';
    for (int i = 0; i < level; ++i) append_text(out_, *style_.indent);
  }

  void write_container(const Value& value, int level) {
    const bool dict = value.is_dict();
    const List& items = dict ? value.values() : value.list();
    std::vector<size_t> order(items.size());
    std::iota(order.begin(), order.end(), 0);
    if (dict && style_.sort_keys)
      std::stable_sort(order.begin(), order.end(),
                       [&](size_t a, size_t b) { return less(value.keys()[a], value.keys()[b]); });
    out_ += dict ? '{' : '[';
    for (const size_t i : order) {
      if (i != order.front()) append_text(out_, style_.item_separator);
      start_line(level + 1);
      if (dict) {
        const Value& key = value.keys()[i];
        write_string(key.is_string() ? key.string() : scalar_text(key));
        append_text(out_, style_.key_separator);
      }
      write(items[i], level + 1);
    }
    if (!items.empty()) start_line(level);
    out_ += dict ? '}' : ']';
  }

  const JsonStyle& style_;
  std::string out_;
};

const Value& format_field(std::string_view name, const Arguments& arguments, size_t& next) {
  spend(1 + std::ssize(arguments.named));
  for (const auto& [key, value] : arguments.named) {
    if (key == name) return value;
  }
  const bool digit = name.size() == 1 && name[0] >= '0' && name[0] <= '9';
  const size_t index = digit ? name[0] - '0' : next++;
  if ((!digit && !name.empty()) || index >= arguments.positional.size())
    fail_input("the format field {{{}}} has no value or is not supported", name);
  return arguments[index];
}

}  // namespace

std::string to_text(const Value& value) {
  switch (value.kind()) {
    case ValueKind::undefined: return "";
    case ValueKind::none: return "None";
    case ValueKind::boolean: return value.is_true() ? "True" : "False";
    case ValueKind::integer: return std::to_string(value.integer());
    case ValueKind::real: return value.digits() ? *value.digits() : float_text(value.number());
    case ValueKind::string: return value.string();
    case ValueKind::object: return fmt::format("<{}>", value.type_name());
    default: return to_repr(value);
  }
}

std::string to_repr(const Value& value) {
  spend(value.deep_cost());
  std::string out;
  write_repr(out, value);
  return out;
}

std::string to_json(const Value& value, const JsonStyle& style) {
  spend(value.deep_cost());
  JsonWriter writer(style);
  writer.write(value, 0);
  return writer.take();
}

std::string to_html(const Value& value) {
  std::string text = to_text(value);
  if (value.flavor() == Value::Flavor::markup) return text;
  constexpr std::pair<std::string_view, std::string_view> kEntities[] = {
      {"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"'", "&#39;"}, {"\"", "&#34;"}};
  for (const auto& [character, entity] : kEntities) text = replace_all(text, character, entity);
  return text;
}

std::string percent_format(std::string_view format, const List& values) {
  std::string out;
  size_t used = 0;
  for (size_t at = 0; at < format.size(); ++at) {
    if (format[at] != '%' || format.substr(++at).starts_with('%')) {
      out += format[at];
      continue;
    }
    const std::string_view conversion = format.substr(at, 1);
    if (conversion != "s" && conversion != "r" && conversion != "d")
      fail_input("the format '{}' is not supported: only %s, %r and %d are", format);
    if (used == values.size()) fail_input("too few values for the format '{}'", format);
    const Value& value = values[used++];
    append_text(out,
                conversion == "r" ? to_repr(value) : to_text(conversion == "d" ? truncated(value) : value));
  }
  if (used < values.size()) fail_input("too many values for the format '{}'", format);
  return out;
}

std::string brace_format(std::string_view format, const Arguments& arguments) {
  std::string out;
  size_t next = 0;
  for (size_t at = 0; at < format.size(); ++at) {
    const std::string_view rest = format.substr(at);
    if (rest.starts_with("{{") || rest.starts_with("}}")) {
      out += format[at++];
    } else if (rest[0] == '{') {
      const size_t close = rest.find('}');
      if (close == rest.npos) fail_input("the format '{}' has an unmatched brace", format);
      append_text(out, to_text(format_field(rest.substr(1, close - 1), arguments, next)));
      at += close;
    } else {
      out += rest[0];
    }
  }
  return out;
}

}  // namespace lathe::jinja
