#include "runtime/micro_batches.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/error.h"
#include "data/examples/packing.h"

namespace lathe {
namespace {

// Examples of one group that go into the same micro-batch.
struct GroupPart {
  const ExampleGroup* group;
  int64_t common;  // rows that all examples of the group start with
  std::vector<int64_t> members;
  bool shares;

  int64_t rows() const {
    const int64_t shared = shares ? common : 0;
    int64_t total = shared;
    for (const int64_t member : members)
      total += std::max<int64_t>(rows_needed(group->examples[member]) - shared, 0);
    return total;
  }
  int64_t sequences() const { return std::ssize(members) + (shares ? 1 : 0); }
};

void split_group(const ExampleGroup& group, const CompileOptions& program, bool keep_whole,
                 std::vector<GroupPart>& parts) {
  if (group.examples.empty()) return;
  const RowCounts& capacity = program.capacity;
  const int64_t common = shared_rows(group.examples);
  GroupPart whole{&group, common, std::vector<int64_t>(group.examples.size()),
                  program.shares_prompts && common > 0};
  std::iota(whole.members.begin(), whole.members.end(), 0);
  const bool fits = whole.rows() <= capacity.tokens && whole.sequences() <= capacity.sequences;
  if (keep_whole && !fits) {
    fail("pack: a group of {} tokens in {} sequences exceeds the capacity of {} in {}", whole.rows(),
         whole.sequences(), capacity.tokens, capacity.sequences);
  }
  if (keep_whole || (whole.shares && fits)) return parts.push_back(std::move(whole));
  if (!whole.shares || capacity.sequences < 3 || capacity.tokens <= common) {
    for (const int64_t member : whole.members) parts.push_back({&group, common, {member}, false});
    return;
  }
  std::vector<int64_t> lengths(group.examples.size());
  std::transform(group.examples.begin(), group.examples.end(), lengths.begin(),
                 [&](const Example& example) { return std::max<int64_t>(rows_needed(example) - common, 0); });
  for (std::vector<int64_t>& members : pack(lengths, capacity.tokens - common, capacity.sequences - 1)) {
    const bool shares = members.size() > 1;
    parts.push_back({&group, common, std::move(members), shares});
  }
}

void add_part(const GroupPart& part, Batch& batch) {
  const ExampleGroup& group = *part.group;
  int32_t prompt = -1;
  for (const int64_t member : part.members) {
    const Example& example = group.examples[member];
    batch.examples.push_back({group.indices[member], std::ssize(batch.scored_rows), trained_tokens(example)});
    if (batch.examples.back().scored == 0) continue;
    if (prompt < 0) batch.add_rows(example, 0, part.common, group.keys.front());
    if (prompt < 0 && part.shares) {
      prompt = static_cast<int32_t>(batch.prompts.size());
      batch.end_sequence();
    }
    batch.add_rows(example, part.common, rows_needed(example), group.keys[member]);
    batch.end_sequence(prompt);
  }
}

}  // namespace

std::vector<Batch> pack_groups(std::span<const ExampleGroup> groups, const CompileOptions& program,
                               bool keep_whole) {
  std::vector<GroupPart> parts;
  for (const ExampleGroup& group : groups) split_group(group, program, keep_whole, parts);
  std::vector<int64_t> lengths, sequences;
  for (const GroupPart& part : parts) {
    lengths.push_back(part.rows());
    sequences.push_back(part.sequences());
  }
  std::vector<Batch> batches;
  for (const std::vector<int64_t>& chosen :
       pack(lengths, program.capacity.tokens, program.capacity.sequences, sequences)) {
    Batch& batch = batches.emplace_back();
    for (const int64_t part : chosen) add_part(parts[part], batch);
  }
  return batches;
}

}  // namespace lathe
