#pragma once

#include <optional>

#include "checkpoints/gguf/gguf_export.h"
#include "export/calibration.h"
#include "formats/stored_tensor.h"

namespace lathe {

// Chooses the type of each matrix of a GGUF file, and makes its bytes when the file asks for them. Whatever
// it is given must last until then.
class MatrixEncoder {
 public:
  // A matrix gets the quantized type that it is marked with, or else `dtype`, or else its stored type. But
  // one that is among `base`, the tensors of the GGUF file that the model came from, keeps its type and
  // scales. `calibrator` and `base` may be null.
  MatrixEncoder(std::optional<DType> dtype, const Calibrator* calibrator,
                const std::map<std::string, StoredTensor>* base, Backend& host, ThreadPool& threads)
      : dtype_(dtype), calibrator_(calibrator), base_(base), host_(host), threads_(threads) {}

  GgufTensor tensor_for(const GgufMatrix& matrix);

 private:
  const BlockFormat& format_for(const GgufMatrix& matrix) const;
  const StoredTensor* base_of(const GgufMatrix& matrix) const;
  void encode(const GgufMatrix& matrix, const BlockFormat& format);
  void encode_as_loaded(const Tensor& values, DType type);

  const std::optional<DType> dtype_;
  const Calibrator* calibrator_;
  const std::map<std::string, StoredTensor>* base_;
  Backend& host_;
  ThreadPool& threads_;
  std::string bytes_;  // of the last matrix
};

}  // namespace lathe
