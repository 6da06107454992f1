#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "core/os/append_file.h"

namespace lathe {

// A TensorBoard event file of scalars. Times are seconds since 1970.
class EventFile {
 public:
  // Tells a TensorBoard that is already watching the folder to forget what it has read there.
  EventFile(Path path, double time);

  void add(int64_t step, double time, const std::vector<std::pair<std::string, float>>& scalars);
  void flush() { file_.flush(); }

 private:
  // `content` goes into the Event message's field with that number.
  void add_event(int64_t step, double time, int field, const std::string& content);

  AppendFile file_;
};

}  // namespace lathe
