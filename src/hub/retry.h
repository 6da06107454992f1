#pragma once

#include <optional>

#include "hub/http.h"

namespace lathe {

// Seconds to wait before a request is sent again, after its `failures`th failure in a row. Empty if another
// try would not help, or there have been enough.
std::optional<double> retry_delay(const HttpReply& reply, int failures);

// Sleeps, and lets the thread's InterruptionScope end the wait.
void sleep_interruptibly(double seconds);

// Waits for retry_delay(), and says why. False if there is to be no other try.
bool wait_to_retry(const HttpReply& reply, int failures);

}  // namespace lathe
