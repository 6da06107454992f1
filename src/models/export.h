#pragma once

#include <optional>

#include "models/adapter.h"

namespace lathe {

enum class ExportFormat : uint8_t { hf, program };

struct ExportOptions {
  ModelChoice source;
  ExportFormat format = ExportFormat::hf;
  std::optional<DType> dtype;  // default: each tensor's own
  Path out;
  bool overwrite = false;
};

// Writes the model with its adapter merged in, holding one matrix in memory at a time.
void export_model(const ExportOptions& options, ThreadPool& threads);

}  // namespace lathe
