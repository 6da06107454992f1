// The part of ParameterStore that only many ranks need.
#include <algorithm>

#include "runtime/parameters/parameter_store.h"

namespace lathe {

ElementRange ParameterStore::held_by(int64_t rank, int32_t index) const {
  const Parameter& parameter = parameters_[index];
  if (parameter.placement == Placement::elsewhere) return {};
  if (!sharding_.splits(parameter)) return {0, parameter.size()};
  const int64_t each = sharding_.shard_size(parameter), first = std::min(rank * each, parameter.size());
  return {first, std::min(each, parameter.size() - first)};
}

Tensor ParameterStore::own_shard(int32_t index) const {
  const Parameter& parameter = parameters_[index];
  if (parameter.trained) return part_of(masters_, index);
  return Tensor::dense(entries_[index].frozen_shard.get(),
                       sharding_.shard_size(parameter) / Sharding::kMultiple, Sharding::kMultiple,
                       parameter.stored);
}

// The whole parameter in `buffer`, in the type that its copies are best made from.
Tensor ParameterStore::gathering(int32_t index, void* buffer) const {
  const Parameter& parameter = parameters_[index];
  std::vector<DType> types;
  for (const Copy& copy : entries_[index].copies) types.push_back(copy.tensor.dtype);
  return Tensor::dense(buffer, parameter.rows, parameter.cols, communication_dtype(parameter, types));
}

void ParameterStore::provide_for_gathers() {
  int64_t bytes = 0;
  for (int32_t i = 0; i < std::ssize(parameters_); ++i) {
    if (sharding_.splits(parameters_[i]) && !entries_[i].copies.empty())
      bytes = std::max(bytes, sharding_.whole(parameters_[i]) * size_of(gathering(i, nullptr).dtype));
  }
  if (bytes <= gather_bytes_) return;
  backend_.synchronize();
  gather_bytes_ = round_up(bytes, 256);
  gather_buffers_ = backend_.allocate(2 * gather_bytes_);
}

// Parameters are numbered in about the order in which the forward pass reads them, and two are on their way
// at a time.
void ParameterStore::start_gathers() {
  gathered_.clear();
  arrived_ = 0;
  for (int32_t i = 0; i < std::ssize(parameters_); ++i) {
    const Entry& entry = entries_[i];
    if (sharding_.splits(parameters_[i]) && !entry.copies.empty() &&
        entry.copies.back().version != entry.version)
      gathered_.push_back(i);
  }
  start_gather(0);
  start_gather(1);
}

Tensor ParameterStore::gather_buffer(size_t turn) const {
  return gathering(gathered_[turn],
                   static_cast<std::byte*>(gather_buffers_.get()) + turn % 2 * gather_bytes_);
}

void ParameterStore::start_gather(size_t turn) {
  if (turn < gathered_.size())
    shards_->start_gather(gathered_[turn], own_shard(gathered_[turn]), gather_buffer(turn));
}

bool ParameterStore::is_arriving(int32_t index) const {
  return std::binary_search(gathered_.begin() + static_cast<ptrdiff_t>(arrived_), gathered_.end(), index);
}

void ParameterStore::await(int32_t index) {
  for (; arrived_ < gathered_.size() && gathered_[arrived_] <= index; ++arrived_) {
    shards_->await_gather(gathered_[arrived_]);
    derive_copies(gathered_[arrived_], [&] { return gather_buffer(arrived_); });
    start_gather(arrived_ + 2);
  }
}

void ParameterStore::run(const ShardOp& op, const Args<ShardOp>& t, bool ends_step) {
  const int32_t index = op.parameter;
  const Parameter& parameter = parameters_[index];
  switch (op.action) {
    case ShardOp::Action::gather: return shards_->start_gather(index, own_shard(index), t.fresh);
    case ShardOp::Action::arrive: return shards_->await_gather(index);
    case ShardOp::Action::clear: return backend_.zero(t.fresh.data, 4 * sharding_.whole(parameter));
    case ShardOp::Action::collect: return shards_->collect(index, part_of(gradients_, index), t.buffer.data);
    case ShardOp::Action::reduce: break;
  }
  if (!ends_step && !sharding_.shards_gradient(parameter)) return;
  if (!sharding_.splits(parameter)) return shards_->start_sum(t.buffer);
  shards_->start_reduce(index, part_of(gradients_, index), t.buffer.data);
}

void ParameterStore::finish_gradients() {
  if (!shards_) return;
  if (trained_elements_ > matrix_elements_)
    shards_->start_sum(gradients().col_range(matrix_elements_, trained_elements_ - matrix_elements_));
  for (auto i = static_cast<int32_t>(parameters_.size()); i-- > 0;) {
    void* whole = entries_[i].whole_gradient.get();
    if (!whole) continue;
    shards_->collect(i, part_of(gradients_, i), whole);
    backend_.zero(whole, 4 * sharding_.whole(parameters_[i]));
  }
  shards_->await_sums();
}

void ParameterStore::sum_over_ranks(const Tensor& values) {
  if (!shards_) return;
  shards_->start_sum(values);
  shards_->await_sums();
}

std::vector<float> ParameterStore::read_split(int32_t index) const {
  Ranks& ranks = shards_->ranks();
  std::vector<float> mine(held_by(ranks.rank(), index).count);
  backend_.download(mine.data(), own_shard(index).data, 4 * std::ssize(mine));
  std::vector<float> values(parameters_[index].size());
  std::vector<PeerMessage> messages(ranks.size());
  for (int rank = 0; rank < ranks.size(); ++rank) {
    const ElementRange theirs = held_by(rank, index);
    messages[rank] = {std::as_bytes(std::span(mine)),
                      std::as_writable_bytes(std::span(values).subspan(theirs.first, theirs.count))};
  }
  ranks.exchange(messages);
  return values;
}

}  // namespace lathe
