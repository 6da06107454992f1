#pragma once

#include "backends/backend.h"
#include "core/progress.h"

namespace lathe {

// Memory and time for backends whose device is the host.
class HostBackend : public Backend {
 public:
  int64_t available_memory() const override;
  Memory allocate(int64_t bytes) override;
  bool is_host() const override { return true; }
  void upload(void* to, const void* from, int64_t bytes) override { copy(to, from, bytes); }
  void download(void* to, const void* from, int64_t bytes) override { copy(to, from, bytes); }
  void copy(void* to, const void* from, int64_t bytes) override;
  void zero(void* memory, int64_t bytes) override;
  void synchronize() override {}
  void mark_time() override { times_.push_back(clock_.seconds()); }
  std::vector<double> take_times() override;

 private:
  Stopwatch clock_;
  std::vector<double> times_;
};

}  // namespace lathe
