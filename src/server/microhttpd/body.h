#pragma once

#include <brotli/decode.h>
#include <zlib.h>

#include <atomic>
#include <chrono>
#include <memory>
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
    // A refused body is still read this far, because many clients listen only once they have sent it all.
    constexpr size_t kLargestDrained = 64 * kLargestBody;
    received_ += piece.size();
    if (call.fault == 0) keep(piece, call);
    return received_ <= kLargestDrained && Clock::now() < deadline_;
  }

  // Undoes the Content-Encoding, or sets the call's fault.
  void decode(HttpCall& call) {
    const std::string encoding = lower_case(call.header("content-encoding"));
    if (call.fault != 0 || is_one_of(encoding, {"", "identity"})) return;
    if (!is_one_of(encoding, {"gzip", "x-gzip", "deflate", "br"})) {
      call.fault = 415;
      return;
    }
    std::string packed = std::move(call.body);
    release(call);
    const bool is_whole = encoding == "br" ? decode_brotli(packed, call) : decode_deflate(packed, call);
    if (call.fault == 0 && !is_whole) call.fault = 400;
  }

  void release(HttpCall& call) {
    std::string().swap(call.body);
    all_held_ -= held_;
    held_ = 0;
  }

 private:
  using Clock = std::chrono::steady_clock;

  static constexpr size_t kBlockBytes = 16 << 10;

  bool decode_deflate(std::string& packed, HttpCall& call) {
    std::string block(kBlockBytes, '\0');
    z_stream stream{.next_in = reinterpret_cast<Bytef*>(packed.data()),
                    .avail_in = static_cast<uInt>(packed.size())};
    constexpr int kAnyHeader = 32;  // gzip's or zlib's
    int status = inflateInit2(&stream, MAX_WBITS + kAnyHeader);
    while (status == Z_OK && call.fault == 0) {
      stream.next_out = reinterpret_cast<Bytef*>(block.data());
      stream.avail_out = static_cast<uInt>(block.size());
      status = ::inflate(&stream, Z_NO_FLUSH);
      keep({block.data(), block.size() - stream.avail_out}, call);
    }
    ::inflateEnd(&stream);
    return status == Z_STREAM_END;
  }

  bool decode_brotli(const std::string& packed, HttpCall& call) {
    const std::unique_ptr<BrotliDecoderState, void (*)(BrotliDecoderState*)> state(
        BrotliDecoderCreateInstance(nullptr, nullptr, nullptr), BrotliDecoderDestroyInstance);
    std::string block(kBlockBytes, '\0');
    const auto* next_in = reinterpret_cast<const uint8_t*>(packed.data());
    size_t left = packed.size();
    BrotliDecoderResult result = BROTLI_DECODER_RESULT_NEEDS_MORE_OUTPUT;
    while (state && result == BROTLI_DECODER_RESULT_NEEDS_MORE_OUTPUT && call.fault == 0) {
      auto* next_out = reinterpret_cast<uint8_t*>(block.data());
      size_t room = block.size();
      result = BrotliDecoderDecompressStream(state.get(), &left, &next_in, &room, &next_out, nullptr);
      keep({block.data(), block.size() - room}, call);
    }
    return result == BROTLI_DECODER_RESULT_SUCCESS;
  }

  void keep(std::string_view piece, HttpCall& call) {
    // Small bodies always fit, so that large ones that never end cannot shut out other clients.
    constexpr size_t kMostHeld = 64 * kLargestBody, kSmallBody = 64 << 10;
    held_ += piece.size();
    all_held_ += piece.size();
    if (held_ > kSmallBody && all_held_ > kMostHeld) call.fault = 429;
    if (held_ > kLargestBody) call.fault = 413;
    if (call.fault != 0) return release(call);
    call.body += piece;
  }

  std::atomic<size_t>& all_held_;
  size_t received_ = 0, held_ = 0;
  // Or a byte now and then would hold a share of the budget for ever.
  const Clock::time_point deadline_ = Clock::now() + std::chrono::minutes(2);
};

}  // namespace lathe::server
