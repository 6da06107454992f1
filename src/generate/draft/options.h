#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "core/options/fields.h"

namespace lathe {

struct Model;

// The longest draft whose length is chosen. With the last token, it is 18 rows: three of the CPU's tiles.
constexpr int64_t kMostDraftTokens = 17;

// Speculative decoding.
struct DraftOptions {
  std::string source;                  // empty for none, "ngram", or the name of a draft model
  int64_t tokens = 0;                  // in each draft; default: as many as are likely to pay, maybe none
  std::shared_ptr<const Model> model;  // default: loaded from `source`

  bool operator==(const DraftOptions&) const = default;
  int64_t most_tokens() const { return source.empty() ? 0 : tokens > 0 ? tokens : kMostDraftTokens; }
};

void add_draft_fields(Fields& fields, DraftOptions& options);

// Null for no drafts and for n-gram drafts. Throws InputError if its tokens are not those of `target`.
std::shared_ptr<const Model> load_draft_model(const DraftOptions& options, const Model& target);

}  // namespace lathe
