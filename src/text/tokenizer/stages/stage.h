#pragma once

#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "text/tokenizer/tokenizer.h"

// Encoding is a chain of stages. Each cuts up or rewrites a piece of text and hands the results to the rest
// of the chain; the last one, the model, turns a word into ids. No list of pieces is ever built.
namespace lathe {

// What SentencePiece vocabularies write for a space (U+2581).
inline constexpr std::string_view kSpaceMark = "\xe2\x96\x81";

struct TextPiece {
  std::string_view text;
  size_t offset = 0;  // added to the spans of its tokens
  bool starts_text = false;
  int64_t* growth_left = nullptr;  // bytes that rewriting may still add to the whole text

  TextPiece part(size_t begin, size_t end) const {
    return {text.substr(begin, end - begin), offset + begin, starts_text && begin == 0, growth_left};
  }
};

// Each stage of a chain could double the text. The worst real one, NFKD, turns 3 bytes into 33.
inline constexpr int64_t kMaxGrowth = 64;
inline int64_t growth_allowed(std::string_view text) { return kMaxGrowth * (std::ssize(text) + 16); }

class Stage;
using StageList = std::vector<std::shared_ptr<const Stage>>;
using Stages = std::span<const std::shared_ptr<const Stage>>;

class Stage {
 public:
  virtual ~Stage() = default;

  // Appends the tokens of `piece`, which is not empty.
  virtual void encode(const TextPiece& piece, Stages rest, Encoding& out) const = 0;
};

inline void run_stages(Stages stages, const TextPiece& piece, Encoding& out) {
  if (!piece.text.empty()) stages.front()->encode(piece, stages.subspan(1), out);
}

// `span` counts from the start of `piece`.
inline void add_token(Encoding& out, TokenId id, const TextPiece& piece, TextSpan span) {
  out.ids.push_back(id);
  out.spans.push_back({piece.offset + span.begin, piece.offset + span.end});
}

}  // namespace lathe
