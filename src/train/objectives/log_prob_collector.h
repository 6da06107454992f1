#pragma once

#include <cstring>
#include <string>
#include <vector>

#include "dist/ranks.h"
#include "train/objectives/objective.h"

namespace lathe {

// Only keeps the log-probabilities that it sees.
class LogProbCollector final : public Objective {
 public:
  void weigh(std::span<const ScoredExample> examples, int64_t /*pass*/) override {
    for (const ScoredExample& example : examples) {
      const Header header{example.index, example.log_probs.size()};
      records_.append(reinterpret_cast<const char*>(&header), sizeof header);
      records_.append(reinterpret_cast<const char*>(example.log_probs.data()),
                      example.log_probs.size_bytes());
    }
  }
  Outcome finish() override { return {}; }

  // Those of all ranks, by example.
  std::vector<std::vector<float>> gather(int64_t examples, Ranks& ranks) const {
    std::vector<std::vector<float>> log_probs(examples);
    for (const std::string& records : ranks.all_gather(records_)) {
      for (size_t at = 0; at < records.size();) {
        Header header;
        std::memcpy(&header, &records[at], sizeof header);
        std::vector<float>& values = log_probs.at(header.index);
        values.resize(header.count);
        if (header.count > 0)
          std::memcpy(values.data(), &records[at + sizeof header], header.count * sizeof(float));
        at += sizeof header + header.count * sizeof(float);
      }
    }
    return log_probs;
  }

 private:
  struct Header {
    int64_t index = 0;
    size_t count = 0;
  };

  std::string records_;  // each a header and then its values
};

}  // namespace lathe
