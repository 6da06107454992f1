#include "train/jobs/start.h"

#include <fmt/ranges.h>

namespace lathe {

void add_start_fields(Fields& f, StartOptions& o) {
  f.add("--adapter", o.adapter, "Go on from this adapter; a run that trains every weight merges it first")
      .path_like()
      .for_trainer();
  f.add("--any-base", o.any_base, "Accept an adapter that was trained on other weights")
      .only_if([&o] { return !o.adapter.empty(); }, "without --adapter")
      .for_trainer();
  f.add_words("--add-tokens", o.tokens,
              "Tokens to add to the vocabulary if it lacks them, and whose embeddings to train")
      .for_trainer();
  f.add("--train-embeddings", o.train_embeddings, "Beside LoRA, train the whole token embedding and LM head")
      .for_trainer();
}

Settings with_start_settings(Settings settings, const StartOptions& options, const AdapterExtras& extras) {
  if (!options.adapter.empty()) settings.push_back({"[the adapter that it started from]", extras.identity});
  if (!options.tokens.empty())
    settings.push_back({"--add-tokens", fmt::to_string(fmt::join(options.tokens, ","))});
  return settings;
}

}  // namespace lathe
