#pragma once

#include <string>
#include <vector>

#include "core/os/files.h"
#include "runtime/device_context.h"
#include "train/method.h"
#include "train/options.h"

// Timed runs of the code that the commands use, on random weights and tokens.
namespace lathe {

struct BenchOptions {
  std::string shape = "llama-135m";
  int64_t batch = 4;
  int64_t sequence_length = 256;
  int64_t hidden = 64;                           // an LSTM's width
  int64_t cached_tokens = 4096, new_tokens = 1;  // of each sequence that is extended
  Method method = Method::lora;
  std::optional<Quantization> quantize;
  int64_t steps = 3;               // timed, after warm-up
  std::optional<int64_t> untimed;  // the steps of warm-up
  int64_t max_tokens = 0;
  std::optional<Recompute> recompute;
  Path lengths;  // of the examples to fine-tune on, separated by white space; default: seeded, 16 to 512
  uint64_t seed = 0;
  std::string model;  // whose own weights take the place of random ones in `shape`
};

using Figures = std::vector<std::pair<std::string, double>>;

// The method with its default settings, and every token trained.
Figures bench_finetune(DeviceContext& device, const BenchOptions& options);
Figures bench_pretrain(DeviceContext& device, const BenchOptions& options);
// 128 greedy tokens after a prompt of 32.
Figures bench_generate(DeviceContext& device, const BenchOptions& options);
// Prompts into an empty cache, with logits for the last token.
Figures bench_prefill(DeviceContext& device, const BenchOptions& options);
// One extension of the KV cache, in a layer of width 2,048 with 16 heads. `write_ms` is the QKV projection
// and the write, with attention cut to each token's own key, and `step_ms` has the whole attention.
Figures bench_extend(DeviceContext& device, const BenchOptions& options);
// The best rates for a large matmul and for reading memory.
Figures bench_machine(DeviceContext& device, const BenchOptions& options);

}  // namespace lathe
