#include <chrono>
#include <future>
#include <memory>
#include <thread>

#include "train/rl/rewards/reward.h"

namespace lathe {

Reward threaded_reward(std::string name, std::function<Scores(RewardBatch&)> function) {
  // Shared, so that a function with state keeps it from call to call.
  const auto shared = std::make_shared<decltype(function)>(std::move(function));
  const auto score = [shared](RewardBatch& batch, const Deadline& deadline) {
    const auto copy = std::make_shared<RewardBatch>(batch);
    std::packaged_task<Scores()> task([shared, copy] { return (*shared)(*copy); });
    std::future<Scores> scores = task.get_future();
    std::thread thread(std::move(task));
    try {
      while (scores.wait_for(std::chrono::milliseconds(20)) != std::future_status::ready) deadline();
    } catch (...) {
      thread.detach();
      throw;
    }
    thread.join();
    batch = std::move(*copy);
    return scores.get();
  };
  return {std::move(name), score};
}

}  // namespace lathe
