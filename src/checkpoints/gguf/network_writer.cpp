#include <numeric>

#include "checkpoints/gguf/gguf_export.h"

namespace lathe {
namespace {

// One for each of the names that the piece has in the file.
std::vector<GgufMatrix> matrices_of(const Parameter& parameter, const Piece& piece, const TensorPlace& place,
                                    const std::function<std::vector<float>&()>& read) {
  const TensorRule& rule = place.rule;
  const std::vector<int64_t> shape = rule.shape_in_file(parameter, piece);
  const int64_t size = std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
  const int64_t cols = shape.back(), rows = size / cols;
  std::vector<GgufMatrix> matrices;
  for (int64_t part = 0; part < std::ssize(rule.names); ++part) {
    const auto values = [=, &parameter, &piece] {
      // A piece is whole rows of a matrix, or a range of a vector.
      const std::span<float> all(&read()[piece.row * parameter.cols + piece.col], piece.rows * piece.cols);
      if (part == 0) rule.to_file(all, parameter.role == Parameter::Role::vector ? 1 : piece.cols);
      return Tensor::dense(&all[part * size], rows, cols);
    };
    const auto place_of_row = [=, order = rule.rows](int64_t row) {
      return order.place_in_file(row) - part * rows;
    };
    matrices.push_back({place.name(part), shape, parameter, piece, values, place_of_row});
  }
  return matrices;
}

bool stays_f32(const GgufMatrix& matrix) {
  using enum Parameter::Role;
  const Parameter::Role role = matrix.parameter.role;
  return matrix.shape.size() == 1 || role == vector || role == router || role == position_embedding;
}

}  // namespace

void add_tensors(const GgufNetwork& network, const Model& model, ParameterReader read,
                 const std::function<GgufTensor(const GgufMatrix&)>& encode) {
  const auto last = std::make_shared<LastParameter>(std::move(read));
  for (int32_t index = 0; index < std::ssize(model.graph().parameters); ++index) {
    const Parameter& parameter = model.graph().parameters[index];
    const auto add = [&](const Piece& piece, const std::string& name) {
      const auto values = [last, index]() -> std::vector<float>& { return last->values(index); };
      for (const GgufMatrix& matrix : matrices_of(parameter, piece, network.place_of(name, model), values)) {
        const GgufTensor floats{matrix.name, &block_format(BlockType::f32), matrix.shape,
                                [values = matrix.values] { return values().data; }};
        network.file.add_tensor(stays_f32(matrix) ? floats : encode(matrix));
      }
    };
    for (const Piece& piece : parameter.pieces) add(piece, piece.name);
    if (network.needs_head && index == model.architecture.head && index == model.architecture.embedding)
      add(parameter.pieces.front(), "lm_head.weight");
  }
}

}  // namespace lathe
