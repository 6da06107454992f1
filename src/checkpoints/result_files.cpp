#include "checkpoints/result_files.h"

#include <fmt/ranges.h>

#include <span>

#include "adapters/adapter_files.h"
#include "core/progress.h"
#include "formats/repository_files.h"
#include "text/tokenizer/tokenizer.h"

namespace lathe {

FileGroup result_files(const Path& folder, bool adapter) {
  FileGroup files{folder, "result"};
  files.names = adapter ? std::vector<Path>{kAdapterWeightFile, kAdapterConfigFile}
                        : std::vector<Path>{"model.safetensors", "config.json", "generation_config.json"};
  for (const Path& name : Tokenizer::file_names()) files.names.push_back(name);
  return files;
}

Path set_aside_folder(const Path& folder, int number) { return folder / fmt::format("set-aside-{}", number); }

void account_for_displaced_files(const FileGroup& files, const Path& staging, bool overwrite) {
  std::vector<std::string> displaced;
  for (const Path& name : std::span(files.names).subspan(1)) {
    const Path old = files.folder / name, fresh = staging / name;
    if (std::filesystem::is_regular_file(old) && (!is_present(fresh) || read_file(old) != read_file(fresh)))
      displaced.push_back(name.string());
  }
  if (displaced.empty()) return;
  const std::string list = fmt::format("{}", fmt::join(displaced, ", "));
  if (overwrite) return note(fmt::format("removing the earlier {} from {}", list, files.folder.string()));
  int number = 1;
  while (is_present(set_aside_folder(files.folder, number))) ++number;
  const Path aside = set_aside_folder(files.folder, number);
  for (const std::string& name : displaced) {
    make_folder((aside / name).parent_path());
    write_file(aside / name, read_file(files.folder / name));
  }
  warn(fmt::format("{} would change how the new weights load, and went to {}", list, aside.string()));
}

void publish_result(const FileGroup& files, const std::function<void(const Path& folder)>& write,
                    bool overwrite) {
  const Path weights = files.folder / files.names.front();
  std::error_code ignored;
  if (std::filesystem::exists(weights, ignored))
    note(fmt::format("replacing the earlier {}", weights.string()));
  publish(files, [&](const Path& staging) {
    write(staging);
    account_for_displaced_files(files, staging, overwrite);
  });
}

}  // namespace lathe
