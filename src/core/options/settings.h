#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace lathe {

// How strictly a training run holds to an option. Each rule includes those before it.
enum class Resume : uint8_t {
  may_change,
  ranks_agree,  // a resumed run may change it, but all ranks need the same value
  must_match,   // checkpoints store it, and resuming with another value needs --allow-changes
  fixes_order,  // it decides which samples each step takes, so it can never change
};

struct Setting {
  std::string name;  // a flag, or words between brackets if the value is a hash
  std::string value;
  Resume rule = Resume::must_match;
};

using Settings = std::vector<Setting>;

}  // namespace lathe
