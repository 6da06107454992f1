#include "hub/retry.h"

#include <fmt/format.h>

#include <cmath>
#include <thread>

#include "core/ascii.h"
#include "core/interruption.h"
#include "core/progress.h"

namespace lathe {
namespace {

constexpr int kServerRetries = 5;

// The number after "NAME=" in a header such as `"resolvers";r=0;t=55`.
std::optional<int64_t> rate_limit_field(std::string header, std::string_view name) {
  std::erase(header, ' ');
  const size_t at = header.find(fmt::format(";{}=", name));
  if (at == header.npos) return {};
  const std::string_view value = std::string_view(header).substr(at + name.size() + 2);
  return parse_number<int64_t>(value.substr(0, value.find_first_not_of("0123456789")));
}

std::optional<int64_t> requested_pause(const HttpReply& reply) {
  const std::string limit = reply.header("ratelimit");
  const auto reset = rate_limit_field(limit, "t");
  if (reply.status == 429 && rate_limit_field(limit, "r") == 0 && reset) return reset;
  return reply.number("retry-after");
}

}  // namespace

std::optional<double> retry_delay(const HttpReply& reply, int failures) {
  // A machine with no network should hear so at once: 0.05, 0.2 and 0.8 s.
  constexpr int kNetworkRetries = 3;
  if (!reply.failure.empty())
    return failures <= kNetworkRetries ? std::optional(0.05 * std::pow(4, failures - 1)) : std::nullopt;

  // As in huggingface_hub: a second more than the server asks for, or else 1, 2, 4, 8 and 8 s.
  constexpr int64_t kLongestPause = 3600;
  constexpr double kLongestBackoff = 8;
  const bool may_pass = reply.status == 408 || reply.status == 429 || reply.status >= 500;
  const std::optional<int64_t> asked = requested_pause(reply);
  if (!may_pass || failures > kServerRetries || asked > kLongestPause) return {};
  return asked ? static_cast<double>(*asked + 1) : std::min(std::pow(2, failures - 1), kLongestBackoff);
}

void sleep_interruptibly(double seconds) {
  for (const Stopwatch clock; clock.seconds() < seconds;) {
    InterruptionScope::poll();
    std::this_thread::sleep_for(std::chrono::milliseconds(25));
  }
}

bool wait_to_retry(const HttpReply& reply, int failures) {
  const std::optional<double> delay = retry_delay(reply, failures);
  if (!delay) return false;
  if (reply.failure.empty()) {
    note(fmt::format("the hub {} (HTTP {}): waiting {} s before retry {} of {}",
                     reply.status == 429 ? "limits the rate of requests" : "is unavailable", reply.status,
                     *delay, failures, kServerRetries));
  }
  sleep_interruptibly(*delay);
  return true;
}

}  // namespace lathe
