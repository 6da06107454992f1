#pragma once

#include <optional>

#include "adapters/adapter.h"
#include "checkpoints/load.h"
#include "export/calibration.h"

namespace lathe {

enum class ExportFormat : uint8_t { hf, gguf, program, gguf_lora };

struct ExportOptions {
  ModelChoice source;
  ExportFormat format = ExportFormat::hf;
  std::optional<DType> dtype;  // default: each tensor's own
  CalibrationOptions calibration;
  Path out;
  bool overwrite = false;
  bool check = true;  // read the result back, and compare it with its source
};

// Writes the model with its adapter merged in, holding one matrix in memory at a time. Returns a line
// with the outcome of the check, if there was one.
std::string export_model(const ExportOptions& options, DeviceContext& device);

// Where export_model() puts the Ollama Modelfile of a GGUF file.
Path modelfile_beside(const Path& gguf);

}  // namespace lathe
