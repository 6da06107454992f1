#include "train/rl/sample_log.h"

#include <algorithm>
#include <fstream>
#include <iomanip>

#include "core/ascii.h"
#include "core/error.h"
#include "core/json.h"
#include "core/json_numbers.h"

namespace lathe {
namespace {

constexpr const char* kSampleFile = "samples.jsonl";
constexpr std::string_view kSampleStart = "{\"step\":";

// The file may be large, so only the start of each line is parsed. A kill may have left half a line.
uintmax_t bytes_up_to(const Path& path, int64_t last_step) {
  uintmax_t bytes = 0;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line) && !file.eof() && line.starts_with(kSampleStart);) {
    const auto step =
        parse_number<int64_t>(line.substr(kSampleStart.size(), line.find(',') - kSampleStart.size()));
    if (!step || *step > last_step) break;
    bytes += line.size() + 1;
  }
  return bytes;
}

}  // namespace

void check_sample_log(const Path& out, const std::vector<Path>& inputs) {
  const Path path = out / kSampleFile;
  std::error_code ignored;
  if (out.empty() || !std::filesystem::is_regular_file(path, ignored)) return;
  std::string start;
  std::ifstream(path) >> std::setw(kSampleStart.size()) >> start;
  const auto is_it = [&](const Path& input) { return std::filesystem::equivalent(input, path, ignored); };
  if (!kSampleStart.starts_with(start) || std::any_of(inputs.begin(), inputs.end(), is_it))
    fail_input("{}: the run would write its samples over this file. Rename it, or choose another --out.",
               path.string());
}

SampleLog::SampleLog(const Path& out, int64_t last_step) : file_(out / kSampleFile, last_step > 0) {
  const Path path = out / kSampleFile;
  std::error_code ignored;  // the flush warns of a file that cannot be written
  if (last_step > 0 && std::filesystem::is_regular_file(path, ignored))
    std::filesystem::resize_file(path, bytes_up_to(path, last_step), ignored);
  flush();
}

void SampleLog::add(int64_t step, int64_t index, const RolloutGroup& group, int64_t sample,
                    const Json& more) {
  const Rollout& answer = group.samples[sample];
  Json row{{"step", step}, {"index", index}, {"sample", sample}};
  row["prompt"] = parse_json_keeping_digits(group.prompt->row, group.prompt->place)["prompt"];
  row["completion"] = answer.text;
  for (const auto& [key, value] : more.items()) row[key] = value;
  row["finish_reason"] = answer.is_truncated ? "length" : "stop";
  row["prompt_ids"] = group.prompt->ids;
  row["ids"] = answer.ids;
  file_.add(to_line(row) + "\n");
}

}  // namespace lathe
