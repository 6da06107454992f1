#include "checkpoints/program/program_file.h"

#include <algorithm>
#include <cstring>
#include <fstream>

#include "checkpoints/program/serialized_graph.h"
#include "checkpoints/save.h"
#include "core/error.h"
#include "core/json.h"
#include "core/limits.h"
#include "models/expert_tensors.h"
#include "models/registry.h"

namespace lathe {
namespace {

constexpr const char* kProgramKey = "lathe_program";
constexpr int64_t kProgramVersion = 2;

// Version 1 lists the instructions, and version 2 has only the config. The families that version 1 can hold
// keep to it, so that an older Lathe still reads them.
bool lists_instructions(const Architecture& a) {
  constexpr std::string_view kTypes[] = {"llama", "mistral",           "qwen2",     "qwen3",
                                         "gpt2",  "lathe_transformer", "lathe_lstm"};
  return !a.family ||
         (!a.is_wrapped && std::count(std::begin(kTypes), std::end(kTypes), a.family->model_type) > 0);
}

std::string tensor_of_file(const Path& name) { return "files/" + name.string(); }

// A file is a tensor of whole words. Gives each one's length in bytes.
Json add_tokenizer_files(const Tokenizer& tokenizer, std::vector<TensorToWrite>& tensors) {
  Json lengths = Json::object();
  for (const Path& name : Tokenizer::file_names()) {
    const std::string* file = tokenizer.files().find(name);
    if (file == nullptr) continue;
    std::string bytes = *file;
    lengths[name.string()] = bytes.size();
    bytes.resize(round_up(std::ssize(bytes), 4));
    tensors.push_back({tensor_of_file(name), DType::i32, {std::ssize(bytes) / 4}, [bytes](void* to) {
                         std::memcpy(to, bytes.data(), bytes.size());
                       }});
  }
  return lengths;
}

// Only the names that a tokenizer's files can have are taken, so the program chooses no path.
void take_tokenizer(Model& model, const Config& lengths) {
  FileSet files{model.name};
  for (const Path& name : Tokenizer::file_names()) {
    const auto entry = model.tensors.extract(tensor_of_file(name));
    if (!entry && !lengths.has(name)) continue;
    if (!entry ||
        round_up(std::min<int64_t>(lengths.index(name, 0), INT32_MAX), 4) != std::ssize(entry.mapped().bytes))
      lengths.refuse(name, "the tensor of that file has another length. Export the model again.");
    if (lengths.index(name, 0) > kLargestSettingsFile)
      lengths.refuse(name, "that is too large for a tokenizer's file. Export the model again.");
    files.contents[name] = entry.mapped().bytes.substr(0, lengths.index(name, 0));
  }
  if (files.contents.empty()) return;
  try {
    std::optional<ChatTemplate> chat = ChatTemplate::load(files);
    model.set_text(Tokenizer::load(std::move(files)), std::move(chat));
  } catch (const InputError& error) {
    fail_input("{}: its tokenizer is damaged. Export the model again. {}", model.name, error.what());
  }
}

}  // namespace

bool is_program_file(const Path& path) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) return false;
  std::string start(128, '\0');
  std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start));
  return start.find(fmt::format("\"{}\"", kProgramKey)) != std::string::npos;
}

void write_program_file(const Model& model, std::vector<TensorToWrite> weights, const Path& path) {
  const bool lists = lists_instructions(model.architecture);
  Json program{
      {"version", lists ? 1 : kProgramVersion},
      {"context_length", model.architecture.context_length},
      {"config", saved_config(model, weights.front().dtype)},
      {"generation_config", saved_generation_config(model)},
      {"files", model.text.tokenizer ? add_tokenizer_files(*model.text.tokenizer, weights) : Json::object()}};
  if (lists) program["instructions"] = serialize_graph(model.architecture);
  write_safetensors(path, weights, {{kProgramKey, to_line(program)}});
}

Model read_program_file(const Path& path) {
  TensorFiles file = read_safetensors(path);
  const Json program = parse_json(file.metadata[kProgramKey], path.string() + ": " + kProgramKey);
  if (!program.is_object()) fail_input("{}: holds no program. Export the model again.", path.string());
  const Config c(program, path.string());
  if (c.count("version") > kProgramVersion)
    c.refuse("version", "a newer Lathe wrote this program. Upgrade Lathe.");
  const auto object_at = [&](const char* key) {
    c.section(key);  // refuses anything but an object
    return std::make_shared<const Json>(c.has(key) ? program[key] : Json::object());
  };
  const std::string name = std::filesystem::canonical(path).string();
  Model model{.name = name,
              .pinned_name = name,
              .config = object_at("config"),
              .generation_config = object_at("generation_config"),
              .architecture = c.count("version") > 1
                                  ? read_architecture(c.section("config"))
                                  : read_serialized_graph(program.value("instructions", Json()),
                                                          c.count("context_length"), path.string()),
              .tensors = std::move(file.tensors),
              .stop_tokens = c.section("generation_config").ids("eos_token_id")};
  take_tokenizer(model, c.section("files"));
  stack_experts(model.graph().parameters, model.tensors);
  match_tensors(model.graph().parameters, model.tensors, path.string(), "Export the model again.");
  return model;
}

}  // namespace lathe
