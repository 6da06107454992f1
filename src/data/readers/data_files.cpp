#include "data/readers/data_files.h"

#include <algorithm>
#include <map>
#include <set>

#include "core/ascii.h"
#include "core/error.h"
#include "core/progress.h"

namespace lathe {
namespace {

namespace fs = std::filesystem;

Path without_compression(Path path) {
  while (is_one_of(lower_case(path.extension().string()), {".gz", ".gzip", ".zst", ".zstd"}))
    path.replace_extension();
  return path;
}

// What lies beside a published data set, and what Spark, Windows and Excel leave in folders.
bool is_packaging(const Path& file) {
  const std::string name = lower_case(file.filename().string());
  return name.starts_with("~$") ||
         is_one_of(name.substr(0, name.find('.')), {"readme", "license", "licence"}) ||
         is_one_of(name, {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json",
                          "_success", "_metadata", "_common_metadata", "desktop.ini", "thumbs.db"});
}

// A folder that a link leads to again, as "latest" might, is listed once.
void list_visible(const Path& folder, std::set<Path>& seen, std::vector<Path>& files) {
  std::error_code error, ignored;
  if (!seen.insert(fs::weakly_canonical(folder, ignored)).second) return;
  std::set<Path> entries;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::end(entry); entry.increment(error))
    entries.insert(entry->path());
  if (error)
    fail_input("{}: cannot list its files: {}. Name them one by one.", folder.string(), error.message());
  for (const Path& path : entries) {
    const std::string name = path.filename().string();
    if (name.starts_with('.') || name == "__MACOSX") continue;
    if (fs::is_directory(path, ignored)) {
      list_visible(path, seen, files);
    } else if (!is_packaging(name)) {
      files.push_back(path);
    }
  }
}

std::vector<Path> visible_files(const Path& folder) {
  std::set<Path> seen;
  std::vector<Path> files;
  list_visible(folder, seen, files);
  return files;
}

std::vector<Path> data_among(const std::vector<Path>& files) {
  std::vector<Path> rows, texts;
  for (const Path& file : files) {
    // What datasets' map() and shuffle() leave beside the rows that they started from.
    if (file.extension() == ".arrow" && file.filename().string().starts_with("cache-")) continue;
    if (const auto format = format_by_name(file)) (format == DataFormat::text ? texts : rows).push_back(file);
  }
  return rows.empty() ? texts : rows;
}

bool has_word(const Path& path, std::initializer_list<std::string_view> words) {
  constexpr std::string_view kLetters = "abcdefghijklmnopqrstuvwxyz";
  const std::string name = lower_case(path.string());
  for (size_t begin = 0, end = 0; (begin = name.find_first_of(kLetters, end)) != name.npos;) {
    end = name.find_first_not_of(kLetters, begin);
    if (is_one_of(name.substr(begin, end - begin), words)) return true;
  }
  return false;
}

// Training on a dataset's test split would silently contaminate its scores.
void refuse_mixed_splits(const Path& folder, const std::vector<Path>& files) {
  Path training, held_out;
  for (const Path& file : files) {
    const Path name = file.lexically_relative(folder);
    if (has_word(name, {"train", "training"})) {
      training = name;
    } else if (has_word(name, {"test", "valid", "validation", "val", "dev", "eval"})) {
      held_out = name;
    }
  }
  if (training.empty() || held_out.empty()) return;
  fail_input("{}: holds both training data ({}) and held-out data ({}). Name the files that you mean.",
             folder.string(), training.string(), held_out.string());
}

// Such as a.jsonl beside a.jsonl.gz or a.csv.
void warn_of_copies(const std::vector<Path>& files) {
  std::map<Path, Path> by_stem;
  for (const Path& file : files) {
    const auto [other, is_new] = by_stem.try_emplace(without_compression(file).replace_extension(), file);
    if (is_new) continue;
    return warn(fmt::format("{} and {} are both read. If one is a copy, name the files that you mean.",
                            other->second.string(), file.string()));
  }
}

std::vector<Path> read_folder(const Path& folder) {
  const std::vector<Path> all = visible_files(folder);
  std::vector<Path> data = data_among(all);
  if (data.empty()) {
    fail_input(
        "{}: is a folder with no JSON, JSONL, CSV, TSV, Parquet, Arrow or text file in it{}. Name a file in "
        "one of those "
        "formats.",
        folder.string(), all.empty() ? "" : fmt::format(" (found {})", all[0].filename().string()));
  }
  refuse_mixed_splits(folder, data);
  warn_of_copies(data);
  if (data.size() < all.size()) {
    const Path& other = *std::mismatch(data.begin(), data.end(), all.begin()).second;
    warn(fmt::format("{}: left out {} of {} files, such as {}. Name them if they are data too.",
                     folder.string(), all.size() - data.size(), all.size(),
                     other.lexically_relative(folder).string()));
  }
  return data;
}

std::vector<Path> local_files(const Path& path) {
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  if (error) fail_input("{}: {}. Check the path.", path.string(), error.message());
  return fs::is_directory(status) ? read_folder(path) : std::vector{path};
}

}  // namespace

std::string data_extension(const Path& path) {
  return lower_case(without_compression(path).extension().string());
}

std::optional<DataFormat> format_by_name(const Path& path) {
  const std::string extension = data_extension(path);
  if (is_one_of(extension, {".json", ".jsonl", ".ndjson"})) return DataFormat::json;
  if (is_one_of(extension, {".txt", ".text", ".md"})) return DataFormat::text;
  if (is_one_of(extension, {".csv", ".tsv"})) return DataFormat::table;
  if (is_one_of(extension, {".parquet", ".parq", ".pq", ".arrow", ".arrows", ".feather"}))
    return DataFormat::columns;
  return {};
}

std::string place_in(const Path& file, int64_t line) {
  return fmt::format("{}:{}{}", file.string(), format_by_name(file) == DataFormat::columns ? " row " : "",
                     line);
}

const char* unit_of_places(const Path& file) {
  return format_by_name(file) == DataFormat::columns ? "row" : "line";
}

std::vector<Path> data_in_folder(const Path& folder) { return data_among(visible_files(folder)); }

std::vector<Path> data_files(const std::vector<Path>& paths, DatasetSplit split) {
  std::vector<Path> files;
  for (const Path& path : paths) {
    const std::vector<Path> found = is_hub_dataset(path) ? fetch_dataset(path, split) : local_files(path);
    files.insert(files.end(), found.begin(), found.end());
  }
  return files;
}

}  // namespace lathe
