#include "eval/results_file.h"

#include <csv.h>

#include <algorithm>
#include <cmath>

#include "core/ascii.h"
#include "core/error.h"
#include "core/json.h"
#include "data/examples/prompts.h"
#include "data/readers/records.h"

namespace lathe {
namespace {

Json result_columns(Metric metric, const TaskRow& row, const RowResult& result) {
  if (metric == Metric::loss)
    return {{"loss", result.loss / result.tokens}, {"tokens", std::llround(result.tokens)}};
  Json columns{{"prediction", result.prediction}, {"correct", result.is_correct}};
  if (generates(metric)) {
    columns["finish_reason"] = result.is_cut ? "length" : "stop";
    return columns;
  }
  columns["correct_norm"] = result.is_correct_by_character;
  Json& scored = columns["logprobs"] = Json::array();
  for (size_t i = 0; i < result.log_probs.size(); ++i)
    scored.push_back(Json::array({(*row.choices)[i].text, std::round(result.log_probs[i] * 1e6) / 1e6}));
  return columns;
}

// The row's own columns keep their names.
void add_columns(Json& row, const Json& columns, const std::string& prefix) {
  for (const auto& [key, value] : columns.items()) {
    std::string name = prefix + key;
    while (row.contains(name)) name.insert(0, "eval_");
    row[name] = value;
  }
}

std::string csv_line(const std::vector<std::string>& cells) {
  std::string line;
  for (const std::string& cell : cells) {
    std::string quoted(2 * cell.size() + 2, '\0');
    quoted.resize(csv_write(quoted.data(), quoted.size(), cell.data(), cell.size()));
    line += (line.empty() ? "" : ",") + quoted;
  }
  return line + "\n";
}

void write_csv(AtomicFile& file, const std::vector<Json>& rows) {
  std::vector<std::string> names;
  for (const Json& row : rows) {
    for (const auto& column : row.items()) {
      if (std::find(names.begin(), names.end(), column.key()) == names.end()) names.push_back(column.key());
    }
  }
  file.write(csv_line(names));
  for (const Json& row : rows) {
    std::vector<std::string> cells;
    for (const std::string& name : names) {
      const Json value = row.value(name, Json());
      cells.push_back(value.is_string() ? value.get<std::string>() : value.is_null() ? "" : to_line(value));
    }
    file.write(csv_line(cells));
  }
}

}  // namespace

void check_results_file(const Path& out, bool overwrite, const std::vector<Path>& data,
                        const ReadOptions& reading) {
  if (!is_one_of(lower_case(out.extension().string()), {".jsonl", ".csv"}) ||
      std::filesystem::is_directory(out))
    fail_input("--out {}: name a .jsonl or a .csv file.", out.string());
  require_rereadable(data, "--out");
  for (const Path& file : data) {
    if (std::error_code ignored; std::filesystem::equivalent(file, out, ignored))
      fail_input("--out {}: would replace the data. Choose another name.", out.string());
    if (!holds_rows(file, reading.encoding))
      fail_input("{}: is plain text, so it has no rows to write to --out.", file.string());
  }
  if (!overwrite && std::filesystem::exists(out))
    fail_input("{}: exists already. Choose another --out, or pass --overwrite.", out.string());
  if (out.has_parent_path()) make_folder(out.parent_path());
  const AtomicFile probe(out);
}

void write_results_file(const Path& out, const std::vector<Path>& data, const ReadOptions& reading,
                        const Task& task, std::span<const RowResult> own, std::span<const RowResult> base) {
  std::vector<Json> rows;
  int64_t number = 0;
  for (const Path& path : data) {
    for (RecordFile file(path, true, reading);; file.next_block()) {
      for (int64_t i = 0; i < file.size() && rows.size() < task.rows.size(); ++i) {
        const size_t index = rows.size();
        if (task.rows[index].number != number++) continue;  // it had nothing to score
        file.visit(i, [&](const Json& row) { rows.push_back(row); });
        add_columns(rows.back(), result_columns(task.metric, task.rows[index], own[index]), "");
        if (!base.empty())
          add_columns(rows.back(), result_columns(task.metric, task.rows[index], base[index]), "base_");
      }
      if (file.is_last_block()) break;
    }
  }
  AtomicFile file(out);
  if (lower_case(out.extension().string()) == ".csv") {
    write_csv(file, rows);
  } else {
    for (const Json& row : rows) file.write(to_line(row) + "\n");
  }
  file.commit();
}

}  // namespace lathe
