#include "adapters/new_tokens.h"

#include <algorithm>
#include <set>

#include "adapters/weight_views.h"
#include "core/ascii.h"
#include "core/error.h"
#include "core/json.h"
#include "core/progress.h"
#include "models/block_weights.h"
#include "models/vocabulary_size.h"
#include "text/tokenizer/added_tokens.h"
#include "text/utf8.h"

namespace lathe {
namespace {

// Special tokens end turns and are left out of answers. Others, such as <think>, are text.
bool is_control_token(const std::string& token, const TextFormat& text) {
  if (token.starts_with("<|") && token.ends_with("|>")) return true;
  if (!text.chat) return false;
  try {
    const Json chat = {{{"role", "user"}, {"content", "a"}}, {{"role", "assistant"}, {"content", "b"}}};
    return trimmed(text.chat->render(chat, nullptr, false)).ends_with(token);
  } catch (const InputError&) {
    return false;  // a template reports its own faults when it is used
  }
}

// The tokens that have a row, of those that spell the text.
std::vector<TokenId> parts_of(const std::string& text, const Model& model) {
  std::vector<TokenId> ids = model.text.tokenizer->encode(text, false).ids;
  std::erase_if(ids, [&](TokenId id) { return id >= model.architecture.vocabulary(); });
  return ids;
}

}  // namespace

std::vector<TokenId> add_tokens(Model& model, const std::vector<std::string>& tokens) {
  if (tokens.empty()) return {};
  const TextFormat before = model.required_text();
  std::vector<AddedToken> added;
  std::set<std::string> seen;
  std::set<TokenId> trained;
  std::vector<std::vector<TokenId>> parts;  // of each new token
  std::vector<std::string> fresh;
  for (const std::string& token : tokens) {
    if (trimmed(token).empty() || find_invalid_utf8(token))
      fail_input("--add-tokens: a token is blank or not UTF-8. Separate the tokens with commas or spaces.");
    if (!seen.insert(token).second) continue;
    const std::vector<TokenId> ids = before.tokenizer->encode(token, false).ids;
    const std::optional<TokenId> known = before.tokenizer->find(token);
    if (ids.size() == 1 && (known || trimmed(before.tokenizer->token_bytes(ids[0], true)) == token)) {
      trained.insert(ids[0]);
      continue;
    }
    if (known && std::count(ids.begin(), ids.end(), *known) > 0) {
      trained.insert(*known);  // SentencePiece puts a space before it
      continue;
    }
    added.push_back({.content = token, .special = is_control_token(token, before)});
    if (known) continue;
    fresh.push_back(token);
    parts.push_back(parts_of(token, model));
  }
  if (!added.empty()) model.set_text(with_added_tokens(*before.tokenizer, added), before.chat);
  const Tokenizer& tokenizer = *model.text.tokenizer;
  for (const AddedToken& token : added) trained.insert(tokenizer.find(token.content).value());

  // Many models have spare rows, and then need not grow.
  const int64_t old_rows = model.architecture.vocabulary(), rows = std::max(old_rows, tokenizer.size());
  for (int64_t id = old_rows; id < rows; ++id) trained.insert(static_cast<TokenId>(id));
  resize_vocabulary(model, rows);
  for (const int32_t index : std::set{model.architecture.embedding, model.architecture.head}) {
    const auto found = model.tensors.find(model.graph().parameters[index].name());
    if (found == model.tensors.end()) continue;  // a new model's rows are all random
    const StoredTensor& table = found->second;
    std::vector<TokenId> ids;
    std::vector<float> values;
    for (size_t i = 0; i < fresh.size(); ++i) {
      const std::vector<float> row = mean_row(parts[i].empty() ? table : picked_rows(table, parts[i]));
      ids.push_back(tokenizer.find(fresh[i]).value());
      values.insert(values.end(), row.begin(), row.end());
    }
    replace_tensor(model.graph().parameters[index], model.tensors, found->first,
                   with_rows(resized(table, rows), ids, std::move(values), table.value_type()));
  }
  note(fmt::format("tokens: {} added, {} known already{}", fresh.size(), seen.size() - fresh.size(),
                   rows > old_rows ? fmt::format("; the vocabulary grows from {} to {}",
                                                 format_count(old_rows), format_count(rows))
                                   : ""));
  return {trained.begin(), trained.end()};
}

}  // namespace lathe
