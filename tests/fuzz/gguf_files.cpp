#include <fmt/format.h>

#include <algorithm>

#include "checkpoints/gguf/gguf_import.h"
#include "core/json.h"
#include "formats/gguf_bytes.h"
#include "fuzz/target.h"

namespace lathe::fuzz {
namespace {

namespace g = gguf_bytes;

uint32_t gguf_type_of(const Json& value) {
  return value.is_string() ? 8 : value.is_boolean() ? 7 : value.is_number_float() ? 6 : 11;
}

std::string gguf_scalar(const Json& value, uint32_t type) {
  if (type == 8) return g::text(value.is_string() ? value.get<std::string>() : "");
  if (type == 7) return lathe::bytes_of(value == true);
  if (type == 6)
    return lathe::bytes_of(
        static_cast<float>(value.is_number() ? std::clamp(value.get<double>(), -1e38, 1e38) : 0));
  return lathe::bytes_of(value.is_number_integer() ? value.get<int64_t>() : 0);
}

// `tensors` holds, by name, the type and then the axes. Their data is zeros, if they are small.
std::string gguf_of_json(const Json& metadata, const Json& tensors) {
  std::vector<std::string> keys, entries;
  for (const auto& [name, value] : metadata.items()) {
    if (!value.is_array()) {
      keys.push_back(g::key(name, gguf_type_of(value), gguf_scalar(value, gguf_type_of(value))));
      continue;
    }
    const uint32_t type = value.empty() ? 8 : gguf_type_of(value[0]);
    std::string items;
    for (const Json& item : value) items += gguf_scalar(item, type);
    keys.push_back(g::key(name, 9, g::list(type, value.size(), items)));
  }
  uint64_t offset = 0;
  for (const auto& [name, value] : tensors.items()) {
    std::vector<uint64_t> numbers;
    for (const Json& item : value) numbers.push_back(item.is_number_unsigned() ? item.get<uint64_t>() : 0);
    if (numbers.empty()) continue;
    entries.push_back(g::tensor(name, {numbers.begin() + 1, numbers.end()}, numbers[0], offset));
    uint64_t bytes = 4;
    for (size_t i = 1; i < numbers.size(); ++i) bytes = std::min<uint64_t>(bytes * numbers[i], 1 << 14);
    offset += (bytes + 31) / 32 * 32;
  }
  return g::file(keys, entries, std::string(offset, '\0'));
}

// A whole file; or its metadata and its tensors as JSON, so that changes get past the structure.
void run_gguf(const Parts& parts) {
  const std::string bytes = parts[0].starts_with('{') ? gguf_of_json(parse_json_object(parts[0], "metadata"),
                                                                     parse_json_object(parts[1], "tensors"))
                                                      : parts[0];
  const Path path = scratch_file("model.gguf", bytes);
  const GgufContents contents = read_gguf(path);
  for (const auto& entry : contents.metadata) {
    entry.second.to_json();
    entry.second.numbers();
    entry.second.texts();
  }
  const std::string_view file = contents.file->bytes();
  for (const auto& [name, tensor] : contents.tensors) {
    require(file.substr(tensor.bytes.data() - file.data(), tensor.bytes.size()).size() == tensor.bytes.size(),
            "a tensor lies inside its file");
  }
  if (!contents.tensors.contains("token_embd.weight")) {
    const auto tokenizer = load_gguf_text(path).tokenizer;
    tokenizer->decode(tokenizer->encode("ab a<s>\xc3\xa9", true).ids);
    require(!tokenizer->files().contents.empty(), "a tokenizer can be saved");
    return;
  }
  for (const auto& [name, tensor] : load_gguf_model(path, ModelFiles::weights).tensors) {
    std::vector<float> values(tensor.size());
    tensor.read(0, tensor.size(), values.data(), DType::f32);
  }
}

std::vector<Parts> gguf_seeds() {
  const std::string tensors = R"({"token_embd.weight": [8, 32, 6], "output_norm.weight": [0, 32],
    "blk.0.attn_norm.weight": [0, 32], "blk.0.attn_q.weight": [2, 32, 32], "blk.0.attn_k.weight": [1, 32, 16],
    "blk.0.attn_v.weight": [30, 32, 16], "blk.0.attn_output.weight": [3, 32, 32], "blk.0.ffn_norm.weight": [0, 32],)";
  const std::string dense = R"("blk.0.ffn_gate.weight": [6, 32, 32], "blk.0.ffn_up.weight": [20, 32, 32],
    "blk.0.ffn_down.weight": [39, 32, 32]})";
  const std::string experts = R"("blk.0.attn_q_norm.weight": [0, 16], "blk.0.attn_k_norm.weight": [0, 16],
    "blk.0.ffn_gate_inp.weight": [0, 32, 2], "blk.0.ffn_gate_exps.weight": [8, 32, 32, 2],
    "blk.0.ffn_up_exps.weight": [2, 32, 32, 2], "blk.0.ffn_down_exps.weight": [7, 32, 32, 2]})";
  const Json sizes = parse_json(R"({"block_count": 1, "context_length": 64, "embedding_length": 32,
    "feed_forward_length": [32], "attention.head_count": 2, "attention.head_count_kv": 1,
    "attention.key_length": 16, "attention.layer_norm_rms_epsilon": 1e-5, "rope.dimension_count": 16,
    "rope.freq_base": 100.0, "rope.scaling.type": "linear", "rope.scaling.factor": 2.0})",
                                "sizes");
  const char* with_experts = R"("expert_count": 2, "expert_used_count": 1, "expert_feed_forward_length": 32)";
  const std::string delta = R"("ssm.state_size": 16, "ssm.time_step_rank": 4, "ssm.group_count": 2,
    "ssm.conv_kernel": 4, "full_attention_interval": 2, "block_count": 2, "feed_forward_length": 32)";
  const std::pair<std::string, std::string> architectures[] = {
      {"llama", ""},
      {"qwen3moe", with_experts},
      {"gpt-oss",
       with_experts + std::string(R"(, "attention.sliding_window": 8, "rope.scaling.type": "yarn")")},
      {"qwen35", delta},
      {"granite", R"("logit_scale": 2.0, "rope.scaling.finetuned": false)"},
      {"mistral3", R"("attention.temperature_scale": 0.1)"},
      {"olmo2", R"("attention.sliding_window": 8, "attention.sliding_window_pattern": [true])"},
      {"lfm2", R"("shortconv.l_cache": 3, "block_count": 2, "feed_forward_length": 32,
                  "attention.head_count_kv": [1, 0])"},
      {"gemma4", R"("attention.key_length_swa": 16, "attention.shared_kv_layers": 0)"}};
  const Json text = parse_json(R"({"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "llama-bpe",
    "tokenizer.ggml.tokens": ["<unk>", "<s>", "a", "b", "ab", "\u2581"], "tokenizer.ggml.merges": ["a b"],
    "tokenizer.ggml.token_type": [2, 3, 1, 1, 1, 1], "tokenizer.ggml.scores": [0.0, 0.0, -1.0, -2.0, -3.0, -4.0],
    "tokenizer.ggml.bos_token_id": 1, "tokenizer.ggml.eos_token_id": 1, "general.sampling.temp": 0.5,
    "tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}"})",
                               "text");
  std::vector<Parts> seeds;
  for (const auto& [architecture, more] : architectures) {
    Json metadata = text, own = sizes;
    own.update(parse_json("{" + more + "}", architecture));
    metadata["general.architecture"] = architecture;
    for (const auto& [key, value] : own.items()) metadata[fmt::format("{}.{}", architecture, key)] = value;
    seeds.push_back({to_line(metadata), tensors + (architecture == "qwen3moe" ? experts : dense)});
  }
  seeds.push_back({gguf_of_json(parse_json(seeds[0][0], ""), parse_json(seeds[0][1], ""))});
  for (const char* model : {"gpt2", "llama", "gemma4"}) {
    Json metadata = text;
    metadata["tokenizer.ggml.model"] = model;
    seeds.push_back({to_line(metadata), "{}"});
    seeds.push_back({gguf_of_json(metadata, Json::object())});
  }
  return seeds;
}

}  // namespace

const Target kGguf{"gguf", run_gguf, gguf_seeds};

}  // namespace lathe::fuzz
