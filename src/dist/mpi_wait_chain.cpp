#include "dist/mpi_wait_chain.h"

#include <mpi.h>

#include <optional>
#include <set>
#include <thread>
#include <utility>

#include "core/progress.h"

namespace lathe {
namespace {

constexpr int kQuestionTag = 2, kAnswerTag = 3;  // after those of mpi.cpp
constexpr double kAnswerSeconds = 1;

// The sender and the contents of a message with this tag, if one has come.
std::optional<std::pair<int, std::vector<int>>> take_message(int tag) {
  int has_come = 0, count = 0;
  MPI_Status status;
  if (MPI_Iprobe(MPI_ANY_SOURCE, tag, MPI_COMM_WORLD, &has_come, &status) != MPI_SUCCESS || !has_come)
    return {};
  MPI_Get_count(&status, MPI_INT, &count);
  std::vector<int> message(count);
  MPI_Recv(message.data(), count, MPI_INT, status.MPI_SOURCE, tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  return std::pair{status.MPI_SOURCE, std::move(message)};
}

}  // namespace

void WaitChain::post(std::vector<int> message, int peer, int tag) {
  const std::vector<int>& kept = posted_.emplace_back(std::move(message));
  MPI_Request request;
  if (MPI_Isend(kept.data(), static_cast<int>(kept.size()), MPI_INT, peer, tag, MPI_COMM_WORLD, &request) ==
      MPI_SUCCESS)
    MPI_Request_free(&request);
}

void WaitChain::answer(const std::vector<int>& awaited) {
  while (const auto question = take_message(kQuestionTag)) post(awaited, question->first, kAnswerTag);
}

std::vector<int> WaitChain::find_silent(const std::vector<int>& awaited) {
  int self = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &self);
  std::set<int> asked{self}, silent;
  Stopwatch since_question;
  const auto ask = [&](const std::vector<int>& ranks) {
    for (const int rank : ranks) {
      if (!asked.insert(rank).second) continue;
      silent.insert(rank);
      post({}, rank, kQuestionTag);
      since_question = {};
    }
  };
  ask(awaited);
  while (!silent.empty() && since_question.seconds() < kAnswerSeconds) {
    answer(awaited);
    while (const auto reply = take_message(kAnswerTag)) {
      silent.erase(reply->first);
      ask(reply->second);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return silent.empty() ? awaited : std::vector(silent.begin(), silent.end());
}

}  // namespace lathe
