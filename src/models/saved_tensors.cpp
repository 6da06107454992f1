#include "models/saved_tensors.h"

#include <utility>

#include "models/expert_tensors.h"
#include "models/model.h"

namespace lathe {
namespace {

// `values` is the whole parameter.
void write_piece(const std::vector<float>& values, int64_t stride, const Piece& piece, DType dtype,
                 void* to) {
  if (piece.transposed && piece.experts > 0) {
    for (Piece one{{}, 0, piece.rows / piece.experts, 0, piece.cols, true}; one.row < piece.rows;
         one.row += one.rows)
      write_piece(values, stride, one, dtype, static_cast<char*>(to) + one.row * one.cols * size_of(dtype));
    return;
  }
  const int64_t lines = piece.transposed ? piece.cols : piece.rows, length = piece.rows * piece.cols / lines;
  const float* corner = &values[piece.row * stride + piece.col];
  std::vector<float> column(piece.transposed ? length : 0);
  for (int64_t line = 0; line < lines; ++line) {
    for (int64_t i = 0; i < std::ssize(column); ++i) column[i] = corner[i * stride + line];
    convert(static_cast<char*>(to) + line * length * size_of(dtype), dtype,
            piece.transposed ? column.data() : corner + line * stride, DType::f32, length);
  }
}

}  // namespace

ParameterReader read_weights(const Model& model, ThreadPool& threads) {
  return [&graph = model.graph(), source = make_source(model.tensors, 0, threads)](int32_t index) {
    Parameter parameter = graph.parameters[index];
    parameter.stored = DType::f32;
    std::vector<float> values(parameter.size());
    source(parameter, values.data());
    return values;
  };
}

ParameterReader read_weights(const ParameterStore& store) {
  return [&store](int32_t index) { return store.read(index); };
}

std::vector<float>& LastParameter::values(int32_t parameter) {
  if (std::exchange(parameter_, parameter) != parameter) {
    values_ = std::vector<float>();  // or two would be held at once
    values_ = read_(parameter);
  }
  return values_;
}

std::vector<TensorToWrite> tensors_to_write(std::span<const Parameter> parameters, bool trained_only,
                                            std::optional<DType> dtype, ParameterReader read) {
  const auto last = std::make_shared<LastParameter>(std::move(read));
  std::vector<TensorToWrite> tensors;
  for (int32_t index = 0; index < std::ssize(parameters); ++index) {
    const Parameter& parameter = parameters[index];
    if (trained_only && !parameter.trained) continue;
    const DType type = dtype.value_or(parameter.stored);
    const bool apart = parameter.pieces.front().stored_apart;
    for (const Piece& piece : apart ? pieces_of_experts(parameter.pieces.front()) : parameter.pieces) {
      tensors.push_back({piece.name, type, stored_shape(parameter, piece), [=, &parameter](void* to) {
                           write_piece(last->values(index), parameter.cols, piece, type, to);
                         }});
    }
  }
  return tensors;
}

}  // namespace lathe
