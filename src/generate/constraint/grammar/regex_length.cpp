#include <algorithm>
#include <utility>

#include "generate/constraint/grammar/regex.h"

namespace lathe::grammar {
namespace {

int64_t capped_count(int64_t count) { return std::min(count, kUnbounded); }

Counts length_of(const RegexBranch& branch);

// Of one repetition.
Counts width_of(const RegexItem& item) {
  if (item.group.empty()) return {1, 1};
  Counts width{kUnbounded, 0};
  for (const RegexBranch& branch : item.group) {
    const Counts own = length_of(branch);
    width = {std::min(width.least, own.least), std::max(width.most, own.most)};
  }
  return width;
}

Counts length_of(const RegexBranch& branch) {
  Counts length{0, 0};
  for (const RegexItem& item : branch) {
    const Counts width = width_of(item);
    length = {capped_count(length.least + width.least * item.counts.least),
              capped_count(length.most + width.most * item.counts.most)};
  }
  return length;
}

// Only repeats of one character are changed. The last take what is missing, and all share what is to spare.
bool limit_branch(RegexBranch& branch, Counts wanted) {
  std::vector<Counts*> repeats;
  for (RegexItem& item : branch) {
    if (item.group.empty() && item.counts.least < item.counts.most) repeats.push_back(&item.counts);
  }
  int64_t missing = wanted.least - length_of(branch).least;
  for (auto repeat = repeats.rbegin(); repeat != repeats.rend() && missing > 0; ++repeat) {
    const int64_t added = std::min(missing, (*repeat)->most - (*repeat)->least);
    (*repeat)->least += added;
    missing -= added;
  }
  if (missing > 0 || length_of(branch).most <= wanted.most) return missing <= 0;

  std::vector<std::pair<int64_t, Counts*>> rooms;
  rooms.reserve(repeats.size());
  for (Counts* repeat : repeats)
    rooms.emplace_back(std::exchange(repeat->most, repeat->least) - repeat->least, repeat);
  std::sort(rooms.begin(), rooms.end());
  int64_t spare = wanted.most - length_of(branch).most, sharers = std::ssize(rooms);
  if (spare < 0) return false;
  for (const auto& [room, repeat] : rooms) {
    const int64_t share = std::min(room, spare / sharers--);
    repeat->most += share;
    spare -= share;
  }
  return true;
}

}  // namespace

bool limit_length(Regex& regex, Counts length) {
  return std::all_of(regex.begin(), regex.end(),
                     [&](RegexBranch& branch) { return limit_branch(branch, length); });
}

}  // namespace lathe::grammar
