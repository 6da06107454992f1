#pragma once

#include <memory>

#include "data/examples/example_store.h"
#include "train/preferences/losses.h"
#include "train/run.h"

// Each turns `data`, which cross-entropy would train on, into that of its objective. The examples are laid
// out as data/preferences/preference_rows.h says.
namespace lathe {

// A row of the schedule is a pair. `can_share_prompts` is the model's.
void use_dpo(TrainingData& data, const std::shared_ptr<const ExampleStore>& examples,
             const DpoLossOptions& options, bool can_share_prompts);

// A row is an answer. Those that are paired with another prompt, to estimate the KL, are cut at `max_length`.
void use_kto(TrainingData& data, const std::shared_ptr<const ExampleStore>& examples,
             const KtoLossOptions& options, int64_t max_length);

}  // namespace lathe
