#pragma once

#include <string>
#include <vector>

#include "adapters/adapter_extras.h"
#include "core/options/fields.h"

// What every job that trains may do to its model first: go on from an adapter, and add tokens.
namespace lathe {

struct StartOptions {
  std::string adapter;
  bool any_base = false;
  std::vector<std::string> tokens;  // to add, and to train the rows of
  bool train_embeddings = false;
};

void add_start_fields(Fields& fields, StartOptions& options);

// Adds nothing for a run that uses none of the options, whose checkpoints are thus like those of earlier
// versions.
Settings with_start_settings(Settings settings, const StartOptions& options, const AdapterExtras& extras);

}  // namespace lathe
