#include "backends/cpu/step/decoding_step.h"

#include <algorithm>
#include <iterator>

#include "backends/cpu/ops/kernels.h"

namespace lathe::cpu {
namespace {

template <class... Kinds>
bool is_one_of(const Op& op) {
  return (op.is<Kinds>() || ...);
}

// Whether one thread runs it in a few microseconds.
bool is_small(const Instruction& step) {
  constexpr int64_t kMostValues = 32 << 10;
  const Op& op = *step.op;
  if (!is_one_of<EmbeddingOp, RopeTableOp, NormOp, HeadNormOp, RopeOp, ActivationOp, AddOp, ScaleOp,
                 QueryScaleOp, SigmoidGateOp, GatherColumnsOp, RescaleOp, ClampedSwigluOp, RouteOp>(op))
    return false;
  for (size_t i = 0; i < step.operands.size(); ++i) {
    if (op.operands()[i].access == Access::write && step.operands[i].size() > kMostValues) return false;
  }
  return true;
}

void run_instruction(Context& c, const Instruction& step) {
  launch(c, *step.op, step.operands, step.launch.workspace);
}

}  // namespace

DecodingStep::DecodingStep(Context& c, Context& serial, std::span<const Instruction> program)
    : c_(c), serial_(serial), program_(program.begin(), program.end()), parts_(1) {
  for (size_t i = 0; i < program_.size(); ++i) {
    const Instruction& step = program_[i];
    if (is_small(step)) {
      std::span<const Instruction>& small = parts_.back().small;
      small = {&step - small.size(), small.size() + 1};
      continue;
    }
    Part& part = parts_.emplace_back(Part{&step});
    if (!step.op->is<LinearOp>() || !Matvec::takes(c.simd, by_name<LinearOp, Tensor>(step.operands)))
      continue;
    LinearStage& linear = part.linear.emplace(c, step);
    if (i + 1 < program_.size() && linear.fuse(program_[i + 1])) ++i;
    packed_input_.resize(std::max<size_t>(packed_input_.size(), ceil_div(linear.packed_input_bytes(), 4)));
  }
  plan_prefetches();
}

void DecodingStep::plan_prefetches() {
  WeightPrefetcher::Chunks next;
  for (size_t i = parts_.size(); i-- > 0;) {
    Part& part = parts_[i];
    part.next_weight = next;
    if (part.linear) {
      next = part.linear->chunks();
    } else if (part.large && part.large->op->is<ExpertLinearOp>()) {
      next = {};  // which experts will run is not known ahead
    }
    part.cold.push_back(std::as_bytes(std::span(parts_).subspan(i, std::min<size_t>(2, parts_.size() - i))));
    part.cold.push_back(std::as_bytes(part.small));
    for (const Instruction& step : part.small) {
      part.cold.push_back(std::as_bytes(std::span(step.operands)));
      if (!step.op->is<NormOp>()) continue;
      const Args<NormOp> t = by_name<NormOp, Tensor>(step.operands);
      for (const Tensor& parameter : {t.weight, t.bias})
        part.cold.push_back(std::as_bytes(std::span(parameter.row(0), parameter.size())));
    }
  }
}

Stage DecodingStep::stage_of(size_t index) {
  const auto multiply = [this, index](int64_t begin, int64_t end, int thread) {
    const Part& part = parts_[index];
    for (size_t i = 0; begin == 0 && i < part.cold.size(); ++i) {
      for (size_t at = 0; at < part.cold[i].size(); at += 64) __builtin_prefetch(&part.cold[i][at], 0, 2);
    }
    c_.prefetch_when_idle(thread, part.next_weight);
    part.linear->run(packed_input_.data(), begin, end, thread);
  };
  const LinearStage& linear = *parts_[index].linear;
  return {linear.tasks(), multiply, linear.batch(), [this, index] { finish(index); }};
}

// Its tasks depend on the sequences' lengths, so each run plans them anew.
bool DecodingStep::add_attention(size_t index) {
  const Instruction& step = *parts_[index].large;
  std::vector<Stage> own =
      stages(step.op->as<CachedAttentionOp>(), by_name<CachedAttentionOp, Tensor>(step.operands), c_);
  if (own.empty()) return false;
  std::ranges::move(own, std::back_inserter(stages_));
  stages_.back().finish = [this, index] { finish(index); };
  return true;
}

void DecodingStep::finish(size_t index) {
  for (const Instruction& step : parts_[index].small) run_instruction(serial_, step);
  if (index + 1 == parts_.size()) return;
  if (const std::optional<LinearStage>& next = parts_[index + 1].linear)
    next->prepare(serial_, packed_input_.data());
}

void DecodingStep::run_region() {
  c_.run(stages_);
  stages_.clear();
}

void DecodingStep::run() {
  stages_.clear();
  for (size_t index = 0; index < parts_.size(); ++index) {
    const Part& part = parts_[index];
    if (part.linear) {
      stages_.push_back(stage_of(index));
      continue;
    }
    if (part.large && part.large->op->is<CachedAttentionOp>() && add_attention(index)) continue;
    run_region();
    if (part.large) run_instruction(c_, *part.large);
    [[maybe_unused]] const FlushSubnormals flush;
    finish(index);
  }
  run_region();
}

}  // namespace lathe::cpu
