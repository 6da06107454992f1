#pragma once

#include "adapters/adapter_extras.h"
#include "data/examples/example_store.h"

namespace lathe {

// Warns of tokens in the examples that the model never learnt, and whose rows the adapter leaves frozen.
void warn_of_untrained_tokens(const Model& model, const ExampleStore& examples, const AdapterExtras& extras,
                              bool is_lora);

}  // namespace lathe
