#include "runtime/trace.h"

#include "core/error.h"
#include "core/json.h"
#include "core/progress.h"

namespace lathe {
namespace {

// About 70 MB of JSON, which viewers still open.
constexpr size_t kMaxEvents = 500'000;

}  // namespace

bool Trace::begin(std::string_view name, std::string_view scope) {
  if (events_.size() == kMaxEvents) return false;
  events_.push_back({name, std::string(scope)});
  backend_.mark_time();
  return true;
}

void Trace::write(const Path& path) {
  const std::vector<double> times = backend_.take_times();
  std::string text =
      fmt::format(R"({{"traceEvents":[{{"name":"process_name","ph":"M","pid":0,"args":{{"name":"{}"}}}})",
                  backend_.description());
  // Names are the project's own and need no escaping. A scope may come from a program's file.
  for (size_t i = 0; i < times.size() / 2; ++i) {
    text += fmt::format(
        ",\n"
        R"({{"name":"{}","ph":"X","pid":0,"tid":0,"ts":{:.3f},"dur":{:.3f},"args":{{"scope":{}}}}})",
        events_[i].name, times[2 * i] * 1e6, (times[2 * i + 1] - times[2 * i]) * 1e6,
        to_line(events_[i].scope));
  }
  write_file(path, text + "]}\n");
  if (events_.size() == kMaxEvents)
    warn(fmt::format("the trace holds the first {} instructions only", format_count(kMaxEvents)));
  events_.clear();
}

}  // namespace lathe
