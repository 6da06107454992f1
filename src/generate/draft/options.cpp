#include "generate/draft/options.h"

#include <algorithm>

#include "checkpoints/load.h"
#include "core/error.h"

namespace lathe {
namespace {

std::shared_ptr<const Model> open_draft_model(const std::string& name) {
  try {
    return std::make_shared<const Model>(load_model(name));
  } catch (const InputError& error) {
    fail_input("--draft takes ngram or a model: {}", error.what());
  }
}

// Models of one family often name their spare special tokens differently, which does no harm.
void require_same_tokens(const Model& draft, const Model& target) {
  const Tokenizer *ours = target.text.tokenizer.get(), *theirs = draft.text.tokenizer.get();
  if (!ours || !theirs) return;
  for (TokenId id = 0; id < std::min(ours->size(), theirs->size()); ++id) {
    if (ours->is_special(id) || theirs->is_special(id) ||
        ours->token_bytes(id, false) == theirs->token_bytes(id, false))
      continue;
    fail_input(
        "--draft {} has another tokenizer than {}: they differ at token {}. Use a smaller model of the same "
        "family, or --draft ngram.",
        draft.name, target.name, id);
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
