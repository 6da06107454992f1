#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "generate/decoder.h"
#include "generate/draft/cost.h"
#include "generate/scheduler/job.h"

namespace lathe {

struct Draft {
  SampleJob* job;
  int64_t most_tokens = 0;
  std::vector<TokenId> tokens;  // guesses at what follows the job's tokens
};

// Proposes the tokens that a step verifies. A wrong guess costs time and changes nothing.
class Drafter {
 public:
  virtual ~Drafter() = default;

  // With a `cost`, a draft ends where one more token is not likely to pay. Without, it is as long as it can
  // be.
  virtual void propose(std::span<Draft> drafts, const std::optional<DraftCost>& cost) = 0;
  // Forgets what earlier samples left behind.
  virtual void reset() {}
};

// Prompt lookup: it finds the longest earlier match of the last tokens, and copies what followed that.
std::unique_ptr<Drafter> make_ngram_drafter();

std::unique_ptr<Drafter> make_model_drafter(DeviceContext& device, const Model& target, DraftPlan plan,
                                            const CacheCapacity& cache);

}  // namespace lathe
