#include "backends/cuda/ops/attention/attention_plans.h"

#include <algorithm>

#include "backends/cuda/ops/kernels.h"
#include "core/error.h"
#include "core/progress.h"

namespace lathe::cuda {
namespace {

// cuDNN starts blocks for every sequence of the capacity, empty or not. So a larger capacity than this has a
// second plan, for batches of few sequences.
constexpr int64_t kFewSequences = 128;

void require_usable_cudnn(size_t version) {
  const std::string name = fmt::format("cuDNN {}.{}.{}", version / 10000, version / 100 % 100, version % 100);
  // Packed statistics, and a backward workspace sized by the tokens, came with 9.6.
  if (version < 90600) fail("{} is older than 9.6. Install a later one.", name);
  if (version == 91000 || version == 91001)
    fail("{} has known bugs in attention. Install 9.10.2 or later.", name);
}

// Forward's operands are a subset of backward's.
Args<AttentionBackwardOp> widened(const Args<AttentionOp>& t) {
  return {.qkv = t.qkv,
          .offsets = t.offsets,
          .row_keys = t.row_keys,
          .y = t.y,
          .logsumexp = t.logsumexp,
          .prompts = t.prompts};
}

AttentionShape shape_of(const AttentionOp& op, const Args<AttentionBackwardOp>& t, const Launch& launch) {
  // cuDNN works in tiles of up to 128 tokens.
  const int64_t tokens = round_up(std::max(launch.max_tokens, t.qkv.rows), 128);
  const int64_t limit = launch.limits.sequence_length;
  const int64_t length = limit > 0 ? std::min(round_up(limit, 128), tokens) : tokens;
  const int64_t live = t.offsets.rows - 1, sequences = std::max(launch.max_sequences, live);
  return {.backward = static_cast<bool>(t.dy),
          .dtype = t.qkv.dtype,
          .query_heads = op.heads.query,
          .key_heads = op.heads.key_value,
          .width = op.heads.width,
          .scale = op.scale,
          .window = op.window < length ? op.window : 0,
          .tokens = tokens,
          .sequences = live <= kFewSequences ? std::min(sequences, kFewSequences) : sequences,
          .length = length,
          .qkv_stride = t.qkv.stride,
          .y_stride = t.y.stride};
}

RaggedLayout allocate_layout(const AttentionShape& shape, BumpAllocator& allocator) {
  const auto starts = [&] { return static_cast<int64_t*>(allocator.take(8 * (shape.sequences + 1))); };
  RaggedLayout layout{static_cast<int32_t*>(allocator.take(4 * shape.sequences)), starts(), starts(),
                      starts()};
  if (shape.has_dense_gradients()) {
    layout.dense_starts = starts();
    layout.d_keys = allocator.take(shape.tokens, shape.key_heads * shape.width, shape.dtype).data;
    layout.d_values = allocator.take(shape.tokens, shape.key_heads * shape.width, shape.dtype).data;
  }
  return layout;
}

// What cudnn-frontend sets aside for backward: the queries' gradient in f32, a sum for each query, and for
// GQA the gradients of keys and values for every query head. The library adds a little for each sequence.
int64_t estimated_bytes(const AttentionShape& shape) {
  const int64_t library = (1 << 20) + 4096 * shape.sequences;
  if (!shape.backward) return library;
  const int64_t for_every_head = shape.has_dense_gradients() ? 2 * shape.query_heads * shape.width : 0;
  return library + 4 * shape.tokens * (shape.qkv_stride + for_every_head + shape.query_heads);
}

}  // namespace

bool AttentionPlans::suits_cudnn(const AttentionOp& op, const Operands& t, const Context& c) const {
  // Other GPUs have no ragged attention, or none whose backward is sized by the tokens.
  const int generation = c.device.architecture / 10;
  if (!enabled_ || (generation != 9 && generation != 10)) return false;
  // A ragged sequence's keys must lie in consecutive rows, which those of a shared prompt do not.
  if (t.prompts) return false;
  if (t.qkv.dtype == DType::f32 || op.dropout || (op.heads.width != 64 && op.heads.width != 128))
    return false;
  // cuDNN's deterministic backward would keep every score of a batch at full capacity.
  return !t.dy || (!c.deterministic && t.dy.stride == t.y.stride && t.d_qkv.stride == t.qkv.stride);
}

int64_t AttentionPlans::workspace_for(const AttentionOp& op, const Operands& t, const Context& c) const {
  if (!suits_cudnn(op, t, c)) return 0;
  const AttentionShape shape = shape_of(op, t, {});
  BumpAllocator allocator;
  allocate_layout(shape, allocator);
  return allocator.used() + estimated_bytes(shape);
}

int64_t AttentionPlans::workspace(const AttentionOp& op, const Args<AttentionOp>& t, const Context& c) const {
  return workspace_for(op, widened(t), c);
}

int64_t AttentionPlans::workspace(const AttentionBackwardOp& op, const Operands& t, const Context& c) const {
  return workspace_for(op.forward, t, c);
}

AttentionPlans::Entry& AttentionPlans::entry_for(const AttentionShape& shape, const Device& device) {
  const auto known = std::find_if(entries_.begin(), entries_.end(),
                                  [&](const Entry& entry) { return entry.shape == shape; });
  if (known != entries_.end()) return *known;
  const auto plan = [shape, device] {
    check(cudaSetDevice(device.index), "choosing the GPU");
    require_usable_cudnn(cudnn_version());
    return plan_with_cudnn(shape);
  };
  return entries_.emplace_back(Entry{shape, std::async(std::launch::async, plan)});
}

void AttentionPlans::prepare(const Instruction& instruction, const Context& c) {
  const auto start = [&](const AttentionOp& op, const Operands& t) {
    if (t.qkv.rows == 0 || !suits_cudnn(op, t, c)) return;
    AttentionShape shape = shape_of(op, t, instruction.launch);
    entry_for(shape, c.device);
    shape.sequences = std::min(shape.sequences, kFewSequences);
    entry_for(shape, c.device);
  };
  const std::span<const Tensor> operands = instruction.operands;
  if (const auto* op = instruction.op->get_if<AttentionOp>(); op && !by_name<AttentionOp>(operands).sinks)
    start(*op, widened(by_name<AttentionOp>(operands)));
  if (const auto* op = instruction.op->get_if<AttentionBackwardOp>())
    start(op->forward, by_name<AttentionBackwardOp>(operands));
}

void AttentionPlans::finish_planning(Entry& entry) {
  try {
    entry.plan = entry.pending.get();
  } catch (const std::exception& error) {
    if (!std::exchange(warned_, true))
      warn(fmt::format("attention runs on Lathe's own, slower kernels, because {}", error.what()));
    return;
  }
  if (entry.plan->workspace_bytes() > estimated_bytes(entry.shape))
    entry.own_workspace = allocate_on_device(entry.plan->workspace_bytes());
}

bool AttentionPlans::run_plan(const AttentionOp& op, const Operands& t, Context& c) {
  const bool aligned = has_aligned_rows(t.qkv) && has_aligned_rows(t.y) && has_aligned_rows(t.dy) &&
                       has_aligned_rows(t.d_qkv) && t.logsumexp.stride == op.heads.query;
  if (!suits_cudnn(op, t, c) || !aligned) return false;
  Entry& entry = entry_for(shape_of(op, t, c.launch), c.device);
  if (entry.pending.valid()) finish_planning(entry);
  if (!entry.plan) return false;
  BumpAllocator allocator(c.launch.workspace);
  const RaggedLayout layout = allocate_layout(entry.shape, allocator);
  write_ragged_layout(entry.shape, t.offsets, layout, c);
  entry.plan->run(t, layout, entry.own_workspace ? entry.own_workspace.get() : allocator.take(0), c.stream);
  c.after_own_kernel = false;
  if (entry.shape.has_dense_gradients()) {
    const int64_t cols = op.heads.key_value_width();
    const auto copy_to = [&](int64_t column, void* dense) {
      copy_matrix(Tensor::dense(dense, t.d_qkv.rows, cols, t.d_qkv.dtype), t.d_qkv.col_range(column, cols),
                  c);
    };
    copy_to(op.heads.key_column(0), layout.d_keys);
    copy_to(op.heads.value_column(0), layout.d_values);
  }
  return true;
}

bool AttentionPlans::run(const AttentionOp& op, const Args<AttentionOp>& t, Context& c) {
  return run_plan(op, widened(t), c);
}

bool AttentionPlans::run(const AttentionBackwardOp& op, const Operands& t, Context& c) {
  return run_plan(op.forward, t, c);
}

}  // namespace lathe::cuda
