#pragma once

#include <optional>
#include <string>

#include "core/options/fields.h"
#include "train/method.h"
#include "train/run.h"

// The options that every kind of training has.
namespace lathe {

// `default_rate` is for the help of --lr.
void add_train_fields(Fields& fields, TrainOptions& options, const std::string& default_rate = {});
// Includes those of options.train.
void add_run_fields(Fields& fields, RunOptions& options, const std::string& default_rate = {});
void add_method_fields(Fields& fields, Method& method, LoraOptions& lora);

// Entries of add_train_fields() that `explain` and `bench` have too.
void add_memory_fields(Fields& fields, int64_t& max_tokens, std::optional<Recompute>& recompute);

}  // namespace lathe
