#include <sys/resource.h>

#include <cmath>

#include "bench/lstm.h"
#include "bench/workloads.h"
#include "checkpoints/model_fields.h"
#include "cli/command.h"
#include "core/json.h"
#include "lathe/version.h"
#include "train/fields.h"

namespace lathe::cli {
namespace {

struct TimedWorkload {
  Figures (*run)(DeviceContext&, const BenchOptions&) = nullptr;
  std::string_view own_flags;  // those that some workloads refuse
};

const std::vector<std::pair<std::string, TimedWorkload>> kWorkloads = {
    {"finetune", {bench_finetune, "--lengths --method --quantize --model --untimed"}},
    {"pretrain", {bench_pretrain, "--untimed"}},
    {"generate", {bench_generate, "--quantize --model --untimed"}},
    {"prefill", {bench_prefill, "--quantize --model --untimed"}},
    {"extend", {bench_extend, "--cache --new"}},
    {"lstm", {bench_lstm, "--hidden"}},
    {"machine", {bench_machine}},
};

// The cached and new tokens of AXLearn's published cases. Its memory figures imply two sequences in f32.
constexpr std::pair<int64_t, int64_t> kExtendCases[] = {{1024, 1}, {4096, 1},  {32768, 1},
                                                        {4096, 8}, {4096, 64}, {4096, 512}};
constexpr int64_t kExtendBatch = 2;

double rounded(double value) { return std::round(value * 1e4) / 1e4; }

void print_line(Json line, const DeviceContext& device) {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  // A device allocates its plan and nothing else. The host's figure is the whole process's.
  line["peak_gib"] = device.backend->is_host() ? rounded(static_cast<double>(usage.ru_maxrss) / 0x1p20)
                                               : line.value("planned_gib", 0.0);
  line["device"] = device.backend->name();
  line["dtype"] = name_of(device.compute_dtype);
  line["lathe"] = version();
  print(to_line(line) + "\n");
}

void print_extend_cases(Invocation& call, BenchOptions o) {
  if (!call.flags.given("--batch")) o.batch = kExtendBatch;
  const auto print_case = [&] {
    Json line{{"cache", o.cached_tokens}, {"new", o.new_tokens}, {"batch", o.batch}};
    for (const auto& [name, value] : bench_extend(call.device(), o)) line[name] = value;
    print_line(std::move(line), call.device());
  };
  if (call.flags.given("--cache") || call.flags.given("--new")) return print_case();
  for (const auto& sizes : kExtendCases) {
    std::tie(o.cached_tokens, o.new_tokens) = sizes;
    print_case();
  }
}

}  // namespace

int bench(Invocation& call) {
  BenchOptions o;
  TimedWorkload workload;
  Flags& flags = call.flags;
  flags.choice("workload", workload, kWorkloads, "What to time");
  flags.required();
  flags.add("--shape", o.shape, "A preset or a config.json");
  flags.add("--model", o.model, "A model to time in place of --shape, for finetune, generate and prefill")
      .path_like();
  flags.add("--batch", o.batch, {1, 65536}, "Sequences a step; extend takes 2 unless this is given");
  flags.add("--seq", o.sequence_length, kSize, "Their length, for pretrain, prefill and lstm");
  flags.add("--lengths", o.lengths, "A file of their lengths, for finetune");
  flags.add("--hidden", o.hidden, {1, 1 << 16}, "The width, for lstm");
  flags.add("--cache", o.cached_tokens, {0, kSize.most}, "Tokens that each sequence holds, for extend");
  flags.add("--new", o.new_tokens, kSize, "Tokens to add to each; without both flags, extend runs six cases");
  flags.choice("--method", o.method, method_names(), "What to train, for finetune (default: lora)");
  add_quantize_field(flags, o.quantize,
                     "Quantize the frozen weight matrices, for finetune, generate and prefill");
  flags.add("--steps", o.steps, kPositive, "Timed steps, after warm-up; lstm takes 50 unless this is given");
  flags.add("--untimed", o.untimed, {0, 1000}, "Steps of warm-up (default: 1 for finetune, else 2)");
  add_memory_fields(flags, o.max_tokens, o.recompute);
  if (!call.parse()) return kDone;
  for (const char* flag :
       {"--lengths", "--hidden", "--cache", "--new", "--method", "--quantize", "--model", "--untimed"})
    flags.only_if(workload.own_flags.find(flag) != std::string_view::npos, {flag}, "on this workload");
  flags.only_if(workload.run != bench_extend, {"--shape", "--seq", "--max-tokens", "--recompute"},
                "on this workload");
  flags.only_if(workload.run != bench_lstm, {"--shape", "--max-tokens", "--recompute"}, "on this workload");
  flags.only_if(o.model.empty(), {"--shape"}, "with --model");
  if (workload.run == bench_lstm && !flags.given("--steps")) o.steps = 50;
  o.seed = call.seed;

  if (workload.run == bench_extend) {
    print_extend_cases(call, o);
    return kDone;
  }
  Json line;
  for (const auto& [name, value] : workload.run(call.device(), o)) line[name] = rounded(value);
  print_line(std::move(line), call.device());
  return kDone;
}

}  // namespace lathe::cli
