#pragma once

#include <zlib.h>

#include <atomic>
#include <string_view>

#include "core/ascii.h"
#include "server/http.h"

namespace lathe::server {

// Gathers a call's body, within a budget that all connections share.
class BodyReader {
 public:
  explicit BodyReader(std::atomic<size_t>& all_held) : all_held_(all_held) {}
  BodyReader(const BodyReader&) = delete;
  BodyReader& operator=(const BodyReader&) = delete;
  ~BodyReader() { all_held_ -= held_; }

  // False once there is no point in reading on.
  bool add(std::string_view piece, HttpCall& call) {
    // Small bodies always fit, so that large ones that never end cannot shut out other clients.
    constexpr size_t kMostHeld = 64 * kLargestBody, kSmallBody = 64 << 10;
    // A refused body is still read this far, because many clients listen only once they have sent it all.
    constexpr size_t kLargestDrained = 64 * kLargestBody;
    received_ += piece.size();
    if (received_ > kSmallBody && all_held_ > kMostHeld) call.fault = 429;
    if (received_ > kLargestBody) call.fault = 413;
    if (call.fault != 0) {
      release(call);
      return received_ <= kLargestDrained;
    }
    call.body += piece;
    held_ += piece.size();
    all_held_ += piece.size();
    return true;
  }

  void release(HttpCall& call) {
    std::string().swap(call.body);
    all_held_ -= held_;
    held_ = 0;
  }

 private:
  std::atomic<size_t>& all_held_;
  size_t received_ = 0, held_ = 0;
};

// Undoes the Content-Encoding, or sets the call's fault.
inline void decode_body(HttpCall& call) {
  const std::string encoding = lower_case(call.header("content-encoding"));
  if (call.fault != 0 || is_one_of(encoding, {"", "identity"})) return;
  if (!is_one_of(encoding, {"gzip", "x-gzip", "deflate"})) {
    call.fault = 415;
    return;
  }
  std::string plain(kLargestBody + 1, '\0');
  z_stream stream{.next_in = reinterpret_cast<Bytef*>(call.body.data()),
                  .avail_in = static_cast<uInt>(call.body.size()),
                  .next_out = reinterpret_cast<Bytef*>(plain.data()),
                  .avail_out = static_cast<uInt>(plain.size())};
  constexpr int kAnyHeader = 32;  // gzip's or zlib's
  const bool is_whole =
      inflateInit2(&stream, MAX_WBITS + kAnyHeader) == Z_OK && ::inflate(&stream, Z_FINISH) == Z_STREAM_END;
  call.fault = stream.total_out > kLargestBody ? 413 : is_whole ? 0 : 400;
  call.body = plain.substr(0, stream.total_out);
  ::inflateEnd(&stream);
}

}  // namespace lathe::server
