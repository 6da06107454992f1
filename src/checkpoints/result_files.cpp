#include "checkpoints/result_files.h"

#include <fmt/format.h>

#include "adapters/adapter_files.h"
#include "core/progress.h"
#include "text/tokenizer/tokenizer.h"

namespace lathe {

FileGroup result_files(const Path& folder, bool adapter) {
  FileGroup files{folder, "result"};
  files.names = adapter ? std::vector<Path>{kAdapterWeightFile, kAdapterConfigFile}
                        : std::vector<Path>{"model.safetensors", "config.json", "generation_config.json"};
  for (const Path& name : Tokenizer::file_names()) files.names.push_back(name);
  return files;
}

void publish_result(const FileGroup& files, const std::function<void(const Path& folder)>& write) {
  const Path weights = files.folder / files.names.front();
  std::error_code ignored;
  if (std::filesystem::exists(weights, ignored))
    note(fmt::format("replacing the earlier {}", weights.string()));
  publish(files, write);
}

}  // namespace lathe
