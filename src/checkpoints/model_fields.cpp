#include "checkpoints/model_fields.h"

namespace lathe {

void add_model_fields(Fields& f, ModelChoice& choice) {
  f.add("--model", choice.model,
        "A folder, a hub name, a GGUF file or a program (default: the adapter's base)")
      .path_like();
  add_quantize_field(f, choice.quantize, "Quantize the model's weight matrices");
  f.add("--any-base", choice.any_base, "Accept an adapter that was trained on other weights");
  add_prompt_style_field(f, choice.prompt_style);
  add_chat_fields(f, choice.chat);
  f.add("--adapter", choice.adapter, "An adapter's folder or hub name, or a .pth file of lit-llama")
      .path_like();
}

Field& add_quantize_field(Fields& f, std::optional<Quantization>& quantize, const std::string& help) {
  return f.choice("--quantize", quantize, quantization_names(), help).unset_as("off");
}

Field& add_prompt_style_field(Fields& f, std::string& style) {
  return f
      .add("--prompt-style", style,
           "Format prompts as alpaca, or by a template file (default: the saved style or template)")
      .path_like();
}

}  // namespace lathe
