#include <sentencepiece_processor.h>

#include <mutex>

#include "core/error.h"
#include "text/tokenizer/sentencepiece/character_map.h"
#include "text/tokenizer/sentencepiece/fields.h"
#include "text/tokenizer/stages/rewriters.h"
#include "text/tokenizer/tokenizer_parts.h"
#include "text/utf8.h"

namespace lathe {
namespace {

using Processor = sentencepiece::SentencePieceProcessor;

// A later field of a protocol buffer overrides an earlier one. This is normalizer_spec.add_dummy_prefix =
// false.
constexpr std::string_view kWithoutPrefix{"\x1a\x02\x18\x00", 4};

// The library slows down on long texts, quadratically on a run of unknown characters, so it gets parts of
// about this many bytes.
constexpr size_t kPartBytes = 1024;

class SentencePiece : public Stage {
 public:
  SentencePiece(std::string_view bytes, const std::string& file, const TokenizerConfig& config)
      : file_(file) {
    load(bytes);
    for (int id = 0; id < prefixing_.GetPieceSize(); ++id) {
      if (find_invalid_utf8(prefixing_.IdToPiece(id))) refuse(fmt::format("piece {} is not UTF-8", id));
    }
    const std::vector<std::string> probe = prefixing_.EncodeAsPieces("a");
    const bool llama = config.kind == TokenizerClass::llama;
    const bool legacy = config.legacy.value_or(!llama);
    if (!probe.empty() && probe[0].starts_with(kSpaceMark) &&
        (!llama || config.add_prefix_space.value_or(true)))
      scheme_ = legacy ? PrefixScheme::always : PrefixScheme::first;
    const bool trims = prefixing_.EncodeAsPieces(" a") == probe;
    space_replaces_prefix_ = !trims && (llama || !legacy);
    words_stand_alone_ = !trims;
    for (int id = 0; id < prefixing_.GetPieceSize(); ++id) {
      const std::string_view rest =
          trim_start(prefixing_.IdToPiece(id), [](char32_t code) { return code == U'\u2581'; });
      if (rest.find(kSpaceMark) != rest.npos || rest.find(' ') != rest.npos) words_stand_alone_ = false;
    }
  }

  const Processor& processor() const { return prefixing_; }
  bool adds_prefix() const { return scheme_ != PrefixScheme::never; }

  void encode(const TextPiece& piece, Stages, Encoding& out) const override {
    const std::string_view text = piece.text;
    bool prefix = scheme_ == PrefixScheme::always || (scheme_ == PrefixScheme::first && piece.starts_text);
    if (space_replaces_prefix_ && (text.starts_with(' ') || text.starts_with(kSpaceMark))) prefix = false;
    const size_t first_token = out.ids.size();
    for (size_t begin = 0; begin < text.size();) {
      const size_t end = end_of_part(text, begin);
      encode_part(prefix && begin == 0 ? prefixing_ : plain(), piece.part(begin, end), first_token, out);
      begin = end;
    }
  }

 private:
  [[noreturn]] void refuse(const std::string& cause) const {
    fail_input("{}: is damaged: {}. Download or copy it again.", file_, cause);
  }

  void load(std::string_view bytes) {
    // This comes first, because loading encodes the samples that a model may hold.
    const SentencePieceFields fields = read_sentencepiece_fields(bytes);
    using Damage = SentencePieceFields::Damage;
    if (fields.damage == Damage::in_normalizer ||
        (!fields.character_map.empty() && !is_sound_character_map(fields.character_map)))
      refuse("its normalization rules are cut short or scrambled");
    bool loaded = false;
    try {
      loaded = !bytes.empty() && fields.damage == Damage::none &&
               prefixing_.LoadFromSerializedProto({bytes.data(), bytes.size()}).ok();
    } catch (const std::bad_alloc&) {
      throw;
    } catch (const std::exception&) {
      // The library's trie throws a type of its own, on a piece that starts with a NUL for instance.
      refuse("its pieces cannot be indexed");
    }
    if (!loaded)
      fail_input("{}: not a SentencePiece model. If a tokenizer.json came with it, use that.", file_);
  }

  // Loaded on first use, since a short plain prompt never needs it.
  const Processor& plain() const {
    std::call_once(plain_loaded_, [&] {
      const auto status =
          plain_.LoadFromSerializedProto(prefixing_.serialized_model_proto().append(kWithoutPrefix));
      if (!status.ok()) refuse(status.ToString());
    });
    return plain_;
  }

  // Cuts only where the ids stay the same: between words, or amid unknown characters.
  size_t end_of_part(std::string_view text, size_t begin) const {
    constexpr size_t kMargin = 32;
    const auto boundary = [&](size_t at) {
      while (is_continuation_byte(text[at])) --at;
      return at;
    };
    for (size_t at = begin + kPartBytes; at + kMargin < text.size(); ++at) {
      if (words_stand_alone_ && text[at] == ' ' && text[at - 1] > ' ' && text[at - 1] < '\x7f') return at;
      if (at % kPartBytes != 0) continue;
      const size_t from = boundary(at - kMargin);
      const std::vector<int> ids = plain().EncodeAsIds({&text[from], boundary(at + kMargin) - from});
      if (ids.size() == 1 && ids[0] == prefixing_.unk_id()) return boundary(at);
    }
    return text.size();
  }

  void encode_part(const Processor& processor, const TextPiece& part, size_t first_token,
                   Encoding& out) const {
    sentencepiece::ImmutableSentencePieceText result;
    const auto status = processor.Encode({part.text.data(), part.text.size()}, result.mutable_proto());
    if (!status.ok()) refuse(status.ToString());
    const TokenId unknown = processor.unk_id();
    for (const auto& token : result.pieces()) {
      const auto id = static_cast<TokenId>(token.id());
      TextSpan span{token.begin(), token.end()};
      // The prefix, and all but the last byte of a character, come with empty spans.
      if (span.begin == span.end && span.end < part.text.size())
        span.end += character_at(part.text, span.end).size;
      if (id == unknown && out.ids.size() > first_token && out.ids.back() == unknown) {
        out.spans.back().end = part.offset + span.end;
      } else {
        add_token(out, id, part, span);
      }
    }
  }

  std::string file_;
  Processor prefixing_;
  mutable Processor plain_;
  mutable std::once_flag plain_loaded_;
  PrefixScheme scheme_ = PrefixScheme::never;
  bool space_replaces_prefix_ = false;
  bool words_stand_alone_ = false;
};

}  // namespace

TokenizerParts read_sentencepiece(std::string_view bytes, const std::string& file, TokenizerConfig& config) {
  const auto model = std::make_shared<SentencePiece>(bytes, file, config);
  const Processor& processor = model->processor();
  const auto vocabulary = std::make_shared<Vocabulary>();
  TokenizerParts parts{
      .vocabulary = vocabulary, .model = model, .decoder = space_mark_decoder(model->adds_prefix())};
  // A config may give a reserved piece a new name.
  std::map<TokenId, std::string> names;
  for (const AddedToken& token : config.added_tokens) {
    if (processor.IdToPiece(processor.PieceToId(token.content)) != token.content)
      names[token.id] = token.content;
  }
  for (TokenId id = 0; id < processor.GetPieceSize(); ++id) {
    const std::string& name = names.contains(id) ? names[id] : processor.IdToPiece(id);
    vocabulary->add(name, id);
    if (processor.IsControl(id) || processor.IsUnknown(id)) parts.added_tokens.push_back({name, id});
  }
  for (const auto& [role, id] :
       {std::pair("bos_token", processor.bos_id()), std::pair("eos_token", processor.eos_id()),
        std::pair("unk_token", processor.unk_id())}) {
    if (id >= 0 && !config.stated_roles.contains(role))
      config.named_tokens.emplace(role, AddedToken{std::string(vocabulary->token(id))});
  }
  // Models that ship with nothing but this file, such as Meta's and Mistral's, expect a BOS.
  if (config.original.empty()) config.add_bos = true;
  return parts;
}

}  // namespace lathe
