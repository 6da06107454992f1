#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "export/layerwise.h"
#include "models/model.h"
#include "models/saved_tensors.h"

namespace lathe {

struct CalibrationOptions {
  Path text;
  int64_t tokens = 65536;  // the most to take from it
};

// Windows from all over the text, each with the BOS that the model expects.
std::vector<Batch> read_calibration_batches(const Model& model, const CalibrationOptions& options,
                                            DeviceContext& device);

// Rounds the linear layers that are marked as quantized by GPTQ. Parameters must be read in order: the text
// advances through the model as they are, so that each layer is fitted to the output of the rounded ones
// before it.
class Calibrator {
 public:
  // For a piece with a block format: the place of each of its columns in the blocks.
  using ColumnPlaces = std::function<std::vector<int64_t>(const Piece&)>;

  // int8 and int4 weights get values that `stored` holds. `host` multiplies for GPTQ.
  Calibrator(ParameterReader read, const Model& model, DType stored, std::vector<Batch> batches,
             DeviceContext& device, Backend& host, ColumnPlaces column_places = {});

  std::vector<float> read(int32_t index);
  // The rows of blocks of a piece of the parameter that was read last, or null if it was not rounded to any.
  const std::string* blocks_of(const Piece& piece) const;

 private:
  void check_amount(int64_t tokens) const;
  void fill(const Parameter& parameter, int32_t index, void* to) const;
  std::vector<float> advance_to(size_t end);

  const ParameterReader read_;
  const std::vector<Parameter> parameters_;  // as they are to be quantized
  const DType stored_;
  DeviceContext& device_;
  Backend& host_;
  const ColumnPlaces column_places_;
  LayerwiseRun run_;
  std::map<int32_t, size_t> layers_;                   // a node, by the parameter to round
  std::map<int32_t, std::vector<std::byte>> rounded_;  // the weights that are done, but not yet passed
  std::map<std::string, std::string> blocks_;          // by the name of the piece
};

}  // namespace lathe
