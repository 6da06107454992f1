#include "formats/gguf_reader.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/ascii.h"
#include "core/error.h"
#include "core/json.h"
#include "core/little_endian.h"
#include "core/tensor.h"
#include "formats/repository_files.h"
#include "quant/block_format.h"

namespace lathe {
namespace {

enum class ValueType : uint8_t { u8, i8, u16, i16, u32, i32, f32, flag, text, list, u64, i64, f64 };
constexpr int64_t kValueBytes[] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};  // by ValueType
constexpr size_t kListStart = 12;                                           // its items' type and number

Json scalar_at(ValueType type, const char* at) {
  const auto real = [](auto value) {
    // By its shortest decimal, so that an epsilon of 1e-5 does not come back as 9.99999974e-6.
    const std::string text = fmt::format("{}", value);
    return std::isfinite(value) ? Json(parse_number<double>(text).value_or(0)) : Json(text);
  };
  switch (type) {
    case ValueType::u8: return number_at<uint8_t>(at);
    case ValueType::i8: return number_at<int8_t>(at);
    case ValueType::u16: return number_at<uint16_t>(at);
    case ValueType::i16: return number_at<int16_t>(at);
    case ValueType::u32: return number_at<uint32_t>(at);
    case ValueType::i32: return number_at<int32_t>(at);
    case ValueType::u64: return number_at<uint64_t>(at);
    case ValueType::i64: return number_at<int64_t>(at);
    case ValueType::f32: return real(number_at<float>(at));
    case ValueType::f64: return real(number_at<double>(at));
    case ValueType::flag: return *at != 0;
    default: return std::string(at + 8, number_at<uint64_t>(at));
  }
}

double number_of(ValueType type, const char* at) {
  if (type == ValueType::f32) return number_at<float>(at);
  if (type == ValueType::f64) return number_at<double>(at);
  if (type == ValueType::i32) return number_at<int32_t>(at);
  return type == ValueType::flag ? *at != 0 : scalar_at(type, at).get<double>();
}

ValueType item_type(const GgufValue& list) {
  return static_cast<ValueType>(number_at<uint32_t>(list.bytes.data()));
}
bool is_list(const GgufValue& value) { return static_cast<ValueType>(value.type) == ValueType::list; }

std::string name_of_other_type(uint32_t type) {
  static const std::map<uint32_t, const char*> kNames = {
      {9, "Q8_1"},     {10, "Q2_K"},  {11, "Q3_K"},  {15, "Q8_K"},   {16, "IQ2_XXS"}, {17, "IQ2_XS"},
      {18, "IQ3_XXS"}, {19, "IQ1_S"}, {21, "IQ3_S"}, {22, "IQ2_S"},  {24, "I8"},      {25, "I16"},
      {26, "I32"},     {27, "I64"},   {28, "F64"},   {29, "IQ1_M"},  {34, "TQ1_0"},   {35, "TQ2_0"},
      {40, "NVFP4"},   {41, "Q1_0"},  {42, "Q2_0"},  {43, "F8_E4M3"}};
  return kNames.contains(type) ? kNames.at(type) : fmt::format("type {}", type);
}

class GgufParser {
 public:
  explicit GgufParser(const Path& path)
      : result_{.path = path, .file = std::make_shared<MappedFile>(path)}, bytes_(result_.file->bytes()) {}

  GgufContents parse() {
    read_magic_and_version();
    const int64_t tensors = take_count("tensors", kMaxGgufTensors), keys = take_count("keys", kMaxGgufKeys);
    for (int64_t i = 0; i < keys; ++i) read_key();
    std::vector<Extent> extents;
    extents.reserve(tensors);
    for (int64_t i = 0; i < tensors; ++i) extents.push_back(read_tensor());
    place(extents);
    return std::move(result_);
  }

 private:
  // Of a tensor's data, from the start of all data. It has no bytes if its type is unknown.
  struct Extent {
    uint64_t offset, bytes;
    std::string name;
  };

  [[noreturn]] void refuse(const std::string& cause) const {
    fail_input("{}: is damaged or cut short: {}. Download or copy it again.", result_.path.string(), cause);
  }

  std::string_view take_bytes(uint64_t count) {
    if (count > bytes_.size() - at_) refuse(fmt::format("the header runs past the end at byte {}", at_));
    if (at_ + count > kMaxGgufHeader) refuse(fmt::format("the header has over {} MiB", kMaxGgufHeader >> 20));
    at_ += count;
    return bytes_.substr(at_ - count, count);
  }

  template <class Number>
  Number take() {
    return number_at<Number>(take_bytes(sizeof(Number)).data());
  }

  int64_t take_count(const char* what, int64_t most) {
    const auto count = take<uint64_t>();
    if (count > static_cast<uint64_t>(most))
      refuse(fmt::format("it claims {} {} before byte {}, and the limit is {}", count, what, at_, most));
    return static_cast<int64_t>(count);
  }

  // Names go into messages, so they are kept short and printable.
  std::string take_name() {
    const std::string_view name = take_bytes(take_count("bytes in a name", 256));
    if (name.empty() || std::ranges::any_of(name, [](char c) { return c < ' ' || c > '~'; }))
      refuse(fmt::format("the name before byte {} is not ASCII text", at_));
    return std::string(name);
  }

  ValueType take_type() {
    const auto type = take<uint32_t>();
    if (type >= std::size(kValueBytes)) refuse(fmt::format("there is no value type {} (byte {})", type, at_));
    return static_cast<ValueType>(type);
  }

  void read_magic_and_version() {
    const std::string file = result_.path.string();
    refuse_lfs_pointer(result_.path, bytes_);
    if (!bytes_.starts_with("GGUF"))
      fail_input("{}: is not a GGUF file, as it does not start with \"GGUF\". Download it again.", file);
    at_ = 4;
    const auto version = take<uint32_t>();
    if (version == 2U << 24 || version == 3U << 24)
      fail_input("{}: is big-endian. Use a little-endian copy.", file);
    if (version != 2 && version != 3)
      fail_input("{}: is GGUF version {}, and Lathe reads 2 and 3. Convert the model again.", file, version);
  }

  void read_key() {
    const std::string key = take_name();
    const ValueType type = take_type();
    const size_t start = at_;
    const ValueType item = type == ValueType::list ? take_type() : type;
    if (item == ValueType::list) refuse(key + " is a list of lists");
    const int64_t count = type == ValueType::list ? take_count("items in a list", kMaxGgufList) : 1;
    take_bytes(count * kValueBytes[static_cast<int>(item)]);
    for (int64_t i = 0; item == ValueType::text && i < count; ++i) take_bytes(take<uint64_t>());
    const GgufValue value{static_cast<uint32_t>(type), bytes_.substr(start, at_ - start)};
    if (!result_.metadata.emplace(key, value).second) refuse("it holds two keys named " + key);
  }

  Extent read_tensor() {
    const std::string name = take_name();
    const auto axes = take<uint32_t>();
    if (axes < 1 || axes > 4) refuse(fmt::format("{} has {} axes", name, axes));
    StoredTensor tensor{.file = result_.file, .path = result_.path};
    uint64_t size = 1;
    for (uint32_t axis = 0; axis < axes; ++axis) {
      const auto length = take<uint64_t>();
      if (length == 0 || length > (uint64_t{1} << 40) / size)
        refuse(fmt::format("{} has an axis of length {}", name, length));
      size *= length;
      tensor.shape.insert(tensor.shape.begin(), static_cast<int64_t>(length));
    }
    const auto type = take<uint32_t>();
    const BlockFormat* format = find_gguf_format(type);
    tensor.dtype_name = format ? std::string(format->name) : name_of_other_type(type);
    if (format && tensor.shape.back() % format->width != 0)
      refuse(fmt::format("the rows of {} are not whole blocks of {}", name, format->name));
    for (const DType plain : {DType::f32, DType::f16, DType::bf16}) {
      if (format == &block_format(plain)) tensor.dtype = plain;
    }
    if (format && !tensor.dtype) {
      tensor.dtype = DType::blocks;
      tensor.format = format;
    }
    const uint64_t bytes = format ? format->row_bytes(tensor.size()) : 0;
    if (!result_.tensors.emplace(name, std::move(tensor)).second)
      refuse("it holds two tensors named " + name);
    return {take<uint64_t>(), bytes, name};
  }

  int64_t alignment() const {
    const auto stated = result_.metadata.find("general.alignment");
    if (stated == result_.metadata.end()) return 32;
    const bool is_count = static_cast<ValueType>(stated->second.type) == ValueType::u32;
    const uint32_t value = is_count ? number_at<uint32_t>(stated->second.bytes.data()) : 0;
    if (!std::has_single_bit(value)) refuse("general.alignment is not a power of two");
    return value;
  }

  void place(std::vector<Extent>& extents) {
    const int64_t step = alignment();
    const std::string_view data =
        bytes_.substr(std::min(round_up(static_cast<int64_t>(at_), step), std::ssize(bytes_)));
    std::ranges::stable_sort(extents, {}, &Extent::offset);
    uint64_t end = 0;
    for (const auto& [offset, bytes, name] : extents) {
      if (offset % step != 0) refuse(fmt::format("{} is not aligned to {} bytes", name, step));
      if (offset < end) refuse(name + " overlaps another tensor");
      if (offset > data.size() || bytes > data.size() - offset) refuse(name + " runs past the end");
      result_.tensors.at(name).bytes = data.substr(offset, bytes);
      end = offset + bytes;
    }
  }

  GgufContents result_;
  std::string_view bytes_;
  size_t at_ = 0;
};

}  // namespace

std::optional<std::vector<std::string_view>> GgufValue::texts() const {
  if (!is_list(*this) || item_type(*this) != ValueType::text) return {};
  std::vector<std::string_view> items;
  items.reserve(number_at<uint64_t>(&bytes[4]));
  for (size_t at = kListStart; at < bytes.size(); at += 8 + items.back().size())
    items.push_back(bytes.substr(at + 8, number_at<uint64_t>(&bytes[at])));
  return items;
}

std::optional<std::vector<double>> GgufValue::numbers() const {
  if (!is_list(*this) || item_type(*this) == ValueType::text) return {};
  const ValueType item = item_type(*this);
  std::vector<double> items;
  for (size_t at = kListStart; at < bytes.size(); at += kValueBytes[static_cast<int>(item)])
    items.push_back(number_of(item, &bytes[at]));
  return items;
}

Json GgufValue::to_json() const {
  if (!is_list(*this)) return scalar_at(static_cast<ValueType>(type), bytes.data());
  if (const auto count = number_at<uint64_t>(&bytes[4]); count > 65'536)
    return fmt::format("a list of {} items", count);
  const ValueType item = item_type(*this);
  Json items = Json::array();
  for (size_t at = kListStart; at < bytes.size();) {
    items.push_back(scalar_at(item, &bytes[at]));
    at += item == ValueType::text ? 8 + number_at<uint64_t>(&bytes[at]) : kValueBytes[static_cast<int>(item)];
  }
  return items;
}

bool is_gguf_file(const Path& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored) &&
         (path.extension() == ".gguf" || read_start(path, 4) == "GGUF");
}

GgufContents read_gguf_part(const Path& path) { return GgufParser(path).parse(); }

}  // namespace lathe
