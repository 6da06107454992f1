#include <algorithm>
#include <array>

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

// `total` may be one of the terms.
void add_up(const std::vector<const void*>& terms, std::byte* total, int64_t count, DType type) {
  constexpr int64_t kPiece = 1024;
  std::array<float, kPiece> sum, widened;
  for (int64_t first = 0; first < count; first += kPiece) {
    const int64_t length = std::min(kPiece, count - first), offset = first * size_of(type);
    const auto values_of = [&](const void* term) {
      if (type == DType::f32) return static_cast<const float*>(term) + first;
      convert(widened.data(), DType::f32, static_cast<const std::byte*>(term) + offset, type, length);
      return static_cast<const float*>(widened.data());
    };
    std::copy_n(values_of(terms.front()), length, sum.begin());
    for (size_t i = 1; i < terms.size(); ++i)
      std::transform(sum.begin(), sum.begin() + length, values_of(terms[i]), sum.begin(), std::plus());
    convert(total + offset, type, sum.data(), DType::f32, length);
  }
}

class HostCommunicator final : public Communicator {
 public:
  explicit HostCommunicator(Ranks& ranks) : ranks_(ranks) {}

  Ticket all_gather(void* all, int64_t bytes) override {
    const std::span whole(static_cast<std::byte*>(all), bytes * ranks_.size());
    return ranks_.start([=, this] { gather_shards(whole, bytes); });
  }

  Ticket reduce_scatter(void* all, int64_t count, DType type) override {
    const int64_t bytes = count * size_of(type);
    const std::span whole(static_cast<std::byte*>(all), bytes * ranks_.size());
    return ranks_.start([=, this] { reduce_shards(whole, bytes, type); });
  }

  Ticket all_reduce(void* values, int64_t count, DType type) override {
    const std::span whole(static_cast<std::byte*>(values), count * size_of(type));
    const int64_t chunk_size = ceil_div(count, ranks_.size()) * size_of(type);
    return ranks_.start([=, this] {
      reduce_shards(whole, chunk_size, type);
      gather_shards(whole, chunk_size);
    });
  }

  Ticket send_receive(Transfer out, Transfer in) override {
    return ranks_.start([=, this] {
      std::vector<PeerMessage> messages(ranks_.size());
      messages[out.peer].out = std::span(static_cast<const std::byte*>(out.data), out.bytes);
      messages[in.peer].in = std::span(static_cast<std::byte*>(in.data), in.bytes);
      ranks_.exchange(messages);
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

  void reduce_shards(std::span<std::byte> whole, int64_t chunk_size, DType type) {
    const int64_t size = ranks_.size(), round_floats = std::max<int64_t>(kRoundFloats / size, 1024),
                  round_size = 4 * round_floats;
    received_.resize(size * round_floats);
    std::vector<PeerMessage> messages(size);
    for (int64_t round = 0; round * round_size < chunk_size; ++round) {
      const auto round_of = [&](int64_t rank) {
        return chunk_of(chunk_of(whole, chunk_size, rank), round_size, round);
      };
      const std::span<std::byte> mine = round_of(ranks_.rank());
      std::vector<const void*> terms(size, mine.data());
      for (int64_t rank = 0; rank < size; ++rank) {
        if (rank == ranks_.rank()) continue;
        const std::span in = std::as_writable_bytes(std::span(&received_[rank * round_floats], round_floats));
        messages[rank] = {round_of(rank), in.first(mine.size())};
        terms[rank] = in.data();
      }
      ranks_.exchange(messages);
      add_up(terms, mine.data(), std::ssize(mine) / size_of(type), type);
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
