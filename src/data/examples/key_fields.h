#pragma once

#include "core/options/fields.h"
#include "data/readers/read_options.h"

namespace lathe {

// --prompt-key, and the keys of a prompt's other parts.
void add_prompt_key_fields(Fields& fields, RowKeys& keys);
// Those, and the keys of what is trained.
void add_row_key_fields(Fields& fields, RowKeys& keys);

}  // namespace lathe
