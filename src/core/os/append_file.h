#pragma once

#include <string>
#include <string_view>

#include "core/os/files.h"

namespace lathe {

// A log file. What cannot be written waits in memory, and follows once it can.
class AppendFile {
 public:
  AppendFile(Path path, bool keeps_contents) : path_(std::move(path)), keeps_contents_(keeps_contents) {}
  AppendFile(const AppendFile&) = delete;
  AppendFile& operator=(const AppendFile&) = delete;
  ~AppendFile();

  // If too much is waiting, the record is dropped whole.
  void add(std::string_view record);
  // Warns of the first failure, and never throws.
  void flush();

 private:
  Path path_;
  bool keeps_contents_;
  int descriptor_ = -1;
  std::string waiting_;
  bool has_warned_ = false;
};

}  // namespace lathe
