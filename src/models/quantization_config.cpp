#include "models/quantization_config.h"

#include "core/ascii.h"
#include "core/json.h"

namespace lathe {
namespace {

using QuantizationMethod = QuantizationConfig::Method;

void add_group(const Config& config, const char* key, QuantizationConfig& result) {
  // -1 is a whole row.
  if (config.has(key) && config.json()[key] != -1) result.groups.push_back({1, config.count(key)});
}

void add_block(const Config& config, const char* key, QuantizationConfig& result) {
  if (!config.has(key)) return;
  const std::vector<int32_t> sides = config.ids(key);
  if (sides.size() != 2 || sides[0] == 0 || sides[1] == 0) config.refuse(key, "expected two sizes.");
  result.groups.push_back({sides[0], sides[1]});
}

QuantizationConfig read_gptq_or_awq(const Config& q, bool is_awq) {
  if (q.count("bits", 4) != 4) q.refuse("bits", "Lathe reads 4 bits only.");
  if (q.text("pack_dtype", "int32") != "int32") q.refuse("pack_dtype", "Lathe reads int32 only.");
  q.refuse_if_set({"is_marlin_format", "rotation", "adapter"});
  QuantizationConfig result{is_awq ? QuantizationMethod::awq : QuantizationMethod::gptq};
  // The tools differ in which of these keys they write.
  for (const char* key : {"checkpoint_format", "format", "version"}) {
    if (!q.has(key) || (!is_awq && key == std::string_view("version"))) continue;
    const std::string format = lower_case(q.text(key));
    if (is_awq ? format != "gemm" : !is_one_of(format, {"gptq", "gptq_v2"}))
      q.refuse(key, is_awq ? "Lathe reads AWQ's gemm only." : "Lathe reads gptq and gptq_v2.");
    if (is_awq) continue;
    if (format == "gptq_v2") result.method = QuantizationMethod::gptq_v2;
    break;
  }
  if (is_awq && !q.flag("zero_point", true)) q.refuse("zero_point", "Lathe reads AWQ with zero points only.");
  add_group(q, "group_size", result);
  return result;
}

QuantizationConfig read_compressed_tensors(const Config& q) {
  q.refuse_if_set({"transform_config", "moe_sparsity_config"});
  if (const Config sparsity = q.section("sparsity_config"); sparsity.text("format", "dense") != "dense")
    sparsity.refuse("format", "Lathe reads dense weights only.");
  const std::string format = q.text("format");
  if (!is_one_of(format, {"pack-quantized", "float-quantized", "naive-quantized"}))
    q.refuse("format", "Lathe reads float-quantized (FP8) and pack-quantized (4-bit integers).");
  const bool packed = format == "pack-quantized";
  QuantizationConfig result{packed ? QuantizationMethod::packed : QuantizationMethod::fp8};
  const Config groups = q.section("config_groups");
  for (const std::string& name : groups.keys()) {
    if (!groups.section(name).has("weights")) continue;
    const Config weights = groups.section(name).section("weights");
    const char* supported =
        packed ? "Lathe reads 4-bit integers in this format." : "Lathe reads 8-bit floats in this format.";
    if (weights.text("type", "int") != (packed ? "int" : "float")) weights.refuse("type", supported);
    if (weights.count("num_bits", 8) != (packed ? 4 : 8)) weights.refuse("num_bits", supported);
    if (!is_one_of(weights.text("strategy", "tensor"), {"tensor", "channel", "group", "block"}))
      weights.refuse("strategy", "Lathe reads tensor, channel, group and block.");
    add_group(weights, "group_size", result);
    add_block(weights, "block_structure", result);
  }
  return result;
}

}  // namespace

QuantizationConfig read_quantization_config(const Config& config) {
  if (!config.is_set("quantization_config")) return {};
  const Config q = config.section("quantization_config");
  const std::string method = lower_case(q.text("quant_method"));
  if (method == "mxfp4" && config.text("model_type") == "gpt_oss") return {};
  if (method == "gptq" || method == "awq") return read_gptq_or_awq(q, method == "awq");
  if (method == "compressed-tensors") return read_compressed_tensors(q);
  if (method != "fp8" && method != "fbgemm_fp8")
    q.refuse("quant_method",
             "Lathe reads gptq, awq, fp8, fbgemm_fp8 and compressed-tensors. Use the original model.");
  QuantizationConfig result{QuantizationMethod::fp8};
  add_block(q, "weight_block_size", result);
  return result;
}

}  // namespace lathe
