#pragma once

#include <deque>
#include <vector>

namespace lathe {

// Finds the rank that holds the others up. In a mesh, a rank that gives no answer is often only waiting for
// another one itself, and such a rank says for which.
class WaitChain {
 public:
  // Tells the ranks that have asked that this one waits for `awaited`.
  void answer(const std::vector<int>& awaited);
  // Follows the answers from `awaited` to the ranks that give none. If all answer, those are `awaited`.
  std::vector<int> find_silent(const std::vector<int>& awaited);

 private:
  void post(std::vector<int> message, int peer, int tag);

  std::deque<std::vector<int>> posted_;  // MPI may read them for as long as it runs
};

}  // namespace lathe
