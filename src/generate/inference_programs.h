#pragma once

#include <optional>

#include "generate/generator.h"
#include "generate/scorer.h"

namespace lathe {

// A generator and a scorer for a caller that does not know its sizes in advance. Each is kept from call to
// call, the generator with its prefix cache, and is planned again when it is too small.
class InferencePrograms {
 public:
  // The session's weights must be loaded, so that plans see the memory that is left.
  InferencePrograms(Session& session, const Model& model) : session_(session), model_(model) {}

  // For `samples` sequences of up to `length` tokens, at most `batch` at a time.
  Generator& generator(int64_t samples, int64_t length, int64_t batch, const DraftOptions& draft = {});
  Scorer& scorer(int64_t length);
  // Drops its unfinished requests too.
  void drop_generator() { generator_.reset(); }

 private:
  int64_t rounded_length(int64_t length) const;

  Session& session_;
  const Model& model_;
  std::optional<Generator> generator_;
  DecodeOptions generator_size_{0, 0};
  std::optional<Scorer> scorer_;
  int64_t scorer_length_ = 0;
};

}  // namespace lathe
