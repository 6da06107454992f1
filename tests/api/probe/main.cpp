// Calls the C++ interface with options by name, for tests/api/test_options.py.
// Usage: options_probe finetune|pretrain|generate|trainer MODEL [STRUCT NAME TYPE VALUE]...
#include <cstdio>
#include <map>
#include <sstream>

#include "lathe/lathe.h"

namespace {

using namespace lathe::api;

Option::Value value_of(const std::string& type, const std::string& text) {
  if (type == "bool") return text == "True";
  if (type == "int") return std::stol(text);
  if (type == "float") return std::stod(text);
  if (type != "list") return text;
  std::vector<std::string> items;
  std::istringstream lines(text);
  for (std::string item; std::getline(lines, item);) items.push_back(item);
  return items;
}

void run(const std::string& call, const std::string& name, std::map<std::string, Options>& options) {
  const Hardware hardware{.options = options["hardware"]};
  if (call == "finetune") finetune(name, {.options = options["call"]}, {}, hardware);
  if (call == "pretrain") pretrain({.options = options["call"]}, hardware);
  if (call == "trainer") {
    const Trainer trainer(name, {.options = options["call"]}, hardware);
    for (int step = 0; step < 3; ++step) std::printf("%.17g\n", trainer.step({{{1, 2}, {3, 4, 5}}}).loss);
  }
  if (call != "generate") return;
  const Model model(name, {.options = options["loading"]}, hardware);
  for (const Sample& sample : model.generate({model.encode("The")}, {.options = options["call"]})) {
    for (const int id : sample.ids) std::printf("%d ", id);
    std::puts("");
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    if (argc % 4 != 3) throw lathe::Error("expected a call, a model, and four words for each option");
    std::map<std::string, Options> options;
    for (int i = 3; i < argc; i += 4)
      options[argv[i]].emplace_back(argv[i + 1], value_of(argv[i + 2], argv[i + 3]));
    run(argv[1], argv[2], options);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return dynamic_cast<const lathe::InputError*>(&error) ? 2 : 1;
  }
}
