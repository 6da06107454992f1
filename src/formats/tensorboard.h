#pragma once

#include <cstdint>
#include <fstream>
#include <string>
#include <utility>
#include <vector>

#include "core/os/files.h"

namespace lathe {

// A TensorBoard event file of scalars. Times are seconds since 1970.
class EventFile {
 public:
  // Tells a TensorBoard that is already watching the folder to forget what it has read there.
  EventFile(Path path, double time);

  void add(int64_t step, double time, const std::vector<std::pair<std::string, float>>& scalars);
  void flush();

 private:
  // `content` goes into the Event message's field with that number.
  void add_event(int64_t step, double time, int field, const std::string& content);

  Path path_;
  std::ofstream file_;
};

}  // namespace lathe
