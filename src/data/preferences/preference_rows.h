#pragma once

#include <string>

#include "data/examples/row_report.h"

// Rows that say which answers are better. Each answer becomes one example, which trains the tokens after its
// prompt. A rejected or undesirable answer has negative weights. Of a pair, the chosen one comes first.
namespace lathe {

// Has a `rival` for pairs, and a `label` otherwise. If `second` is empty, the answers hold their own prompt.
RowShape find_preference_shape(const Json& row, const RowKeys& keys, RowUse use);

// As Dataset::kind.
std::string preference_kind(const RowShape& shape);

EncodedRow encode_preference_row(const Json& row, const RowShape& shape, const TextFormat& format,
                                 int64_t max_length);

// Where the answer starts.
size_t prompt_length(const Example& example);
bool is_preferred(const Example& example);

}  // namespace lathe
