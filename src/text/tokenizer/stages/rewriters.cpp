#include "text/tokenizer/stages/rewriters.h"

#include <utf8proc.h>

#include <algorithm>
#include <functional>

#include "core/error.h"

namespace lathe {
namespace {

// A text with some parts replaced, which can trace offsets back to its source.
class Rewrite {
 public:
  explicit Rewrite(const TextPiece& piece) : source_(piece.text), growth_left_(*piece.growth_left) {}

  // Calls go from left to right.
  void replace(TextSpan part, std::string_view replacement) {
    growth_left_ -=
        std::max<int64_t>(std::ssize(replacement) - static_cast<int64_t>(part.end - part.begin), 0);
    if (growth_left_ < 0)
      fail_input("the tokenizer makes a text more than {} times as long. Check its normalizer.", kMaxGrowth);
    text_ += source_.substr(copied_, part.begin - copied_);
    edits_.push_back({part, {text_.size(), text_.size() + replacement.size()}});
    text_ += replacement;
    copied_ = part.end;
  }

  std::string_view finish() {
    if (edits_.empty()) return source_;
    text_ += source_.substr(copied_);
    return text_;
  }

  bool keeps_start() const { return edits_.empty() || edits_.front().to.end > 0; }

  // A span that touches a replacement grows to cover all that was replaced.
  void trace_back(std::span<TextSpan> spans, size_t offset) const {
    // The first edits that end after a span's first and last bytes. Spans rise, so these only advance.
    size_t at_first = 0;
    size_t at_last = 0;
    for (TextSpan& span : spans) {
      const size_t end = span.end == 0 ? 0 : source_of(span.end - 1, at_last).end;
      // What a later stage inserted has an empty span, and keeps one.
      const size_t begin = span.begin == span.end ? end : source_of(span.begin, at_first).begin;
      span = {offset + begin, offset + end};
    }
  }

 private:
  struct Edit {
    TextSpan from;
    TextSpan to;
  };

  TextSpan source_of(size_t byte, size_t& edit) const {
    while (edit < edits_.size() && edits_[edit].to.end <= byte) ++edit;
    if (edit < edits_.size() && edits_[edit].to.begin <= byte) return edits_[edit].from;
    if (edit > 0) byte = byte - edits_[edit - 1].to.end + edits_[edit - 1].from.end;
    return {byte, byte + 1};
  }

  std::string_view source_;
  int64_t& growth_left_;
  size_t copied_ = 0;
  std::string text_;
  std::vector<Edit> edits_;
};

class Rewriter : public Stage {
 public:
  using Rule = std::function<void(const TextPiece&, Rewrite&)>;

  explicit Rewriter(Rule rule) : rule_(std::move(rule)) {}

  void encode(const TextPiece& piece, Stages rest, Encoding& out) const override {
    Rewrite rewrite(piece);
    rule_(piece, rewrite);
    const size_t first = out.spans.size();
    run_stages(rest, {rewrite.finish(), 0, piece.starts_text && rewrite.keeps_start(), piece.growth_left},
               out);
    rewrite.trace_back(std::span(out.spans).subspan(first), piece.offset);
  }

 private:
  Rule rule_;
};

class Collector : public Stage {
 public:
  explicit Collector(std::string& text) : text_(text) {}
  void encode(const TextPiece& piece, Stages, Encoding&) const override { text_ += piece.text; }

 private:
  std::string& text_;
};

int combining_class(int32_t code) { return utf8proc_get_property(code)->combining_class; }

// Only marks and Hangul vowels and finals can compose with, or move before, what precedes them.
bool joins_previous(int32_t code) {
  const utf8proc_category_t category = utf8proc_category(code);
  return category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_MC ||
         (code >= 0x1161 && code <= 0x1175) || (code >= 0x11a8 && code <= 0x11c2);
}

// utf8proc's own reordering is quadratic in a run of marks.
void sort_marks(std::vector<int32_t>& codes) {
  for (auto run = codes.begin(); run != codes.end();) {
    const auto end = std::find_if(run, codes.end(), [](int32_t code) { return combining_class(code) == 0; });
    if (end - run > 1)
      std::stable_sort(run, end,
                       [](int32_t a, int32_t b) { return combining_class(a) < combining_class(b); });
    run = end == codes.end() ? end : end + 1;
  }
}

// Works on one cluster, a character and those that join it, at a time, which keeps spans narrow.
void normalize(std::string_view text, NormalForm form, Rewrite& rewrite) {
  const bool compose = form == NormalForm::nfc || form == NormalForm::nfkc;
  const bool compatible = form == NormalForm::nfkc || form == NormalForm::nfkd;
  const auto decomposition =
      static_cast<utf8proc_option_t>(UTF8PROC_DECOMPOSE | (compatible ? UTF8PROC_COMPAT : 0));
  const auto composition = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
  std::vector<int32_t> cluster;
  std::string normal;
  size_t begin = 0;
  const auto finish_cluster = [&](size_t end) {
    if (cluster.empty()) return;
    sort_marks(cluster);
    if (compose) cluster.resize(utf8proc_normalize_utf32(cluster.data(), std::ssize(cluster), composition));
    normal.clear();
    for (const int32_t code : cluster) append_character(normal, code);
    if (normal != text.substr(begin, end - begin)) rewrite.replace({begin, end}, normal);
    cluster.clear();
  };
  const auto is_ascii = [&](size_t at) { return at == text.size() || static_cast<uint8_t>(text[at]) < 0x80; };
  for (size_t at = 0; at < text.size();) {
    if (is_ascii(at) && is_ascii(at + 1)) {
      finish_cluster(at++);
      continue;
    }
    const Character character = character_at(text, at);
    int32_t parts[18];  // U+FDFA's decomposition is the longest
    const auto count = utf8proc_decompose_char(static_cast<int32_t>(character.code), parts, std::size(parts),
                                               decomposition, nullptr);
    if (!joins_previous(parts[0])) finish_cluster(at);
    if (cluster.empty()) begin = at;
    cluster.insert(cluster.end(), parts, parts + count);
    at += character.size;
  }
  finish_cluster(text.size());
}

void lowercase(const TextPiece& piece, Rewrite& rewrite) {
  constexpr char32_t kDottedCapitalI = 0x130;  // the only letter whose lower case is two characters
  for (size_t at = 0; at < piece.text.size();) {
    const Character character = character_at(piece.text, at);
    const char32_t lower = utf8proc_tolower(static_cast<int32_t>(character.code));
    if (lower != character.code) {
      std::string replacement;
      append_character(replacement, lower);
      if (character.code == kDottedCapitalI) append_character(replacement, 0x307);
      rewrite.replace({at, at + character.size}, replacement);
    }
    at += character.size;
  }
}

}  // namespace

std::shared_ptr<const Stage> unicode_normalizer(NormalForm form) {
  return std::make_shared<Rewriter>(
      [form](const TextPiece& piece, Rewrite& rewrite) { normalize(piece.text, form, rewrite); });
}

std::shared_ptr<const Stage> lowercaser() { return std::make_shared<Rewriter>(lowercase); }

std::shared_ptr<const Stage> replacer(Pattern pattern, std::string replacement) {
  return std::make_shared<Rewriter>([pattern = std::move(pattern), replacement = std::move(replacement)](
                                        const TextPiece& piece, Rewrite& rewrite) {
    pattern.for_each_match(piece.text, [&](TextSpan match) { rewrite.replace(match, replacement); });
  });
}

std::shared_ptr<const Stage> prefixer(std::string prefix, PrefixScheme scheme, bool unless_present) {
  return std::make_shared<Rewriter>(
      [=, prefix = std::move(prefix)](const TextPiece& piece, Rewrite& rewrite) {
        if (scheme == PrefixScheme::never || (scheme == PrefixScheme::first && !piece.starts_text)) return;
        if (unless_present && piece.text.starts_with(prefix)) return;
        // The prefix counts as part of the first character, so that its token's span is not empty.
        const std::string_view first = piece.text.substr(0, character_at(piece.text, 0).size);
        rewrite.replace({0, first.size()}, prefix + std::string(first));
      });
}

std::string rewritten(const StageList& rewriters, std::string_view text) {
  std::string result;
  StageList stages = rewriters;
  stages.push_back(std::make_shared<Collector>(result));
  Encoding unused;
  int64_t growth_left = growth_allowed(text);
  run_stages(stages, {text, 0, true, &growth_left}, unused);
  return result;
}

}  // namespace lathe
