#include <algorithm>
#include <numeric>

#include "checkpoints/gguf/gguf_export.h"
#include "checkpoints/gguf/network.h"
#include "ops/parameters/derive.h"
#include "quant/blocks.h"

namespace lathe {
namespace {

class TensorWriter {
 public:
  TensorWriter(GgufFile& file, std::optional<DType> dtype, ParameterReader read, Backend& host)
      : file_(file), dtype_(dtype), last_(std::make_shared<LastParameter>(std::move(read))), host_(host) {}

  void add(int32_t index, const Parameter& parameter, const Piece& piece, const TensorPlace& place) const {
    const TensorRule& rule = place.rule;
    const std::vector<int64_t> shape = rule.shape_in_file(parameter, piece);
    const int64_t size = std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
    const int64_t cols = shape.back(), rows = size / cols;
    const DType type = type_for(parameter, shape);
    for (int64_t part = 0; part < std::ssize(rule.names); ++part) {
      const auto values = [=, last = last_, rounded = rounded_, &host = host_, &parameter,
                           &piece]() -> const void* {
        // A piece is whole rows of a matrix, or a range of a vector.
        const std::span<float> all(&last->values(index)[piece.row * parameter.cols + piece.col],
                                   piece.rows * piece.cols);
        if (part == 0) rule.to_file(all, parameter.role == Parameter::Role::vector ? 1 : piece.cols);
        float* own = &all[part * size];
        if (type == DType::f32) return own;
        rounded->resize(std::max<size_t>(rounded->size(), ceil_div(plain_bytes(rows, cols, type), 4)));
        host.run(DeriveOp{},
                 {Tensor::dense(own, rows, cols), Tensor::dense(rounded->data(), rows, cols, type)});
        return rounded->data();
      };
      file_.add_tensor({place.name(part), type, shape, values});
    }
  }

 private:
  DType type_for(const Parameter& parameter, const std::vector<int64_t>& shape) const {
    using enum Parameter::Role;
    const bool is_small = shape.size() == 1 || parameter.role == vector || parameter.role == router ||
                          parameter.role == position_embedding;
    return is_small ? DType::f32 : parameter.quantized.value_or(dtype_.value_or(parameter.stored));
  }

  GgufFile& file_;
  std::optional<DType> dtype_;
  std::shared_ptr<LastParameter> last_;
  std::shared_ptr<std::vector<float>> rounded_ = std::make_shared<std::vector<float>>();
  Backend& host_;
};

}  // namespace

void add_network(GgufFile& file, const Model& model, std::optional<DType> dtype, ParameterReader read,
                 Backend& host) {
  const GgufNetwork network = describe_network(file, model);
  const TensorWriter writer(file, dtype, std::move(read), host);
  const Architecture& architecture = model.architecture;
  for (int32_t index = 0; index < std::ssize(model.graph().parameters); ++index) {
    const Parameter& parameter = model.graph().parameters[index];
    for (const Piece& piece : parameter.pieces)
      writer.add(index, parameter, piece, network.place_of(piece.name, model));
    if (network.needs_head && index == architecture.head && index == architecture.embedding)
      writer.add(index, parameter, parameter.pieces.front(), network.place_of("lm_head.weight", model));
  }
}

}  // namespace lathe
