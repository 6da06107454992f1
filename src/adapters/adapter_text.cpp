#include "adapters/adapter_text.h"

#include "chat/prompt_style.h"
#include "core/json.h"
#include "models/vocabulary_size.h"
#include "text/tokenizer/file_names.h"

namespace lathe {
namespace {

// Those of the base's files that the adapter's leave in force.
void add_base_files(FileSet& files, const TextFormat& base) {
  using namespace tokenizer_files;
  const bool has_vocabulary = files.find(kJson) || files.find(kSentencePiece),
             has_config = files.find(kConfig), has_template = ChatTemplate::load(files).has_value();
  for (const auto& [name, bytes] : base.tokenizer->files().contents) {
    const bool is_template = name == kChatTemplate || name == kToolTemplate;
    const bool is_replaced = is_template              ? has_template
                             : name == kSpecialTokens ? has_config
                             : name == kConfig        ? false
                                                      : has_vocabulary;
    if (!is_replaced) files.contents.emplace(name, bytes);
  }
  // The base may keep its template in the config that was replaced.
  if (!has_template && has_config && base.chat) files.contents.emplace(kChatTemplate, base.chat->source());
}

}  // namespace

bool use_adapter_text(Model& model, const Path& folder) {
  FileSet files = FileSet::read(folder, Tokenizer::file_names());
  if (files.contents.empty()) return false;
  const bool only_template = files.contents.size() == 1 && files.find(tokenizer_files::kChatTemplate);
  if (!files.find(tokenizer_files::kJson) && !files.find(tokenizer_files::kSentencePiece))
    model.required_text();
  if (model.text.tokenizer) add_base_files(files, model.text);
  // The model's type may decide the tokenizer's class, as it did when the adapter was trained.
  // The base's own settings have been through that, or come from a GGUF file, where the type has no say.
  const std::string* settings = files.find(tokenizer_files::kConfig);
  if (!model.text.tokenizer || !settings ||
      *settings != model.text.tokenizer->files().contents.at(tokenizer_files::kConfig))
    files.contents[tokenizer_files::kModelConfig] = to_line(*model.config);
  std::optional<ChatTemplate> chat = ChatTemplate::load(files);
  std::shared_ptr<const Tokenizer> tokenizer = Tokenizer::load(std::move(files));
  const std::optional<TokenId> base_end = model.text.end_of_text;
  model.set_text(std::move(tokenizer), std::move(chat));
  if (model.text.end_of_text && model.text.end_of_text != base_end)
    set_config(model, "eos_token_id", *model.text.end_of_text);
  return !(only_template && has_prompt_style(model.text));
}

}  // namespace lathe
