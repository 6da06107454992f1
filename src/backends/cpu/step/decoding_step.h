#pragma once

#include <optional>
#include <span>
#include <vector>

#include "backends/cpu/step/linear_stage.h"

namespace lathe::cpu {

// A decoding step of few rows as one parallel region. Each linear op is a stage, with its activation fused,
// and so is attention. Norms, residual additions, RoPE and the like are too small to divide, so the thread
// that finishes the stage before runs them, and they cost no barrier. Any other op, such as the experts' or a
// recurrence, runs between two regions. The bits are those of running the ops one by one.
class DecodingStep {
 public:
  // `serial` has one thread. The program's ops must outlive this.
  DecodingStep(Context& c, Context& serial, std::span<const Instruction> program);
  DecodingStep(const DecodingStep&) = delete;
  DecodingStep& operator=(const DecodingStep&) = delete;

  void run();

 private:
  // A large op and the small ones after it.
  struct Part {
    const Instruction* large = nullptr;  // the first part has none
    std::optional<LinearStage> linear;
    std::span<const Instruction> small;
    WeightPrefetcher::Chunks next_weight;
    std::vector<std::span<const std::byte>> cold;  // what `small` reads that the weights push out of cache
  };

  void plan_prefetches();
  Stage stage_of(size_t index);
  bool add_attention(size_t index);
  void finish(size_t index);
  void run_region();

  Context &c_, &serial_;
  std::vector<Instruction> program_;
  std::vector<Part> parts_;
  std::vector<float> packed_input_;
  std::vector<Stage> stages_;
};

}  // namespace lathe::cpu
