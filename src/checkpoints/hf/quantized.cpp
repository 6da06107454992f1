#include "checkpoints/hf/quantized.h"

#include <algorithm>
#include <set>

#include "core/ascii.h"
#include "core/error.h"
#include "formats/tensor_views.h"
#include "models/wrappers.h"
#include "quant/block_format.h"

namespace lathe {
namespace {

// Lathe does not round activations or the KV cache to FP8 for these models, so it needs no scales for them.
bool scales_activations(std::string_view name) {
  return name.ends_with("activation_scale") ||
         is_one_of(name.substr(name.rfind('.') + 1),
                   {"input_scale", "input_scale_ub", "input_zero_point", "output_scale", "q_scale", "k_scale",
                    "v_scale", "kv_scale"});
}

bool is_all_zero(const StoredTensor& tensor) {
  return !tensor.recipe && std::ranges::all_of(tensor.bytes, [](char byte) { return byte == 0; });
}

// AutoGPTQ saves a bias of zeros for each layer that has none.
void drop_spare_biases(const Model& model, NamedTensors& tensors) {
  std::set<std::string> wanted;
  for (const Parameter& parameter : model.graph().parameters) {
    for (const Piece& piece : parameter.pieces) wanted.insert(piece.name);
  }
  std::erase_if(tensors, [&](const auto& entry) {
    const std::optional<std::string> name = name_in_graph(model.architecture, entry.first);
    return name && name->ends_with(".bias") && !wanted.contains(*name) &&
           !wanted.contains(model.architecture.optional_prefix + *name) && is_all_zero(entry.second);
  });
}

// A stack of experts has one format, so if any of a layer's experts is held in f32, they all are.
void unpack_mixed_experts(NamedTensors& tensors) {
  const auto layer_of = [](const std::string& name) { return name.substr(0, name.find(".experts.")); };
  const BlockFormat& floats = block_format(DType::f32);
  std::set<std::string> layers;
  for (const auto& [name, tensor] : tensors) {
    if (tensor.format == &floats && layer_of(name) != name) layers.insert(layer_of(name));
  }
  for (auto& [name, tensor] : tensors) {
    if (!tensor.format || tensor.format == &floats || !layers.contains(layer_of(name))) continue;
    const int64_t width = tensor.size() / tensor.row_count();
    const auto make_rows = [blocks = tensor, width](int64_t first, int64_t count, char* to) {
      blocks.read(first * width, count * width, to, DType::f32);
    };
    tensor = made_by({.dtype = DType::blocks,
                      .dtype_name = std::string(floats.name),
                      .shape = tensor.shape,
                      .path = tensor.path,
                      .format = &floats},
                     {floats.row_bytes(width), make_rows, [blocks = tensor] { blocks.release(); }});
  }
}

}  // namespace

StoredTensor QuantizedLayer::take(const std::string& name, const char* type) {
  auto entry = tensors_.extract(name);
  if (!entry) refuse(name + " is missing");
  const StoredTensor& tensor = entry.mapped();
  if (type ? tensor.dtype_name != type : !is_one_of(tensor.dtype_name, {"F32", "F16", "BF16"}))
    refuse(fmt::format("{} is stored as {}, and Lathe reads {}", name, tensor.dtype_name,
                       type ? type : "F32, F16 and BF16"));
  if (tensor.recipe || tensor.size() == 0) refuse(name + " is empty or not contiguous");
  return taken_.emplace_back(tensor);
}

QuantizationConfig::Group QuantizedLayer::group_of(const QuantizationConfig& config, int64_t out, int64_t in,
                                                   QuantizationConfig::Group scales) const {
  std::vector<QuantizationConfig::Group> groups = config.groups;
  groups.insert(groups.end(), {{1, in}, {out, in}});
  for (const QuantizationConfig::Group& group : groups) {
    if (ceil_div(out, group.rows) == scales.rows && ceil_div(in, group.cols) == scales.cols) return group;
  }
  refuse(fmt::format("{} by {} scales do not fit {} by {} weights", scales.rows, scales.cols, out, in));
}

void QuantizedLayer::refuse(const std::string& cause) const {
  fail_input(
      "{}: cannot read {}: {}. Check that config.json belongs to these weights, or use the original model.",
      path_.string(), codes_, cause);
}

StoredTensor QuantizedLayer::view(const BlockFormat& format, std::vector<int64_t> shape,
                                  std::function<void(int64_t, int64_t, char*)> make_lines) const {
  // Floats count as blocks where the kernels can take them, so that they too are [out, in] in every family.
  const bool is_plain = format.width == 1 && shape.back() % 32 != 0;
  const StoredTensor like{.dtype = is_plain ? DType::f32 : DType::blocks,
                          .dtype_name = std::string(format.name),
                          .shape = std::move(shape),
                          .path = path_,
                          .format = is_plain ? nullptr : &format};
  const int64_t cols = like.shape.back(), lines = like.size() / like.row_count() / cols;
  const auto make_rows = [lines, make_lines = std::move(make_lines)](int64_t first, int64_t count, char* to) {
    make_lines(first * lines, count * lines, to);
  };
  const auto release = [parts = taken_] {
    for (const StoredTensor& part : parts) part.release();
  };
  return made_by(like, {lines * format.row_bytes(cols), make_rows, release});
}

void join_quantized_tensors(const Model& model, NamedTensors& tensors) {
  const Config whole(*model.config, model.name + "/config.json");
  const Config config = whole.is_set("quantization_config") ? whole : text_config(whole);
  const QuantizationConfig quantization = read_quantization_config(config);
  if (quantization.method == QuantizationConfig::Method::none) return;
  const bool is_fp8 = quantization.method == QuantizationConfig::Method::fp8;
  const std::string ending =
      quantization.method == QuantizationConfig::Method::packed ? ".weight_packed" : ".qweight";
  std::vector<std::string> names;
  for (const auto& [name, tensor] : tensors) {
    const bool holds_codes = is_fp8 ? tensor.dtype_name.starts_with("F8_") && name.find("_scale") == name.npos
                                    : name.ends_with(ending);
    if (holds_codes) names.push_back(name);
  }
  if (names.empty())
    config.refuse("quantization_config", "no tensor is quantized in that way. Remove the key.");
  for (const std::string& name : names) {
    const std::string module = name.substr(0, name.rfind('.') + 1),
                      weight = is_fp8 ? name : module + "weight";
    StoredTensor joined =
        is_fp8 ? join_fp8(tensors, name, quantization) : join_int4(tensors, module, quantization);
    if (!tensors.emplace(weight, std::move(joined)).second)
      fail_input("{}: holds both {} and {}. Remove one.", tensors.at(weight).path.string(), name, weight);
  }
  std::erase_if(tensors, [](const auto& entry) { return scales_activations(entry.first); });
  drop_spare_biases(model, tensors);
  unpack_mixed_experts(tensors);
}

}  // namespace lathe
