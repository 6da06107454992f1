#include "runtime/tensor_group.h"

#include <algorithm>

#include "ops/nn/scale.h"
#include "ops/parameters/derive.h"

namespace lathe {

void TensorGroup::run(const Instruction& instruction) {
  if (const auto* collective = instruction.op->get_if<CollectiveOp>())
    return run(collective->action, by_name<CollectiveOp, Tensor>(instruction.operands));
  run(instruction.op->as<SplitLossOp>(), by_name<SplitLossOp, Tensor>(instruction.operands),
      instruction.launch);
}

void TensorGroup::copy(const Tensor& from, const Tensor& to) {
  if (from.data != to.data && to.rows > 0) backend_.copy(to.data, from.data, to.size() * size_of(to.dtype));
}

Tensor TensorGroup::own_rows(const Tensor& whole) const {
  const Stripe own = rank_.share_of(whole.rows);
  return whole.row_range(own.first, own.count);
}

// The last shares may reach past the batch's rows. The arena has room for that, and nothing reads it.
void TensorGroup::run(CollectiveOp::Action action, const Args<CollectiveOp>& t) {
  switch (action) {
    case CollectiveOp::Action::all_reduce:
      copy(t.terms, t.whole);
      return communicator_.wait(communicator_.all_reduce(t.whole.data, t.whole.size(), t.whole.dtype));
    case CollectiveOp::Action::reduce_scatter:
      copy(t.terms, t.whole);
      communicator_.wait(communicator_.reduce_scatter(t.whole.data, share_size(t.whole), t.whole.dtype));
      return copy(own_rows(t.whole), t.y);
    case CollectiveOp::Action::gather_rows:
      copy(t.x, own_rows(t.y));
      return communicator_.wait(communicator_.all_gather(t.y.data, share_size(t.y) * size_of(t.y.dtype)));
    case CollectiveOp::Action::keep_own_rows: return copy(own_rows(t.x), t.y);
    case CollectiveOp::Action::pad_own_rows:
      backend_.zero(t.y.data, t.y.size() * size_of(t.y.dtype));
      return copy(t.x, own_rows(t.y));
    case CollectiveOp::Action::gather_columns: return gather_columns(t);
  }
}

void TensorGroup::gather_columns(const Args<CollectiveOp>& t) {
  const int64_t rows = t.y.rows, each = t.whole.cols / rank_.size;
  if (rows == 0) return;
  const auto share_of = [&](int64_t rank) {
    return Tensor::dense(t.whole.data, rank_.size * rows, each, t.y.dtype)
        .row_range(rank * rows, rows)
        .col_range(0, std::min(each, t.y.cols - rank * each));
  };
  backend_.run(DeriveOp{}, {t.x, share_of(rank_.rank)});
  communicator_.wait(communicator_.all_gather(t.whole.data, rows * each * size_of(t.y.dtype)));
  for (int64_t rank = 0; rank < rank_.size; ++rank)
    backend_.run(DeriveOp{}, {share_of(rank), t.y.col_range(rank * each, share_of(rank).cols)});
}

void TensorGroup::run(const SplitLossOp& op, const Args<SplitLossOp>& t, const Launch& launch) {
  const int64_t total = t.loss.x.rows;
  if (total == 0) return;
  const LinearOp head{op.loss.compute_dtype};
  const LogitStatsOp own{op.first_token, op.loss.temperature};
  const int64_t chunk_rows = ceil_div(total, ceil_div(total, t.logits.rows));
  for (int64_t first = 0; first < total; first += chunk_rows) {
    const int64_t rows = std::min(chunk_rows, total - first);
    const LossChunk chunk(t, first, rows);
    const Tensor logits = chunk.forward.y, targets = t.loss.targets.row_range(first, rows),
                 stats = t.stats.row_range(0, rank_.size * rows);
    backend_.run(head, chunk.forward, launch);
    if (op.loss.logit_cap > 0) backend_.run(SoftCapOp{op.loss.logit_cap}, {logits, logits});
    backend_.run(own, {logits, targets, stats.row_range(rank_.rank * rows, rows)});
    communicator_.wait(communicator_.all_gather(stats.data, 4 * rows * stats.cols));
    backend_.run(LogitLossOp{own, op.loss.logit_cap},
                 {logits, targets, stats, t.loss.dx ? t.loss.scale.row_range(first, rows) : Tensor{},
                  t.loss.losses.row_range(first, rows), chunk.backward.dy});
    if (t.loss.dx) backend_.run(LinearBackwardOp{head}, chunk.backward, launch);
  }
}

void OwnIds::assign(std::span<const int32_t> ids, const Stripe& own_vocabulary) {
  rows.clear();
  mask.clear();
  for (const int32_t id : ids) {
    const bool is_own = id >= own_vocabulary.first && id < own_vocabulary.end();
    // The others are spread over the rows, because a GPU adds one row's gradients in turn.
    rows.push_back(static_cast<int32_t>(is_own ? id - own_vocabulary.first : id % own_vocabulary.count));
    mask.push_back(is_own ? 1 : 0);
  }
}

int64_t tensor_traffic(const Program& program) {
  const Graph& graph = program.graph;
  const RowCounts& counts = program.options.capacity;
  const auto bytes_of = [&](Value value) {
    return graph[value].row_count(counts) * graph[value].cols * size_of(graph[value].form.dtype);
  };
  int64_t bytes = 0;
  for (const Node& node : graph.nodes) {
    if (node.is<SplitLossOp>()) bytes += 4 * LogitStatsOp::kColumns * counts.scored * graph.tensor.size;
    const auto* op = node.op.get_if<CollectiveOp>();
    if (!op) continue;
    const auto t = node.get<CollectiveOp>();
    // An all-reduce sends twice as much as a reduce-scatter.
    if (t.whole) bytes += (op->action == CollectiveOp::Action::all_reduce ? 2 : 1) * bytes_of(t.whole);
    if (op->action == CollectiveOp::Action::gather_rows) bytes += bytes_of(t.y);
  }
  return bytes / graph.tensor.size * (graph.tensor.size - 1);
}

}  // namespace lathe
