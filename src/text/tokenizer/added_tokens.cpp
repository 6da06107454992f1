#include "text/tokenizer/added_tokens.h"

#include "core/json.h"
#include "text/tokenizer/file_names.h"

namespace lathe {
namespace {

Json entry_of(const AddedToken& token) {
  return {{"content", token.content}, {"single_word", false}, {"lstrip", false},
          {"rstrip", false},          {"normalized", false},  {"special", token.special}};
}

template <class Edit>
void edit_file(FileSet& files, const char* name, const Edit& edit) {
  Json json = files.find(name) ? parse_json_object(*files.find(name), files.path_of(name)) : Json::object();
  edit(json);
  files.contents[name] = to_indented(json);
}

}  // namespace

std::shared_ptr<const Tokenizer> with_added_tokens(const Tokenizer& tokenizer,
                                                   std::vector<AddedToken> tokens) {
  using namespace tokenizer_files;
  auto next = static_cast<TokenId>(tokenizer.size());
  for (AddedToken& token : tokens) {
    const std::optional<TokenId> known = tokenizer.find(token.content);
    token.id = known ? *known : next++;
  }
  FileSet files = tokenizer.files();
  const bool has_json = files.find(kJson) != nullptr;
  if (has_json) {
    edit_file(files, kJson, [&](Json& file) {
      for (const AddedToken& token : tokens) {
        Json entry{{"id", token.id}};
        entry.update(entry_of(token));
        file["added_tokens"].push_back(std::move(entry));
      }
    });
  }
  // Without a tokenizer.json, this list is the only place for a token's flags, and it must then be whole.
  edit_file(files, kConfig, [&](Json& file) {
    const char* key = "added_tokens_decoder";
    if (!file.contains(key) && has_json) return;
    if (!file.contains(key) && files.find(kAddedTokens)) {
      const Json earlier = parse_json_object(*files.find(kAddedTokens), files.path_of(kAddedTokens));
      for (const auto& [content, id] : earlier.items()) {
        Json& entry = file[key][to_line(id)] =
            entry_of({content, 0, tokenizer.is_special(id.get<TokenId>())});
        entry["normalized"] = !entry["special"].get<bool>();
      }
    }
    if (!file.contains(key) && files.find(kSpecialTokens))
      file.update(parse_json_object(*files.find(kSpecialTokens), files.path_of(kSpecialTokens)));
    for (const AddedToken& token : tokens) file[key][std::to_string(token.id)] = entry_of(token);
  });
  return Tokenizer::load(std::move(files));
}

}  // namespace lathe
