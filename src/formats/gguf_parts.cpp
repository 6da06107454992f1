// A GGUF file that llama-gguf-split has cut into parts. The first holds the metadata.
#include "core/ascii.h"
#include "core/error.h"
#include "core/json.h"
#include "formats/gguf_reader.h"
#include "formats/repository_files.h"

namespace lathe {
namespace {

Json split_setting(const GgufContents& part, const char* key) {
  const auto found = part.metadata.find(key);
  return found == part.metadata.end() ? Json() : found->second.to_json();
}

}  // namespace

std::vector<std::string> gguf_part_names(const std::string& name) {
  constexpr std::string_view kEnding = "-00001-of-00002.gguf";
  if (name.size() < kEnding.size()) return {name};
  const std::string stem = name.substr(0, name.size() - kEnding.size());
  const int64_t count = parse_number<int64_t>(name.substr(stem.size() + 10, 5)).value_or(0);
  std::vector<std::string> names;
  for (int64_t i = 1; i <= count && count <= kMaxGgufParts; ++i)
    names.push_back(fmt::format("{}-{:05}-of-{:05}.gguf", stem, i, count));
  return std::ranges::count(names, name) > 0 ? names : std::vector{name};
}

GgufContents read_gguf(const Path& path) {
  GgufContents whole = read_gguf_part(path);
  const Json count = split_setting(whole, "split.count");
  if (count.is_null() || count == 0 || count == 1) return whole;
  const std::vector<std::string> names = gguf_part_names(path.string());
  if (count != names.size()) {
    fail_input(
        "{}: is one of {} parts. Keep their names, which end like -00001-of-00002.gguf. The limit is {}.",
        path.string(), to_line(count).substr(0, 20), kMaxGgufParts);
  }
  constexpr const char* kRemedy = "Put all the parts of one file in one folder.";
  for (size_t i = 0; i < names.size(); ++i) {
    if (!is_present(names[i])) fail_input("{}: this part is missing. {}", names[i], kRemedy);
    GgufContents part = read_gguf_part(names[i]);
    if (split_setting(part, "split.no") != i || split_setting(part, "split.count") != count)
      fail_input("{}: is not part {} of {}. {}", names[i], i + 1, names.size(), kRemedy);
    if (i == 0) {
      whole = std::move(part);
      continue;
    }
    whole.tensors.merge(part.tensors);
    if (!part.tensors.empty())
      fail_input("{}: holds {}, as an earlier part does. {}", names[i], part.tensors.begin()->first, kRemedy);
    if (std::ssize(whole.tensors) > kMaxGgufTensors)
      fail_input("{}: the parts hold more than {} tensors. {}", names[i], kMaxGgufTensors, kRemedy);
  }
  if (split_setting(whole, "split.tensors.count") != whole.tensors.size())
    fail_input("{}: the parts hold {} tensors, unlike split.tensors.count. {}", names[0],
               whole.tensors.size(), kRemedy);
  return whole;
}

}  // namespace lathe
