#pragma once

#include "cli/command.h"
#include "train/run.h"

// What the commands that train have in common.
namespace lathe::cli {

constexpr Range kSamples{0, 1e15};

// Whether a signal has asked for an orderly end. Until the first call, signals end the process as usual.
bool should_stop();

// Also makes signals stop the run.
void add_run_flags(Flags& flags, RunOptions& run, const std::string& default_rate);
// After parsing.
void resolve_run_flags(const Invocation& call, TrainOptions& train);
// Prints the result on the first rank, and returns the exit status.
int report_run(Invocation& call, const RunOptions& run, const RunResult& result);

}  // namespace lathe::cli
