// Tunes a LoRA adapter on a file of examples, and samples from the result.
// Usage: tune MODEL DATA OUT PROMPT
#include <lathe/lathe.h>

#include <cstdio>

namespace api = lathe::api;

int main(int argc, char** argv) {
  try {
    if (argc != 5) throw lathe::InputError("usage: tune MODEL DATA OUT PROMPT");
    const char *base = argv[1], *data = argv[2], *out = argv[3], *prompt = argv[4];

    const api::Finetuned result = api::finetune(base, {.data = data, .out = out, .epochs = 20},
                                                {.lora_rank = 16, .lora_alpha = 32, .lr = 5e-3});
    std::printf("Lathe %s reached a loss of %.3f\n", lathe::version(), result.loss);

    const api::Model model(base, {.adapter = out});
    const api::Sampling greedy{.max_new_tokens = 40, .temperature = 0, .stop = {"\n"}};
    std::puts(model.generate({model.encode_prompt(prompt)}, greedy)[0].text.c_str());
  } catch (const lathe::Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
