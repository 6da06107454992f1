#include "data/readers/table.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "core/ascii.h"
#include "core/error.h"
#include "data/examples/rows.h"
#include "formats/fields.h"
#include "formats/python_literal.h"

namespace lathe {
namespace {

using State = CellRow::State;

constexpr std::string_view kSeparators = ",\t;|";
constexpr int kMaxTitleLines = 20;

bool is_blank_cell(std::string_view cell) { return trimmed(cell).empty(); }

// Empty for a cell that is too long to be a column's name, which spares copying most cells.
std::string as_name(std::string_view cell) {
  constexpr size_t kLongestName = 64;
  return cell.size() <= kLongestName ? plain_name(cell) : "";
}

// `test` gets each path that the user named.
template <class Test>
bool any_named(const RowKeys& keys, const Test& test) {
  for (const std::string* path :
       {&keys.prompt, &keys.completion, &keys.text, &keys.weight, &keys.system, &keys.input, &keys.history,
        &keys.reasoning, &keys.chosen, &keys.rejected, &keys.label}) {
    if (!path->empty() && test(plain_name(*path))) return true;
  }
  return false;
}

bool is_named_whole(const std::string& plain, const RowKeys& keys) {
  return any_named(keys, [&](const std::string& path) { return path == plain; });
}

bool starts_named_path(const std::string& plain, const RowKeys& keys) {
  return any_named(keys, [&](const std::string& path) { return path.starts_with(plain + "."); });
}

bool each_line_has_tabs(std::string_view text, int64_t tabs) {
  while (!text.empty()) {
    const std::string_view line = text.substr(0, text.find('\n'));
    if (std::count(line.begin(), line.end(), '\t') != tabs) return false;
    text.remove_prefix(std::min(line.size() + 1, text.size()));
  }
  return true;
}

// Empty unless the cell is a list in JSON's or Python's spelling, or else an object.
std::optional<Json> structure_in(std::string_view cell) {
  cell = trimmed(cell);
  if (!cell.starts_with('[') && !cell.starts_with('{')) return {};
  try {
    return parse_literal(cell, "the cell");
  } catch (const InputError&) {
    return {};
  }
}

}  // namespace

TableHeader TableHeader::at(std::string_view start, size_t begin, char separator, const RowKeys& keys) {
  TableHeader header;
  header.dialect_.separator = separator;
  CellRow row = read_cells(start.substr(begin), {separator, true}, true);
  header.span_ = {begin, begin + row.length};
  if (row.state != State::broken) header.names_ = std::move(row.cells);
  for (const std::string& name : header.names_) {
    const std::string plain = plain_name(name);
    header.filled_ += !plain.empty();
    header.evidence_ +=
        is_named_whole(plain, keys) || starts_named_path(plain, keys) ? 2 : is_known_key(plain);
  }
  return header;
}

TableHeader TableHeader::find(std::string_view start, const RowKeys& keys) {
  // A name on a line of its own may be a title, so it wins only if no wider line names a key.
  const auto rank = [](const TableHeader& header) {
    return std::tuple(header.evidence_ > 0 && header.filled_ > 1, header.evidence_, header.filled_,
                      header.width());
  };
  TableHeader best;
  std::map<char, size_t> widest_above;
  size_t begin = 0;
  for (int lines = 0; lines <= kMaxTitleLines && begin < start.size() && !std::get<0>(rank(best));) {
    for (const char separator : kSeparators) {
      TableHeader header = at(start, begin, separator, keys);
      size_t& widest = widest_above[separator];
      // Under a line as wide as itself, one known word is more likely a value than a name.
      if (header.evidence_ == 1 && widest >= std::max<size_t>(header.filled_, 2)) header.evidence_ = 0;
      widest = std::max(widest, header.filled_);
      if (rank(header) > rank(best)) best = std::move(header);
    }
    const size_t end = std::min(start.find('\n', begin), start.size());
    lines += !is_blank_cell(start.substr(begin, end - begin));
    begin = end + 1;
  }
  best.describe_columns(start, keys);
  return best;
}

void TableHeader::describe_columns(std::string_view start, const RowKeys& keys) {
  if (width() == 1) dialect_.separator = kNoSeparator;
  const auto is_padded = [&](size_t begin) {
    const std::vector<std::string> cells = read_cells(start.substr(begin), dialect_, true).cells;
    return cells.size() > 1 && cells[1].starts_with(' ');
  };
  dialect_.is_padded = is_padded(span_.begin) && is_padded(span_.end);

  std::map<std::string, int> uses, seen;
  for (const std::string& name : names_) ++uses[plain_name(name)];
  for (const std::string& name : names_) {
    const std::string plain = plain_name(name);
    // A name used twice gets trailing spaces, so that it makes two keys and matches neither exactly. Reading
    // it is then refused as ambiguous.
    const char* spaces = uses[plain] == 1 ? "" : seen[name]++ == 0 ? " " : "  ";
    columns_.push_back(
        {plain.empty() ? "" : name + spaces,
         starts_named_path(plain, keys) ||
             is_one_of(plain, {"history", "ids", "inputids", "instances", "tools", "functions"}),
         !is_one_of(plain, {"text", "content"}), plain,
         is_known_key(plain) || is_named_whole(plain, keys) || starts_named_path(plain, keys)});
  }
}

bool TableHeader::is_repeated_by(const CellRow& row) const {
  return width() > 1 && std::equal(names_.begin(), names_.end(), row.cells.begin(), row.cells.end(),
                                   [](const std::string& name, const std::string& cell) {
                                     return name == trimmed(without_bom(cell)) ||
                                            (!as_name(cell).empty() && as_name(cell) == as_name(name));
                                   });
}

// The header of a file that was joined on, with its columns in another order, or with more or fewer.
bool TableHeader::is_replaced_by(const CellRow& row) const {
  std::set<std::string> names;
  for (const std::string& cell : row.cells) names.insert(as_name(cell));
  names.erase("");
  int shared = 0;
  for (const Column& column : columns_) {
    const bool is_there = names.erase(column.plain) > 0;
    if (!is_there && (column.is_read || evidence_ == 0)) return false;
    shared += is_there;
  }
  return shared > 1;
}

std::string TableHeader::fault_of(const CellRow& row, std::string_view text) const {
  constexpr const char* kQuote =
      "Put each cell that holds a separator, a quote or a line break between quotes, and double the quotes "
      "inside it.";
  if (row.cells.size() > kMaxColumns)
    return fmt::format("this row has more than {} cells. Remove columns.", kMaxColumns);
  if (row.state == State::broken || (row.state == State::loosely_quoted && row.cells.size() != width()))
    return fmt::format("a quote in this row is out of place, or never closes. {}", kQuote);
  if (is_replaced_by(row)) {
    return "this row is a second header, whose columns differ from the first's. If files were joined here, "
           "name them one by one. If it is data, save the file as JSONL.";
  }
  if (row.cells.size() > width() &&
      !std::all_of(row.cells.begin() + std::ssize(names_), row.cells.end(), is_blank_cell))
    return fmt::format("this row has {} cells, but the header has {}. {}", row.cells.size(), width(), kQuote);
  const int64_t lines = 1 + std::count(text.begin(), text.end() - 1, '\n');
  if (dialect_.separator == '\t' && lines > 1 && each_line_has_tabs(text, std::ssize(names_) - 1)) {
    return fmt::format(
        "this may be one row with a quoted cell, or {} rows with quotes in their text. Save the file as CSV "
        "or JSONL.",
        lines);
  }
  return "";
}

Json TableHeader::object_of(const std::vector<std::string>& cells) const {
  Json row = Json::object();
  auto& members = row.get_ref<Json::object_t&>();
  members.reserve(width());
  for (size_t i = 0; i < std::min(cells.size(), width()); ++i) {
    const Column& column = columns_[i];
    if (column.key.empty()) continue;
    std::optional<Json> value;
    if (column.is_structured) {
      value = is_blank_cell(cells[i]) ? Json() : structure_in(cells[i]);
    } else if (column.may_hold_messages && cells[i].starts_with('[')) {
      value = structure_in(cells[i]);
      if (value && !(is_message_list(*value) && find_any(value->front(), {"content", "value", "tool_calls"})))
        value.reset();
    }
    members.emplace(column.key, value ? std::move(*value) : Json(cells[i]));
  }
  return row;
}

bool holds_only_keys(const CellRow& row) {
  return row.cells.size() > 1 && std::all_of(row.cells.begin(), row.cells.end(), [](const std::string& cell) {
           return is_known_key(as_name(cell));
         });
}

}  // namespace lathe
