// fuzz --target=NAME [libFuzzer's flags] CORPUS, or with --seed=FOLDER to write that target's seeds there.
// Without a target it lists them.
#include <fstream>
#include <random>

#include "fuzz/target.h"
#include "support/temporary_folder.h"

namespace lathe::fuzz {
namespace {

constexpr std::string_view kSeparator = "\n\x1e\x1e\x1e\n";
constexpr const Target* kTargets[] = {&kSafetensors,  &kPickle,     &kIndexes,   &kPrograms,
                                      &kCheckpoints,  &kTokenizers, &kTemplates, &kRows,
                                      &kDatasetCards, &kGguf,       &kAnswers,   &kSchemas};

const Target* chosen = nullptr;

const TemporaryFolder& scratch() {
  static const TemporaryFolder folder;
  return folder;
}

Parts split(const uint8_t* data, size_t size) {
  std::string_view input(reinterpret_cast<const char*>(data), size);
  Parts parts;
  for (size_t end = 0; (end = input.find(kSeparator)) != input.npos;
       input.remove_prefix(end + kSeparator.size()))
    parts.emplace_back(input.substr(0, end));
  parts.emplace_back(input);
  return parts;
}

std::string join(const Parts& parts) {
  std::string input = parts.front();
  for (size_t i = 1; i < parts.size(); ++i) input.append(kSeparator).append(parts[i]);
  return input;
}

std::string_view flag(const std::vector<std::string_view>& arguments, std::string_view start) {
  for (const std::string_view argument : arguments) {
    if (argument.starts_with(start)) return argument.substr(start.size());
  }
  return {};
}

}  // namespace

Path scratch_file(const Path& name, std::string_view bytes) {
  const Path path = scratch() / name;
  std::ofstream(path, std::ios::binary) << bytes;
  return path;
}

void require(bool holds, const char* claim) {
  if (!holds) fail("it does not hold that {}", claim);
}

extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  const std::vector<std::string_view> arguments(*argv, *argv + *argc);
  for (const Target* target : kTargets) {
    if (target->name == flag(arguments, "--target=")) chosen = target;
  }
  if (chosen == nullptr) {
    for (const Target* target : kTargets) fmt::print("{}\n", target->name);
    std::exit(arguments.size() > 1);
  }
  if (const Path folder = flag(arguments, "--seed="); !folder.empty()) {
    make_folder(folder);
    int number = 0;
    for (const Parts& seed : chosen->seeds())
      write_file(folder / fmt::format("seed-{}", ++number), join(seed));
    std::exit(0);
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  Parts parts = split(data, size);
  if (parts.size() < 3) parts.resize(3);
  for (const auto& entry : std::filesystem::directory_iterator(scratch().path()))
    std::filesystem::remove(entry);
  try {
    chosen->run(parts);
  } catch (const InputError&) {
    // A refusal is the right answer to most inputs.
  }
  return 0;
}

// Changing bytes at random nearly always breaks JSON, so most changes to it are made to its values.
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  std::minstd_rand random(seed);
  Parts parts = split(data, size);
  std::string& part = parts[random() % 2 == 0 ? 0 : random() % parts.size()];
  if (random() % 8 == 0 || !mutate_json(part, random())) mutate_bytes(part);
  return join(parts).copy(reinterpret_cast<char*>(data), most);
}

}  // namespace lathe::fuzz
