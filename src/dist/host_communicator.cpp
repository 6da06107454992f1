#include <algorithm>

#include "core/tensor.h"
#include "dist/communicator.h"

namespace lathe {
namespace {

// The floats that arrive in one round of a sum, from all ranks together: few enough to stay in cache.
constexpr int64_t kRoundFloats = 1 << 19;

// Part `rank` of `whole`, cut into parts of `each`. The last ones may be short or empty.
template <class T>
std::span<T> part_of(std::span<T> whole, int64_t each, int64_t rank) {
  const int64_t first = std::min(rank * each, std::ssize(whole));
  return whole.subspan(first, std::min(each, std::ssize(whole) - first));
}

class HostCommunicator final : public Communicator {
 public:
  explicit HostCommunicator(Ranks& ranks) : ranks_(ranks) {}

  Ticket all_gather(void* all, int64_t bytes) override {
    const std::span whole(static_cast<std::byte*>(all), bytes * ranks_.size());
    return ranks_.start([=, this] { spread(whole, bytes); });
  }

  Ticket reduce_scatter(float* all, int64_t count) override {
    return ranks_.start([=, this] { sum_parts(std::span(all, count * ranks_.size()), count); });
  }

  Ticket all_reduce(float* values, int64_t count) override {
    return ranks_.start([this, whole = std::span(values, count), each = ceil_div(count, ranks_.size())] {
      sum_parts(whole, each);
      spread(std::as_writable_bytes(whole), 4 * each);
    });
  }

  void wait(Ticket ticket) override { ranks_.wait(ticket); }

 private:
  void spread(std::span<std::byte> whole, int64_t each) {
    std::vector<Parcel> parcels(ranks_.size());
    for (int rank = 0; rank < ranks_.size(); ++rank) {
      if (rank != ranks_.rank())
        parcels[rank] = {part_of(whole, each, ranks_.rank()), part_of(whole, each, rank)};
    }
    ranks_.exchange(parcels);
  }

  void sum_parts(std::span<float> whole, int64_t each) {
    const int64_t size = ranks_.size(), piece = std::max<int64_t>(kRoundFloats / size, 1024);
    inbox_.resize(size * piece);
    std::vector<Parcel> parcels(size);
    for (int64_t round = 0; round * piece < each; ++round) {
      const auto piece_of = [&](int64_t rank) { return part_of(part_of(whole, each, rank), piece, round); };
      const std::span<float> mine = piece_of(ranks_.rank());
      for (int64_t rank = 0; rank < size; ++rank) {
        parcels[rank] = {std::as_bytes(piece_of(rank)),
                         std::as_writable_bytes(std::span(&inbox_[rank * piece], mine.size()))};
      }
      ranks_.exchange(parcels);
      std::copy_n(inbox_.begin(), mine.size(), mine.begin());
      for (int64_t rank = 1; rank < size; ++rank)
        std::transform(mine.begin(), mine.end(), &inbox_[rank * piece], mine.begin(), std::plus());
    }
  }

  Ranks& ranks_;
  std::vector<float> inbox_;
};

}  // namespace

std::unique_ptr<Communicator> connect_hosts(Ranks& ranks) {
  return std::make_unique<HostCommunicator>(ranks);
}

}  // namespace lathe
