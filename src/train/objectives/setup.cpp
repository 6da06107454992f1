#include "train/objectives/setup.h"

#include <fmt/format.h>

namespace lathe {

void run_or_fail_together(Ranks& ranks, const std::function<void()>& work) {
  std::exception_ptr cause;
  std::string mine;  // a fault starts with a mark, since its message may be empty
  try {
    work();
  } catch (const std::exception& error) {
    cause = std::current_exception();
    mine = fmt::format("!{}", error.what());
  }
  const std::vector<std::string> faults = ranks.all_gather(mine);
  if (cause) throw SharedFailure(mine.substr(1), cause);
  for (size_t rank = 0; rank < faults.size(); ++rank) {
    if (!faults[rank].empty()) throw SharedFailure(fmt::format("rank {}: {}", rank, faults[rank].substr(1)));
  }
}

}  // namespace lathe
