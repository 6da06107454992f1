#pragma once

#include "cli/command.h"
#include "train/run.h"

// What the commands that train have in common.
namespace lathe::cli {

// Whether a signal, or a mapped file that was cut short, asks for an orderly end. Until the first call,
// signals end the process as usual.
bool should_stop();

// Prints the result on the first rank, and returns the exit status.
int report_run(Invocation& call, const RunOptions& run, const RunResult& result);

}  // namespace lathe::cli
