#pragma once

#include <cstdint>
#include <memory>

namespace lathe {

// Starts to give physical pages to host memory that is sure to be written soon, on a thread of its own, and
// returns at once. The contents do not change, so the memory may be used or released meanwhile.
//
// It matters most for memory that is read before it is written, such as a gradient. Each page would fault
// twice, and the second fault interrupts every thread. Needs Linux 5.14, and does nothing elsewhere.
void prefault_in_background(const std::shared_ptr<void>& memory, int64_t bytes);

}  // namespace lathe
