#pragma once

#include "bench/workloads.h"

namespace lathe {

// One layer whose input is as wide as its state: forward alone, and with every gradient.
Figures bench_lstm(DeviceContext& device, const BenchOptions& options);

}  // namespace lathe
