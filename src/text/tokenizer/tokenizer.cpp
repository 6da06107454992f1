#include "text/tokenizer/tokenizer.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "core/error.h"
#include "core/limits.h"
#include "text/tokenizer/file_names.h"
#include "text/tokenizer/merge_files.h"
#include "text/tokenizer/stages/rewriters.h"
#include "text/tokenizer/tokenizer_parts.h"
#include "text/utf8.h"

namespace lathe {
namespace {

// For a tokenizer.json that comes with no config.
constexpr const char* kUsualEndTokens[] = {"<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"};

std::vector<AddedToken> sorted_by_id(std::vector<AddedToken> tokens) {
  std::stable_sort(tokens.begin(), tokens.end(), [](const auto& a, const auto& b) { return a.id < b.id; });
  return tokens;
}

class StagedTokenizer : public Tokenizer {
 public:
  StagedTokenizer(TokenizerParts parts, TokenizerConfig config, FileSet files, const std::string& file_name,
                  std::function<std::string()> make_json = {})
      : parts_(std::move(parts)),
        files_(std::move(files)),
        make_json_(std::move(make_json)),
        size_(parts_.vocabulary->size()) {
    add_listed_tokens(config);
    for (const char* content : kUsualEndTokens) {
      if (config.original.empty() && added_ids_.contains(content))
        config.named_tokens.emplace("eos_token", AddedToken{content});
    }
    add_special_tokens(config);
    const auto id_of = [&](const char* role) {
      const auto named = config.named_tokens.find(role);
      return named == config.named_tokens.end() ? std::nullopt : id_of_token(named->second.content);
    };
    bos_ = id_of("bos_token");
    eos_ = id_of("eos_token");
    if (config.add_bos.value_or(false) && bos_) parts_.before_text = {*bos_};
    if (config.add_eos.value_or(false) && eos_) parts_.after_text = {*eos_};
    if (config.original.empty() && !bos_ && parts_.before_text.size() == 1) bos_ = parts_.before_text[0];
    for (const auto* ids : {&parts_.before_text, &parts_.after_text}) {
      for (const TokenId id : *ids) {
        if (id < 0 || id >= size_)
          fail_input("{}: the post-processor adds id {}, which has no token", file_name, id);
      }
    }
    chain_stages(config.split_special_tokens);
    files_.contents[tokenizer_files::kConfig] = config.to_file();
  }

  Encoding encode(std::string_view text, bool add_special) const override {
    if (const auto broken = parts_.takes_any_bytes ? std::nullopt : find_invalid_utf8(text))
      fail_input("the text is not valid UTF-8 at byte {}. Convert it, for instance with iconv.", *broken);
    Encoding out;
    int64_t growth_left = growth_allowed(text);
    const TextPiece whole{text, 0, true, &growth_left};
    if (add_special) {
      for (const TokenId id : parts_.before_text) add_token(out, id, whole, {0, 0});
    }
    run_stages(stages_, whole, out);
    if (add_special) {
      for (const TokenId id : parts_.after_text) add_token(out, id, whole, {text.size(), text.size()});
    }
    return out;
  }

  std::string token_bytes(TokenId id, bool starts_text) const override {
    const Detokenizer& decoder = parts_.decoder;
    const std::string_view spelling = parts_.vocabulary->token(id);
    const auto added = added_.find(id);
    std::string bytes(added == added_.end() ? spelling : added->second.content);
    if (bytes.empty()) return bytes;
    if (decoder.byte_level && !spelling.empty()) bytes = byte_level_bytes(bytes).value_or(bytes);
    for (const auto& [from, to] : decoder.replacements) bytes = replace_all(bytes, from, to);
    if (const auto byte = decoder.byte_fallback ? fallback_byte(bytes) : std::nullopt) bytes = *byte;
    if (decoder.adds_space) bytes.insert(0, " ");
    if (decoder.drops_first_space && starts_text && bytes.starts_with(' ')) bytes.erase(0, 1);
    return bytes;
  }

  std::optional<TokenId> find(std::string_view token) const override { return id_of_token(token); }

  bool is_special(TokenId id) const override {
    const auto added = added_.find(id);
    return added != added_.end() && added->second.special;
  }

  int64_t size() const override { return size_; }
  std::optional<TokenId> bos() const override { return bos_; }
  std::optional<TokenId> eos() const override { return eos_; }

  const FileSet& files() const override {
    if (make_json_)
      std::call_once(json_made_, [&] { files_.contents[tokenizer_files::kJson] = make_json_(); });
    return files_;
  }

 private:
  std::optional<TokenId> id_of_token(std::string_view token) const {
    const auto added = added_ids_.find(token);
    return added != added_ids_.end() ? added->second : parts_.vocabulary->find(token);
  }

  // Like transformers, this takes the id from the vocabulary or the next free one, whatever a file states.
  void add(AddedToken token) {
    if (token.content.empty()) return;
    const auto known = id_of_token(token.content);
    token.id = known ? *known : size_++;
    added_ids_[token.content] = token.id;
    added_[token.id] = token;
  }

  void add_listed_tokens(const TokenizerConfig& config) {
    // Where both list a token, added_tokens_decoder overrides the file, which overrides added_tokens.json.
    const bool config_wins = config.lists_all_added_tokens;
    std::vector<AddedToken> tokens = config_wins ? parts_.added_tokens : config.added_tokens;
    for (const AddedToken& token : config_wins ? config.added_tokens : parts_.added_tokens)
      tokens.push_back(token);
    for (const AddedToken& token : sorted_by_id(std::move(tokens))) add(token);
  }

  void add_special_tokens(TokenizerConfig config) {
    const auto add_special = [&](const AddedToken& token) {
      if (config.kind == TokenizerClass::qwen2) return add({token.content});  // that class resets the flags
      if (!added_ids_.contains(token.content)) add(token);
      if (!token.content.empty()) added_[added_ids_[token.content]].special = true;
    };
    for (const std::string_view role : kTokenRoles) {
      if (const auto named = config.named_tokens.extract(std::string(role))) add_special(named.mapped());
    }
    for (const auto& [role, token] : config.named_tokens) add_special(token);
    for (const AddedToken& token : config.extra_tokens) add_special(token);
  }

  void chain_stages(bool split_special_tokens) {
    std::vector<AddedToken> raw;
    std::vector<AddedToken> normalized;
    for (auto [id, token] : added_) {
      if (token.special && split_special_tokens) continue;
      if (token.normalized) token.content = rewritten(parts_.normalizers, token.content);
      (token.normalized ? normalized : raw).push_back(token);
    }
    if (!raw.empty()) stages_.push_back(added_token_splitter(std::move(raw)));
    stages_.insert(stages_.end(), parts_.normalizers.begin(), parts_.normalizers.end());
    if (!normalized.empty()) stages_.push_back(added_token_splitter(std::move(normalized)));
    stages_.insert(stages_.end(), parts_.pre_tokenizers.begin(), parts_.pre_tokenizers.end());
    stages_.push_back(parts_.model);
  }

  TokenizerParts parts_;
  mutable FileSet files_;
  std::function<std::string()> make_json_;
  mutable std::once_flag json_made_;
  StageList stages_;
  std::map<TokenId, AddedToken> added_;
  std::map<std::string, TokenId, std::less<>> added_ids_;
  TokenId size_;
  std::optional<TokenId> bos_;
  std::optional<TokenId> eos_;
};

// `bytes` are those of `file`, in either format, and `files` are the others.
std::shared_ptr<const Tokenizer> assemble(std::string bytes, const Path& file, FileSet files) {
  TokenizerConfig config = TokenizerConfig::read(files);
  files.contents.erase(tokenizer_files::kModelConfig);
  const bool is_json = file.extension() == ".json" || without_bom(bytes).starts_with('{');
  TokenizerParts parts = (is_json ? read_tokenizer_json : read_sentencepiece)(bytes, file.string(), config);
  files.contents[is_json ? tokenizer_files::kJson : tokenizer_files::kSentencePiece] = std::move(bytes);
  return std::make_shared<StagedTokenizer>(std::move(parts), std::move(config), std::move(files),
                                           file.string());
}

}  // namespace

std::shared_ptr<const Tokenizer> Tokenizer::load(const Path& path) {
  std::vector<Path> names = file_names();
  names.emplace_back(tokenizer_files::kModelConfig);
  std::error_code unreadable;  // reading reports that
  if (std::filesystem::is_directory(path, unreadable)) return load(FileSet::read(path, names));
  std::string bytes = read_small_file(path);
  // The files beside it describe a tokenizer only if it has one of the standard names.
  if (path.filename() != tokenizer_files::kJson && path.filename() != tokenizer_files::kSentencePiece)
    names.clear();
  std::erase(names, Path(tokenizer_files::kJson));  // it is either `path` or not the one asked for
  return assemble(std::move(bytes), path, FileSet::read(path.parent_path(), names));
}

std::shared_ptr<const Tokenizer> Tokenizer::load(FileSet files) {
  using tokenizer_files::kJson, tokenizer_files::kSentencePiece;
  const bool has_json = files.find(kJson) != nullptr;
  const char* name = has_json ? kJson : kSentencePiece;
  if (!files.find(name)) {
    fail_input("{}: has neither {} nor {}. Copy one in from the model it was made from.",
               files.origin.string(), kJson, kSentencePiece);
  }
  // A tokenizer.model that holds JSON is saved under both names, so it has to stay in the set.
  std::string bytes = has_json ? std::move(files.contents[name]) : files.contents[name];
  const Path file = files.path_of(name);
  return assemble(std::move(bytes), file, std::move(files));
}

void Tokenizer::save(const Path& folder) const {
  for (const Path& name : file_names()) {
    if (!files().find(name)) std::filesystem::remove(folder / name);
  }
  files().write(folder);
}

std::vector<Path> Tokenizer::file_names() {
  using namespace tokenizer_files;
  return {kJson, kConfig, kSpecialTokens, kAddedTokens, kChatTemplate, kToolTemplate, kSentencePiece};
}

std::shared_ptr<const Tokenizer> Tokenizer::bytes() {
  return assemble(byte_tokenizer_json(), tokenizer_files::kJson, {});
}

std::shared_ptr<const Tokenizer> tokenizer_with_later_json(TokenizerParts parts, TokenizerConfig config,
                                                           FileSet files,
                                                           std::function<std::string()> make_json) {
  const std::string name = files.origin.string();
  return std::make_shared<StagedTokenizer>(std::move(parts), std::move(config), std::move(files), name,
                                           std::move(make_json));
}

std::shared_ptr<const Tokenizer> load_merge_files(const Path& vocabulary, const Path& merges) {
  return assemble(tokenizer_json_of(vocabulary, merges), vocabulary, {});
}

std::string Tokenizer::decode(std::span<const TokenId> ids) const {
  std::string text;
  for (size_t i = 0; i < ids.size(); ++i) text += token_bytes(ids[i], i == 0);
  return repair_utf8(text);
}

}  // namespace lathe
