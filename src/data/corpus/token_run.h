#pragma once

#include <memory>
#include <string>
#include <vector>

#include "formats/megatron/corpus_file.h"
#include "text/tokenizer/tokenizer.h"

namespace lathe {

// Documents laid end to end: all or part of a tokenised text, or of a corpus. Copies share the tokens.
class TokenRun {
 public:
  TokenRun(std::string name, std::vector<TokenId> tokens);
  explicit TokenRun(std::shared_ptr<const CorpusFile> corpus);

  const std::string& name() const { return name_; }
  int64_t size() const { return range_.size(); }
  // Null for a text.
  const CorpusFile* corpus() const { return corpus_.get(); }

  TokenRun part(int64_t begin, int64_t end) const;
  // In a whole corpus, where a sequence starts. One past the last gives size().
  int64_t start_of(int64_t sequence) const;
  // Wraps around at the end.
  std::vector<TokenId> read(int64_t first, int64_t count) const;

  struct Survey {
    TokenId largest = 0;
    uint64_t hash = 0;
    bool is_complete = false;
  };
  // Reads about `budget` tokens of a corpus, in evenly spread blocks. A text is read whole.
  Survey survey(int64_t budget) const;

 private:
  std::string name_;
  std::shared_ptr<const std::vector<TokenId>> text_;
  std::shared_ptr<const CorpusFile> corpus_;
  IndexRange range_;
};

}  // namespace lathe
