#include "runtime/parameters/shards.h"

#include "ops/nn/add.h"
#include "ops/parameters/derive.h"

namespace lathe {

Shards::Shards(Backend& backend, Ranks& ranks, size_t parameters)
    : backend_(backend),
      ranks_(ranks),
      communicator_(backend.connect(ranks)),
      gathers_(parameters),
      reduces_(parameters) {}

Tensor Shards::own_part(const Tensor& mine, void* whole, DType type) const {
  return Tensor::dense(whole, ranks_.size() * mine.rows, mine.cols, type)
      .row_range(ranks_.rank() * mine.rows, mine.rows);
}

void Shards::start_gather(int32_t parameter, const Tensor& mine, const Tensor& whole) {
  const Tensor own = own_part(mine, whole.data, whole.dtype);
  const int64_t bytes = own.size() * size_of(own.dtype);
  if (own.dtype == mine.dtype) {
    backend_.copy(own.data, mine.data, bytes);
  } else {
    backend_.run(DeriveOp{}, {mine, own});
  }
  gathers_[parameter] = communicator_->all_gather(whole.data, bytes);
}

void Shards::start_reduce(int32_t parameter, const Tensor& mine, void* whole) {
  reduces_[parameter] = communicator_->reduce_scatter(static_cast<float*>(whole), mine.size());
}

void Shards::collect(int32_t parameter, const Tensor& mine, void* whole) {
  await(reduces_[parameter]);
  backend_.run(AddOp{}, {mine, own_part(mine, whole, DType::f32), mine});
}

void Shards::start_sum(const Tensor& values) {
  last_sum_ = communicator_->all_reduce(values.row(0), values.size());
}

}  // namespace lathe
