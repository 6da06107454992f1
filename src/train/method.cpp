#include "train/method.h"

#include "core/error.h"
#include "graph/passes/adapt.h"
#include "graph/passes/quantize.h"

namespace lathe {

const std::vector<std::pair<std::string, Method>>& method_names() {
  static const std::vector<std::pair<std::string, Method>> kNames = {{"lora", Method::lora},
                                                                     {"full", Method::full},
                                                                     {"adapter", Method::adapter},
                                                                     {"adapter-v2", Method::adapter_v2}};
  return kNames;
}

const std::string& name_of(Method method) { return method_names()[static_cast<size_t>(method)].first; }

double default_learning_rate(Method method) {
  switch (method) {
    case Method::lora: return 2e-4;
    case Method::adapter: return 3e-3;
    case Method::adapter_v2: return 1e-3;
    case Method::full: break;
  }
  return 2e-5;
}

double post_training_rate(Method method) { return method == Method::full ? 1e-6 : 1e-5; }

void check_method(Method method, std::optional<Quantization> quantize) {
  if (method == Method::full && quantize)
    fail_input(
        "--quantize holds frozen weights as integers, and --method full trains them all. Leave it out, or "
        "use --method lora, adapter or adapter-v2.");
}

void apply_method(Model& model, Method method, const LoraOptions& lora,
                  std::optional<Quantization> quantize) {
  check_method(method, quantize);
  if (quantize) lathe::quantize(model.graph(), *quantize);
  if (method == Method::full) return train_everything(model.graph());
  method == Method::lora ? add_adapter(model, lora) : add_prompts(model, method == Method::adapter_v2);
}

}  // namespace lathe
