#include "generate/inference_programs.h"

#include <algorithm>

#include "runtime/memory_plan.h"

namespace lathe {

// So that lengths that creep up from call to call seldom need a new plan.
int64_t InferencePrograms::rounded_length(int64_t length) const {
  return std::min(round_up(std::max<int64_t>(length, 1), 256), model_.architecture.position_limit());
}

Generator& InferencePrograms::generator(int64_t samples, int64_t length, int64_t batch,
                                        const DraftOptions& draft) {
  // A longer plan would give short sequences LongRoPE's long factors.
  const int64_t short_length = model_.architecture.short_length,
                limit = length <= short_length ? short_length : INT64_MAX;
  const DecodeOptions size{
      .sequences = std::min(std::max(samples, generator_size_.sequences), batch),
      .length = std::min(std::max(rounded_length(length), generator_size_.length), limit),
      .draft = draft};
  if (generator_ && size.sequences == generator_size_.sequences && size.length == generator_size_.length &&
      draft == generator_size_.draft)
    return *generator_;
  generator_.reset();
  generator_size_ = {0, 0};
  generator_.emplace(
      session_, model_,
      plan_decoding_in(session_, model_, size, "Try a lower max_new_tokens or batch, or shorter prompts."));
  generator_size_ = size;
  return *generator_;
}

Scorer& InferencePrograms::scorer(int64_t length) {
  if (scorer_ && length <= scorer_length_) return *scorer_;
  scorer_.reset();
  scorer_length_ = rounded_length(length);
  Program program = compile_for_scoring(model_, session_.device(), scorer_length_);
  session_.trim_arena(program.arena_bytes);
  require_fit({.activations = session_.arena_growth(program)}, session_.backend(),
              "Score shorter sequences.");
  return scorer_.emplace(session_, std::move(program));
}

}  // namespace lathe
