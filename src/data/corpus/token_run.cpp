#include "data/corpus/token_run.h"

#include <algorithm>

#include "core/error.h"
#include "core/tensor.h"

namespace lathe {

TokenRun::TokenRun(std::string name, std::vector<TokenId> tokens)
    : name_(std::move(name)),
      text_(std::make_shared<const std::vector<TokenId>>(std::move(tokens))),
      range_{0, std::ssize(*text_)} {}

TokenRun::TokenRun(std::shared_ptr<const CorpusFile> corpus)
    : name_(corpus->prefix()), corpus_(std::move(corpus)) {
  if (corpus_->sequences() == 0) return;
  range_ = {corpus_->tokens_of(0).begin, corpus_->tokens_of(corpus_->sequences() - 1).end};
  if (!corpus_->is_gapless() || size() < 0) {
    fail_input(
        "{0}.idx: its sequences do not lie end to end. 'lathe corpus merge {0} --out NEW' lays them so.",
        name_);
  }
}

TokenRun TokenRun::part(int64_t begin, int64_t end) const {
  if (begin < 0 || begin > end || end > size())
    fail_input("{}.idx: its sequences are out of order. Copy or build the corpus again.", name_);
  TokenRun part = *this;
  part.range_ = {range_.begin + begin, range_.begin + end};
  return part;
}

int64_t TokenRun::start_of(int64_t sequence) const {
  return sequence == corpus_->sequences() ? size() : corpus_->tokens_of(sequence).begin - range_.begin;
}

std::vector<TokenId> TokenRun::read(int64_t first, int64_t count) const {
  std::vector<TokenId> ids(count);
  for (int64_t done = 0; done < count;) {
    const int64_t at = (first + done) % size(), length = std::min(count - done, size() - at);
    if (corpus_) {
      corpus_->read(range_.begin + at, std::span(ids).subspan(done, length));
    } else {
      std::copy_n(text_->begin() + range_.begin + at, length, ids.begin() + done);
    }
    done += length;
  }
  return ids;
}

TokenRun::Survey TokenRun::survey(int64_t budget) const {
  constexpr int64_t kBlock = 1 << 15;
  const int64_t blocks = ceil_div(size(), kBlock);
  const int64_t wanted = corpus_ ? std::min(blocks, std::max<int64_t>(budget / kBlock, 2)) : blocks;
  Survey survey{.is_complete = wanted == blocks};
  for (int64_t i = 0; i < wanted; ++i) {
    const int64_t first = i * (blocks - 1) / std::max<int64_t>(wanted - 1, 1) * kBlock;
    for (const TokenId id : read(first, std::min(kBlock, size() - first))) {
      survey.largest = std::max(survey.largest, id);
      survey.hash = (survey.hash ^ id) * 0x100000001b3;  // FNV's step, a token at a time
    }
  }
  if (corpus_) corpus_->release();
  return survey;
}

}  // namespace lathe
