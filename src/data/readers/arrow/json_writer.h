#pragma once

#include <arrow/type_fwd.h>

#include <functional>
#include <memory>
#include <set>
#include <string>

#include "data/readers/arrow/module.h"

namespace lathe {

// Appends one item of an array to the JSON of a row.
using ItemWriter = std::function<void(int64_t index, std::string& row)>;

// The writer keeps `array`, which has been validated, and refers to the other two arguments.
ItemWriter make_json_writer(const std::shared_ptr<arrow::Array>& array, const ColumnRequest& request,
                            std::set<std::string>& binary_columns);

}  // namespace lathe
