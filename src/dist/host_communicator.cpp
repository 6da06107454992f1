#include <algorithm>

#include "core/tensor.h"
#include "dist/communicator.h"

namespace lathe {
namespace {

// The floats that arrive in one round of a reduce-scatter, from all ranks together: few enough to stay in
// cache.
constexpr int64_t kRoundFloats = 1 << 19;

// Chunk `rank` of `whole`, cut into chunks of `chunk_size`. The last ones may be short or empty.
template <class T>
std::span<T> chunk_of(std::span<T> whole, int64_t chunk_size, int64_t rank) {
  const int64_t first = std::min(rank * chunk_size, std::ssize(whole));
  return whole.subspan(first, std::min(chunk_size, std::ssize(whole) - first));
}

class HostCommunicator final : public Communicator {
 public:
  explicit HostCommunicator(Ranks& ranks) : ranks_(ranks) {}

  Ticket all_gather(void* all, int64_t bytes) override {
    const std::span whole(static_cast<std::byte*>(all), bytes * ranks_.size());
    return ranks_.start([=, this] { gather_shards(whole, bytes); });
  }

  Ticket reduce_scatter(float* all, int64_t count) override {
    return ranks_.start([=, this] { reduce_shards(std::span(all, count * ranks_.size()), count); });
  }

  Ticket all_reduce(float* values, int64_t count) override {
    return ranks_.start(
        [this, whole = std::span(values, count), chunk_size = ceil_div(count, ranks_.size())] {
          reduce_shards(whole, chunk_size);
          gather_shards(std::as_writable_bytes(whole), 4 * chunk_size);
        });
  }

  void wait(Ticket ticket) override { ranks_.wait(ticket); }

 private:
  void gather_shards(std::span<std::byte> whole, int64_t chunk_size) {
    std::vector<PeerMessage> messages(ranks_.size());
    for (int rank = 0; rank < ranks_.size(); ++rank) {
      if (rank != ranks_.rank())
        messages[rank] = {chunk_of(whole, chunk_size, ranks_.rank()), chunk_of(whole, chunk_size, rank)};
    }
    ranks_.exchange(messages);
  }

  void reduce_shards(std::span<float> whole, int64_t chunk_size) {
    const int64_t size = ranks_.size(), round_size = std::max<int64_t>(kRoundFloats / size, 1024);
    received_.resize(size * round_size);
    std::vector<PeerMessage> messages(size);
    for (int64_t round = 0; round * round_size < chunk_size; ++round) {
      const auto round_of = [&](int64_t rank) {
        return chunk_of(chunk_of(whole, chunk_size, rank), round_size, round);
      };
      const std::span<float> mine = round_of(ranks_.rank());
      for (int64_t rank = 0; rank < size; ++rank) {
        messages[rank] = {std::as_bytes(round_of(rank)),
                          std::as_writable_bytes(std::span(&received_[rank * round_size], mine.size()))};
      }
      ranks_.exchange(messages);
      std::copy_n(received_.begin(), mine.size(), mine.begin());
      for (int64_t rank = 1; rank < size; ++rank)
        std::transform(mine.begin(), mine.end(), &received_[rank * round_size], mine.begin(), std::plus());
    }
  }

  Ranks& ranks_;
  std::vector<float> received_;
};

}  // namespace

std::unique_ptr<Communicator> connect_hosts(Ranks& ranks) {
  return std::make_unique<HostCommunicator>(ranks);
}

}  // namespace lathe
