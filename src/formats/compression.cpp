#include "formats/compression.h"

#define ZLIB_CONST
#include <zlib.h>
#include <zstd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <span>
#include <utility>

#include "core/error.h"

namespace lathe {

// The base class copies its input. Derived classes decompress it.
class ByteStream::Codec {
 public:
  Codec() = default;
  Codec(const Codec&) = delete;
  Codec& operator=(const Codec&) = delete;
  virtual ~Codec() = default;

  // Takes from the front of `in`, and returns how much it has written to `out`.
  virtual size_t convert(std::string_view& in, std::span<char> out) {
    const size_t count = in.copy(out.data(), out.size());
    in.remove_prefix(count);
    return count;
  }

  const char* name = "";
  const char* fault = nullptr;
  bool may_end = true;
};

namespace {

constexpr size_t kStoredBytes = 128 << 10;
// Real text compresses 3 to 30 times. The ratio is not checked while the output is small.
constexpr int64_t kMaxGrowth = 300, kFreeBytes = 256 << 20, kLookAheadBytes = 1 << 20;

class Gzip : public ByteStream::Codec {
 public:
  Gzip() {
    constexpr int kGzipHeader = 16;
    name = "gzip";
    if (inflateInit2(&stream_, kGzipHeader + MAX_WBITS) != Z_OK) throw std::bad_alloc();
  }
  ~Gzip() override { inflateEnd(&stream_); }

  size_t convert(std::string_view& in, std::span<char> out) override {
    // A gzip member may be followed by another member, or by padding.
    if (may_end) in.remove_prefix(std::min(in.find_first_not_of('\0'), in.size()));
    if (may_end && in.empty()) return 0;
    stream_.next_in = reinterpret_cast<const Bytef*>(in.data());
    stream_.avail_in = static_cast<uInt>(in.size());
    stream_.next_out = reinterpret_cast<Bytef*>(out.data());
    const uInt room = stream_.avail_out = static_cast<uInt>(std::min<size_t>(out.size(), 1 << 30));
    const int status = inflate(&stream_, Z_NO_FLUSH);
    may_end = status == Z_STREAM_END;
    if (status < 0 && status != Z_BUF_ERROR) fault = stream_.msg ? stream_.msg : zError(status);
    in.remove_prefix(in.size() - stream_.avail_in);
    if (may_end) inflateReset(&stream_);
    return room - stream_.avail_out;
  }

 private:
  z_stream stream_{};
};

class Zstd : public ByteStream::Codec {
 public:
  Zstd() : context_(ZSTD_createDCtx()) {
    constexpr int kLongestWindowLog = 31;  // of `zstd --long=31`, which some public dumps use
    name = "zstd";
    if (!context_) throw std::bad_alloc();
    ZSTD_DCtx_setParameter(context_, ZSTD_d_windowLogMax, kLongestWindowLog);
  }
  ~Zstd() override { ZSTD_freeDCtx(context_); }

  size_t convert(std::string_view& in, std::span<char> out) override {
    if (may_end && in.empty()) return 0;
    ZSTD_inBuffer from{in.data(), in.size(), 0};
    ZSTD_outBuffer to{out.data(), out.size(), 0};
    const size_t status = ZSTD_decompressStream(context_, &to, &from);
    may_end = status == 0;
    if (ZSTD_isError(status)) fault = ZSTD_getErrorName(status);
    in.remove_prefix(from.pos);
    return to.pos;
  }

 private:
  ZSTD_DCtx* context_;
};

std::unique_ptr<ByteStream::Codec> codec_for(std::string_view start) {
  if (start.starts_with("\x1f\x8b")) return std::make_unique<Gzip>();
  // The second is the skippable frame that pzstd puts first.
  if (start.starts_with("\x28\xb5\x2f\xfd") || start.starts_with("\x50\x2a\x4d\x18"))
    return std::make_unique<Zstd>();
  return std::make_unique<ByteStream::Codec>();
}

}  // namespace

ByteStream::ByteStream(const Path& path)
    : name_(path.string()),
      file_(std::fopen(path.c_str(), "rbe"), &std::fclose),
      stored_(kStoredBytes, '\0') {
  if (!file_) fail_input("{}: {}. Check the path.", name_, std::strerror(errno));
  fill();
  codec_ = codec_for(unread_);
}

ByteStream::~ByteStream() = default;

bool ByteStream::fill() {
  unread_ = {stored_.data(), std::fread(stored_.data(), 1, stored_.size(), file_.get())};
  if (std::ferror(file_.get())) {
    if (errno == EISDIR) fail_input("{}: is a folder. Name a file.", name_);
    fail_input("{}: cannot read: {}", name_, std::strerror(errno));
  }
  bytes_read_ += std::ssize(unread_);
  return !unread_.empty();
}

bool ByteStream::is_swollen() const {
  return bytes_given_ > kMaxGrowth * (bytes_read_ - std::ssize(unread_));
}

void ByteStream::check_growth() {
  if (!is_swollen()) return;
  if (bytes_given_ > kFreeBytes) {
    fail_input("{}: is {} that unpacks to over {} times its size. If it is real data, unpack it first.",
               name_, codec_->name, kMaxGrowth);
  }
  // Decompressing is much faster than the caller's work, so a second reader can check the whole file early.
  std::error_code ignored;
  if (std::exchange(has_looked_ahead_, true) || !std::filesystem::is_regular_file(name_, ignored)) return;
  ByteStream ahead(name_);
  ahead.has_looked_ahead_ = true;
  std::string bytes;
  while (ahead.read(bytes, kLookAheadBytes) && (ahead.is_swollen() || ahead.bytes_given_ < bytes_given_))
    bytes.clear();
}

bool ByteStream::read(std::string& bytes, size_t count) {
  size_t done = bytes.size();
  bytes.resize(done + count);
  while (done < bytes.size()) {
    const bool is_drained = unread_.empty() && !fill();
    const size_t written = codec_->convert(unread_, std::span(bytes).subspan(done));
    done += written;
    bytes_given_ += static_cast<int64_t>(written);
    check_growth();
    if (codec_->fault)
      fail_input("{}: is damaged {} ({}). Copy or pack it again.", name_, codec_->name, codec_->fault);
    if (!is_drained || written > 0) continue;
    if (!codec_->may_end)
      fail_input("{}: is {} that was cut short. Copy or pack it again.", name_, codec_->name);
    bytes.resize(done);
    return false;
  }
  return true;
}

}  // namespace lathe
