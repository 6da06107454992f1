#include "runtime/arena.h"

namespace lathe {

void Arena::resize(int64_t bytes) {
  if (bytes == size_) return;
  if (memory_) backend_.synchronize();
  ++version_;
  memory_ = nullptr;
  size_ = 0;
  if (bytes > 0) memory_ = backend_.allocate(bytes);
  size_ = bytes;
}

}  // namespace lathe
