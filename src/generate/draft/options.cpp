#include "generate/draft/options.h"

#include <algorithm>

#include "checkpoints/load.h"
#include "core/error.h"
#include "text/tokenizer/same_tokens.h"

namespace lathe {
namespace {

std::shared_ptr<const Model> open_draft_model(const std::string& name) {
  try {
    return std::make_shared<const Model>(load_model(name));
  } catch (const InputError& error) {
    fail_input("--draft takes ngram or a model: {}", error.what());
  }
}

void require_same_tokens(const Model& draft, const Model& target) {
  if (const auto id = first_differing_token(target.text.tokenizer.get(), draft.text.tokenizer.get())) {
    fail_input(
        "--draft {} has another tokenizer than {}: they differ at token {}. Use a smaller model of the same "
        "family, or --draft ngram.",
        draft.name, target.name, *id);
  }
}

}  // namespace

void add_draft_fields(Fields& f, DraftOptions& options) {
  f.group("Speculative decoding (the output stays the same)");
  f.add("--draft", options.source,
        "Draft tokens from earlier text (ngram), or with a smaller model that has the same tokenizer")
      .path_like();
  f.add("--draft-tokens", options.tokens, {1, 64},
        "Tokens in each draft (default: as many as are likely to pay, which may be none)")
      .only_if([&options] { return !options.source.empty(); }, "without --draft");
}

std::shared_ptr<const Model> load_draft_model(const DraftOptions& options, const Model& target) {
  if (options.source.empty() || options.source == "ngram") return nullptr;
  std::shared_ptr<const Model> model = options.model ? options.model : open_draft_model(options.source);
  require_same_tokens(*model, target);
  return model;
}

}  // namespace lathe
