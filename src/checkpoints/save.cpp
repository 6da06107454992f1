#include "checkpoints/save.h"

#include "core/error.h"

namespace lathe {

namespace fs = std::filesystem;

void check_result_folder(const Path& folder, bool adapter, bool may_replace) {
  std::error_code ignored;
  if (fs::exists(folder, ignored) && !fs::is_directory(folder))
    fail_input("{}: is a file. --out names a folder.", folder.string());
  const auto refuse_any = [&](const std::vector<Path>& names, const char* other_remedy) {
    for (const Path& name : names) {
      if (fs::exists(folder / name, ignored))
        fail_input("{}: already holds {}. Choose another --out{}.", folder.string(), name.string(),
                   other_remedy);
    }
  };
  // Weights of another kind would stay beside the new ones, and loaders would mix the two.
  refuse_any({adapter ? "model.safetensors" : "adapter_model.safetensors", "model.safetensors.index.json"},
             "");
  if (may_replace) return;
  refuse_any(adapter ? std::vector<Path>{"adapter_model.safetensors", "adapter_config.json"}
                     : std::vector<Path>{"model.safetensors", "config.json", "generation_config.json"},
             ", or pass --overwrite");
  refuse_any(Tokenizer::file_names(), ", or pass --overwrite");
}

}  // namespace lathe
