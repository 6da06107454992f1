#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "backends/backend.h"
#include "core/os/files.h"

namespace lathe {

// Records when each instruction ran on the device, for chrome://tracing and Perfetto.
class Trace {
 public:
  explicit Trace(Backend& backend) : backend_(backend) {}

  // Times work(), which launches on the backend. `trace` may be null.
  template <class Work>
  static void record(Trace* trace, std::string_view name, std::string_view scope, const Work& work) {
    const bool recording = trace && trace->begin(name, scope);
    work();
    if (recording) trace->backend_.mark_time();
  }

  // Waits for the device.
  void write(const Path& path);

 private:
  struct Event {
    std::string_view name;  // a literal
    std::string scope;
  };

  bool begin(std::string_view name, std::string_view scope);

  Backend& backend_;
  std::vector<Event> events_;
};

}  // namespace lathe
