#include "export/gguf_general.h"

#include "core/ascii.h"
#include "text/utf8.h"

namespace lathe {
namespace {

bool strips_after_special_tokens(const Model& model) {
  const Tokenizer* tokenizer = model.text.tokenizer.get();
  if (!tokenizer) return false;
  const auto strips = [&](const std::string& token) {
    return tokenizer->find(token) &&
           tokenizer->encode(token + "\na", false).ids == tokenizer->encode(token + "a", false).ids;
  };
  return strips("<|user|>") || strips("<|end|>");
}

// llama.cpp strips the white space after special tokens, as Phi-3's tokenizer does, if the name mentions
// Phi-3.
std::string name_in_file(const Model& model, const Path& out) {
  std::string name = repair_utf8(out.stem().string());
  const bool strips = strips_after_special_tokens(model);
  for (const std::string_view mention : {"phi-3", "phi3"}) {
    if (strips && lower_case(name).find(mention) != name.npos) return name;
    for (size_t at; (at = lower_case(name).find(mention)) != name.npos;)
      name.replace(at + 3, mention.size() - 4, " ");
  }
  return strips ? name + " (Phi-3)" : name;
}

}  // namespace

void add_general_keys(GgufFile& file, const Model& model, const Path& out, const GgufContents* base) {
  file.add_text("general.name", name_in_file(model, out));
  file.add_count("general.quantization_version", 2);
  if (!base) return;
  for (const auto& [key, value] : base->metadata) {
    if (key.starts_with("general.") && !file.has(key) && key != "general.alignment" && key != "general.uuid")
      file.add(key, value.type, std::string(value.bytes));
  }
}

}  // namespace lathe
