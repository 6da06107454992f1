// lit-llama's layout: one file and no config, with matrices that GPTQ may have quantized.
#include <fmt/ranges.h>

#include "checkpoints/meta/llama_checkpoint.h"
#include "checkpoints/meta/llama_names.h"
#include "core/error.h"
#include "core/json.h"
#include "core/progress.h"
#include "formats/repository_files.h"
#include "formats/tensor_views.h"

namespace lathe {
namespace {

constexpr int64_t kUsualHeadWidth = 128;

// No tensor tells. lit-llama itself goes by the width, and knows four.
int64_t count_heads(const Path& file, int64_t width) {
  for (const auto& [name, key] : {std::pair("params.json", "n_heads"), std::pair("config.json", "n_head"),
                                  std::pair("config.json", "num_attention_heads")}) {
    const Path path = file.parent_path() / name;
    if (!is_present(path)) continue;
    const Json json = read_json_object(path);
    const Config config(json, path.string());
    if (!config.has(key)) continue;
    if (width % (2 * config.count(key)) != 0)
      config.refuse(key,
                    fmt::format("it must divide the model's width, {}, into heads of an even width.", width));
    return config.count(key);
  }
  if (width == 4096 || width == 5120 || width == 6656 || width == 8192) return width / kUsualHeadWidth;
  const std::string doubt = fmt::format(
      "{}: does not record its number of heads, and {} is not the width of a LLaMA. Write "
      "{{\"n_heads\": N}} in params.json beside it.",
      file.string(), width);
  if (width % kUsualHeadWidth != 0) fail_input("{}", doubt);
  warn(fmt::format("{} Until then it is taken to have {}.", doubt, width / kUsualHeadWidth));
  return width / kUsualHeadWidth;
}

// A weight is (code - zero) * scale, with one zero and scale a row. Of two codes in a byte, the low one is
// first.
StoredTensor dequantized(const NamedTensors& tensors, const std::string& module, int64_t inputs,
                         const Path& file) {
  const StoredTensor &codes = required_matrix(tensors, module + ".quant_weight", file),
                     &scales = required_matrix(tensors, module + ".scales", file),
                     &zeros = required_matrix(tensors, module + ".zeros", file);
  const std::vector<int64_t> column{codes.row_count(), 1};
  const auto is_column = [&](const StoredTensor& t) {
    return t.shape == column && t.dtype && t.dtype != DType::i32;
  };
  const bool is_int4 = codes.shape[1] * 2 == inputs;
  if (codes.dtype_name != "U8" || (!is_int4 && codes.shape[1] != inputs) || !is_column(scales) ||
      !is_column(zeros)) {
    fail_input(
        "{}: {} is not {} columns of gptq.int4 or gptq.int8 with one scale a row. Use the model that it was "
        "quantized from.",
        file.string(), module, inputs);
  }
  const DType type = scales.dtype.value();
  const int64_t row_bytes = inputs * size_of(type);
  const auto make_rows = [=](int64_t first, int64_t count, char* to) {
    std::string buffer;
    const auto* packed = reinterpret_cast<const uint8_t*>(codes.rows(first, count, buffer).data());
    std::vector<float> scale(count), zero(count), values(inputs);
    scales.read(first, count, scale.data(), DType::f32);
    zeros.read(first, count, zero.data(), DType::f32);
    for (int64_t row = 0; row < count; ++row, packed += codes.shape[1]) {
      for (int64_t i = 0; i < inputs; ++i) {
        const int code = is_int4 ? (packed[i / 2] >> (i % 2 * 4)) & 0xf : packed[i];
        values[i] = (static_cast<float>(code) - zero[row]) * scale[row];
      }
      convert(to + row * row_bytes, type, values.data(), DType::f32, inputs);
    }
  };
  StoredTensor like = scales;
  like.shape[1] = inputs;
  return made_by(like, {row_bytes, make_rows, [codes] { codes.release(); }});
}

NamedTensors with_plain_weights(const NamedTensors& tensors, int64_t width, const Path& file) {
  NamedTensors plain = tensors;
  for (const auto& entry : tensors) {
    const SplitName name(entry.first);
    if (name.ending != ".quant_weight") continue;
    const int64_t inputs =
        name.module.ends_with(".mlp.c_proj")
            ? required_matrix(tensors, SplitName(name.module).module + ".c_fc1.quant_weight", file)
                  .row_count()
            : width;
    plain[name.module + ".weight"] = dequantized(tensors, name.module, inputs, file);
    for (const char* ending : {".quant_weight", ".scales", ".zeros"}) plain.erase(name.module + ending);
  }
  if (plain.size() < tensors.size())
    note("GPTQ weights are expanded as they are read. --quantize int8 keeps the model small.");
  return plain;
}

}  // namespace

ConvertedLlama convert_lit_llama(const Path& file, const NamedTensors& tensors) {
  const int64_t width = required_matrix(tensors, kLitLlamaEmbedding, file).shape[1],
                heads = count_heads(file, width);
  ConvertedLlama llama{{}, heads, width / heads};
  int64_t layers = 0;
  for (const auto& [name, tensor] : with_plain_weights(tensors, width, file)) {
    if (name.ends_with(".rope_cache")) continue;
    const SplitName split(name);
    const std::vector<std::string> modules = converted_modules(split.module, LlamaLayout::lit_llama);
    if (modules.empty() || (split.ending != ".weight" && split.ending != ".scale")) {
      llama.tensors.emplace(name, tensor);  // to be reported as unused
    } else {
      add_converted(llama.tensors, modules, ".weight", tensor, llama.head_width);
    }
    layers += split.module.ends_with(".rms_1");
  }
  // lit-llama has these in its code.
  llama.settings = std::make_shared<Json>(Json{{"num_hidden_layers", layers},
                                               {"max_position_embeddings", 2048},
                                               {"rms_norm_eps", 1e-5},
                                               {"rope_theta", 10000.0}});
  return llama;
}

}  // namespace lathe
