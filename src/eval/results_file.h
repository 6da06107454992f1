#pragma once

#include <span>
#include <vector>

#include "eval/evaluator.h"

namespace lathe {

// Refuses a name that is not that of a JSONL or CSV file, one of the `data` files, a file that exists unless
// `overwrite`, or a place that cannot be written. Call it before any slow work.
void check_results_file(const Path& out, bool overwrite, const std::vector<Path>& data,
                        const ReadOptions& reading);

// Reads `data` again, and writes each row of the task with its own columns and then its results. `base` may
// be empty.
void write_results_file(const Path& out, const std::vector<Path>& data, const ReadOptions& reading,
                        const Task& task, std::span<const RowResult> own, std::span<const RowResult> base);

}  // namespace lathe
