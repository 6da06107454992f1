#include "generate/jobs/distributed.h"

#include <atomic>
#include <future>
#include <utility>

#include "core/progress.h"

namespace lathe {
namespace {

// Ranks exchange output this often, so that none times out while it works through its prompts.
double round_seconds(const Ranks& ranks) { return std::min(0.1, ranks.timeout() / 4); }

template <class T>
void put(std::string& bytes, const T* values, size_t count = 1) {
  bytes.append(reinterpret_cast<const char*>(values), count * sizeof(T));
}

template <class T>
void take(std::string_view& bytes, T* values, size_t count = 1) {
  bytes.remove_prefix(bytes.copy(reinterpret_cast<char*>(values), count * sizeof(T)));
}

// Sends out[r] to rank r, and returns what each rank sent to this one.
std::vector<std::string> all_to_all(Ranks& ranks, const std::vector<std::string>& out) {
  std::vector<double> sizes(out.size());
  for (size_t rank = 0; rank < out.size(); ++rank) sizes[rank] = static_cast<double>(out[rank].size());
  const auto all_sizes = ranks.all_gather(sizes);
  std::vector<std::string> in(out.size());
  std::vector<PeerMessage> messages(out.size());
  for (size_t rank = 0; rank < out.size(); ++rank) {
    in[rank].resize(static_cast<size_t>(all_sizes[rank][ranks.rank()]));
    messages[rank] = {std::as_bytes(std::span(out[rank])), std::as_writable_bytes(std::span(in[rank]))};
  }
  ranks.exchange(messages);
  return in;
}

// Precedes each piece of text in a message.
struct PieceHeader {
  int64_t number, last, size;
};

// One exchange between the ranks, which runs while they go on sampling.
struct Round {
  std::vector<std::string> out, in;
  bool anyone_busy = false;
  Stopwatch since_over;
  std::atomic<bool> over = false;
};

}  // namespace

ScatteredPrompts scatter_prompts(Ranks& ranks, const std::function<std::vector<std::vector<TokenId>>()>& read,
                                 int group_size) {
  const int groups = ranks.size() / group_size;
  std::future<std::vector<std::vector<TokenId>>> reading;
  if (ranks.rank() == 0) reading = std::async(std::launch::async, read);
  const std::chrono::duration<double> round(round_seconds(ranks));
  while (ranks.any(reading.valid() && reading.wait_for(round) != std::future_status::ready)) {
  }
  std::vector<std::string> messages(ranks.size());
  if (reading.valid()) {
    const std::vector<std::vector<TokenId>> prompts = reading.get();
    const int64_t total = std::ssize(prompts);
    for (std::string& message : messages) put(message, &total);
    for (size_t index = 0; index < prompts.size(); ++index) {
      const size_t length = prompts[index].size();
      for (std::string& message : std::span(messages).subspan(index % groups * group_size, group_size)) {
        put(message, &length);
        put(message, prompts[index].data(), length);
      }
    }
  }
  const std::string message = std::move(all_to_all(ranks, messages).front());
  std::string_view bytes = message;
  ScatteredPrompts scattered;
  take(bytes, &scattered.total);
  for (int64_t index = ranks.rank() / group_size; index < scattered.total; index += groups) {
    size_t length = 0;
    take(bytes, &length);
    scattered.mine[index].resize(length);
    take(bytes, scattered.mine[index].data(), length);
  }
  return scattered;
}

void OrderedOutput::write(int64_t number, std::string_view text, bool last) {
  if (ranks_.rank() > 0) {
    const PieceHeader header{number, last, std::ssize(text)};
    put(outgoing_, &header);
    outgoing_ += text;
    return;
  }
  ++tokens_;
  finished_ += last;
  Pending& pending = pending_[number];
  pending.text += text;
  pending.complete = last;
  for (auto first = pending_.begin(); first != pending_.end() && first->first == next_;
       first = pending_.erase(first), ++next_) {
    if (!first->second.text.empty()) print_(std::exchange(first->second.text, {}));
    if (!first->second.complete) break;
  }
}

void OrderedOutput::unpack(std::string_view bytes) {
  for (PieceHeader header{}; !bytes.empty(); bytes.remove_prefix(header.size)) {
    take(bytes, &header);
    write(header.number, bytes.substr(0, header.size), header.last != 0);
  }
}

void OrderedOutput::run(const std::function<bool()>& step, const std::function<void()>& on_progress) {
  for (bool busy = true, anyone_busy = true; anyone_busy;) {
    // Shared, because the exchange goes on if a step throws.
    const auto round = std::make_shared<Round>();
    round->out.resize(ranks_.size());
    round->out.front() = std::exchange(outgoing_, {});
    const Ticket ticket = ranks_.start([round, busy, &ranks = ranks_] {
      // Also if the exchange fails, so that the steps end and wait() throws.
      const std::unique_ptr<Round, void (*)(Round*)> ending(round.get(), [](Round* ended) {
        ended->since_over = {};
        ended->over = true;
      });
      round->in = all_to_all(ranks, round->out);
      round->anyone_busy = ranks.any(busy);
    });
    while (busy) {
      busy = step();
      on_progress();
      if (round->over && round->since_over.seconds() >= round_seconds(ranks_)) break;
    }
    ranks_.wait(ticket);
    for (const std::string& bytes : round->in) unpack(bytes);
    on_progress();
    anyone_busy = round->anyone_busy;
  }
}

}  // namespace lathe
