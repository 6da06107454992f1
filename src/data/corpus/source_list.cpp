#include "data/corpus/source_list.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "core/ascii.h"
#include "core/error.h"
#include "data/readers/data_files.h"
#include "formats/megatron/corpus_file.h"
#include "formats/repository_files.h"
#include "text/text_file.h"

namespace lathe {
namespace {

namespace fs = std::filesystem;

// Empty pieces are left out.
std::vector<std::string> pieces_of(std::string_view text, std::string_view separators) {
  std::vector<std::string> pieces;
  for (size_t at = 0; (at = text.find_first_not_of(separators, at)) != text.npos; at += pieces.back().size())
    pieces.emplace_back(text.substr(at, text.find_first_of(separators, at) - at));
  return pieces;
}

bool is_number(std::string_view word) { return parse_number<double>(word).has_value(); }
bool is_source(const Path& path) { return is_present(path) || names_corpus(path); }

std::optional<double> weight_of(std::string_view word) {
  const auto weight = parse_number<double>(word);
  return weight && *weight >= 0 && *weight < 1e100 ? weight : std::nullopt;
}

ListedSource source_at(const Path& path, std::optional<double> weight) {
  if (is_hub_dataset(path)) return {{path}, false, weight};
  if (names_corpus(path)) return {{path}, true, weight};
  std::error_code error;
  if (!fs::exists(path, error) && !error)
    fail_input("{0}: No such file or directory, and no corpus {0}.idx. Check the path.", path.string());
  if (!fs::is_directory(path, error)) return {{path}, false, weight};
  std::set<Path> prefixes;
  for (const fs::directory_entry& entry : fs::directory_iterator(path, error)) {
    const bool is_hidden = entry.path().filename().string().starts_with('.');
    if (!is_hidden && entry.path().extension() == ".idx") prefixes.insert(corpus_prefix(entry.path()));
  }
  if (prefixes.empty() && !data_in_folder(path).empty()) return {{path}, false, weight};
  if (prefixes.empty())
    fail_input(
        "{}: is a folder with no corpus in it, and no JSON, JSONL, CSV, TSV, Parquet, Arrow or text file. "
        "Name a file.",
        path.string());
  return {{prefixes.begin(), prefixes.end()}, true, weight};
}

}  // namespace

std::vector<ListedSource> list_sources(const std::vector<std::string>& words) {
  std::vector<ListedSource> sources;
  if (words.empty()) return sources;
  // A list that a script has put in quotes.
  if (words.size() == 1 && !is_source(words[0])) {
    const std::vector<std::string> parts = pieces_of(words[0], " \t\n");
    if (parts.size() > 1 && is_number(parts[0])) return list_sources(parts);
  }
  if (words.size() == 1 || !is_number(words[0]) || is_source(words[0])) {
    for (const std::string& word : words) {
      if (words.size() > 1 && is_number(word) && !is_source(word))
        fail_input("the weight {} follows a path that has none. Put a weight before every path, or none.",
                   word);
      sources.push_back(source_at(word, {}));
    }
    return sources;
  }
  for (size_t i = 0; i < words.size(); i += 2) {
    const std::optional<double> weight = weight_of(words[i]);
    if (!weight || i + 1 == words.size())
      fail_input("expected a weight of 0 or more and then a path, as in '0.7 web 0.3 code', at '{}'.",
                 words[i]);
    if (*weight > 0) sources.push_back(source_at(words[i + 1], weight));
  }
  if (sources.empty()) fail_input("every weight of the data is 0. Raise one.");
  return sources;
}

std::vector<std::string> read_source_list(const Path& file) {
  std::vector<std::string> words;
  for (const std::string& line : pieces_of(decode_text_file(file), "\n")) {
    std::vector<std::string> row = pieces_of(line, " \t");
    if (row.empty() || row[0].starts_with('#')) continue;
    // In `WEIGHT PREFIX NAME`, the name is only a label.
    if (row.size() == 3 && is_number(row[0]) && !is_number(row[2])) row.pop_back();
    words.insert(words.end(), row.begin(), row.end());
  }
  if (words.empty()) fail_input("{}: lists no data. Write 'WEIGHT PREFIX' on each line.", file.string());
  return words;
}

std::array<int64_t, 4> split_bounds(const std::string& split, int64_t count) {
  const std::vector<std::string> words = pieces_of(split, ",/ ");
  std::array<double, 3> weights{};
  const auto separators =
      std::count_if(split.begin(), split.end(), [](char c) { return c == ',' || c == '/'; });
  bool is_valid = words.size() <= weights.size() && separators < std::ssize(words);
  for (size_t i = 0; is_valid && i < words.size(); ++i) {
    weights[i] = weight_of(words[i]).value_or(-1);
    is_valid = weights[i] >= 0;
  }
  if (!is_valid || weights[0] == 0) {
    fail_input(
        "--split {}: expected up to three weights, for training (above 0), validation and test, such as "
        "98,1,1.",
        split);
  }
  std::array<int64_t, 4> bounds{};
  double share = 0;
  for (size_t i = 0; i < weights.size(); ++i) {
    share += weights[i] / (weights[0] + weights[1] + weights[2]);
    bounds[i + 1] = std::llrint(share * static_cast<double>(count));  // halves go to even, as in Megatron-LM
  }
  return bounds;
}

}  // namespace lathe
