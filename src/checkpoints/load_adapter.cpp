#include "models/adapter_files.h"

#include "core/error.h"
#include "core/json.h"
#include "formats/hub.h"
#include "formats/torch_file.h"
#include "models/lit_llama_adapter.h"

namespace lathe {

AdapterFiles read_adapter(const std::string& name) {
  namespace fs = std::filesystem;
  if (is_lit_llama_adapter(name)) return read_lit_llama_adapter(name);
  const Path folder = resolve_model(name, ModelFiles::weights), config = folder / kAdapterConfigFile,
             weights = folder / kAdapterWeightFile, older_weights = folder / "adapter_model.bin";
  if (!fs::exists(config))
    fail_input("{}: holds no {}. Name an adapter's folder; a whole model goes with --model.", name,
               kAdapterConfigFile);
  return {folder, config.string(), std::make_shared<const Json>(read_json_object(config)),
          !fs::exists(weights) && fs::exists(older_weights) ? read_torch_file(older_weights)
                                                            : read_safetensors(weights)};
}

}  // namespace lathe
