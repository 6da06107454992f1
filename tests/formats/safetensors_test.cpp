#include "formats/safetensors.h"

#include <cstring>

#include "support/files.h"

namespace lathe {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::Key;
using testing::Pair;

std::string file_of(const std::string& header, const std::string& data) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + data;
}

std::string one_tensor(const std::string& name) {
  return file_of("{\"" + name + R"(":{"dtype":"BF16","shape":[2],"data_offsets":[0,4]}})", "abcd");
}

TensorToWrite holding(const std::string& name, DType dtype, std::vector<int64_t> shape,
                      const std::string& bytes) {
  return {name, dtype, std::move(shape), [=](void* out) { std::memcpy(out, bytes.data(), bytes.size()); }};
}

TEST(Safetensors, WritesAlignedTensorsThatReadBack) {
  const TempFolder folder;
  write_safetensors(folder / "w",
                    {holding("odd", DType::bf16, {3}, "aabbcc"), holding("scalar", DType::f32, {}, "1234"),
                     holding("none", DType::f16, {0, 5}, "")},
                    {{"step", "7"}});
  const TensorFiles read = read_safetensors(folder / "w");
  EXPECT_THAT(read.metadata, ElementsAre(Pair("format", "pt"), Pair("step", "7")));
  EXPECT_EQ(read.tensors.at("odd").bytes, "aabbcc");
  EXPECT_EQ(read.tensors.at("odd").dtype, DType::bf16);
  EXPECT_THAT(read.tensors.at("none").shape, ElementsAre(0, 5));
  const StoredTensor& scalar = read.tensors.at("scalar");
  EXPECT_EQ(scalar.bytes, "1234");
  EXPECT_THAT(scalar.shape, IsEmpty());
  EXPECT_EQ(reinterpret_cast<uintptr_t>(scalar.bytes.data()) % 8, 0U);
}

TEST(Safetensors, FailedWriteKeepsTheEarlierFile) {
  const TempFolder folder;
  const Path path = folder.write("w", "earlier");
  const TensorToWrite good = holding("a", DType::f32, {1}, "1234");
  EXPECT_THROW(write_safetensors(path, {good, {"b", DType::f32, {1}, [](void*) { throw Error("lost"); }}}),
               Error);
  EXPECT_THROW(write_safetensors(path, {good, good}), Error);
  EXPECT_EQ(read_file(path), "earlier");
}

TEST(Safetensors, KeepsTypesItCannotCompute) {
  const TempFolder folder;
  const auto read = read_safetensors(
      folder.write("w", file_of(R"({"mask":{"dtype":"BOOL","shape":[3],"data_offsets":[0,3]}} )", "101")));
  EXPECT_FALSE(read.tensors.at("mask").dtype);
  EXPECT_EQ(read.tensors.at("mask").dtype_name, "BOOL");
}

TEST(Safetensors, EveryCutIsCalledIncomplete) {
  const TempFolder folder;
  const std::string whole = one_tensor("a");
  for (size_t size = 0; size < whole.size(); ++size) {
    const Path path = folder.write("cut.safetensors", whole.substr(0, size));
    EXPECT_THAT([&] { read_safetensors(path); }, refuses_with("cut.safetensors", "incomplete", "again"))
        << size;
  }
}

TEST(Safetensors, NamesTheFaultOfABadFile) {
  const auto entry = [](const std::string& fields) {
    return file_of(R"({"a":{"dtype":)" + fields + "}}", "abcd");
  };
  const std::pair<std::string, const char*> cases[] = {
      {"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "git lfs pull"},
      {"<!doctype html><html>", "web page"},
      {std::string(8, '\xff') + "{}", "not a safetensors file"},
      {one_tensor("a") + "x", "holds 5"},
      {file_of("{\"a\":", ""), "not valid JSON"},
      {file_of(R"({"a":7})", ""), "lacks a valid"},
      {entry(R"("F32","shape":[-1],"data_offsets":[0,4])"), "lacks a valid"},
      {entry(R"("Q4","shape":[1],"data_offsets":[0,4])"), "unknown dtype Q4"},
      {entry(R"("F32","shape":[2],"data_offsets":[0,4])"), "does not fit F32 [2]"},
      {entry(R"("F32","shape":[4611686018427387905],"data_offsets":[0,4])"), "does not fit"},
      {entry(R"("F32","shape":[1],"data_offsets":[4,0])"), "does not fit"},
      {entry(R"("F16","shape":[1],"data_offsets":[2,4])"), "starts at byte 2"}};
  const TempFolder folder;
  for (const auto& [bytes, cause] : cases) {
    const Path path = folder.write("bad.safetensors", bytes);
    EXPECT_THAT([&] { read_safetensors(path); }, refuses_with("bad.safetensors", cause));
  }
}

// If parsing were quadratic in the keys, this would take minutes.
TEST(Safetensors, TheNumberOfTensorsIsLimited) {
  std::string entries = R"({"":0)";
  for (int i = 0; i < 250'000; ++i) entries += fmt::format(R"(,"{}":0)", i);
  const TempFolder folder;
  EXPECT_THAT([&] { read_safetensors(folder.write("a", file_of(entries + "}", ""))); },
              refuses_with("more than 250,000 tensors"));
  EXPECT_THAT([&] { read_shard_names(folder.write("b", R"({"weight_map":)" + entries + "}}")); },
              refuses_with("more than 250,000 tensors"));
}

TEST(ModelWeights, ReadsShardsThroughLinksAndNamesABadOne) {
  const TempFolder folder;
  const auto read = [&] { return read_model_weights(folder / "m"); };
  folder.write("m/model.safetensors.index.json",
               R"({"weight_map":{"a":"one.safetensors","b":"two.safetensors"}})");
  folder.write("m/one.safetensors", one_tensor("a"));
  EXPECT_THAT(read, refuses_with("two.safetensors", "is missing", "Download"));
  std::filesystem::create_symlink("../blob", folder / "m/two.safetensors");
  folder.write("blob", one_tensor("b"));
  EXPECT_THAT(read().tensors, ElementsAre(Key("a"), Key("b")));
  folder.write("blob", one_tensor("c"));
  EXPECT_THAT(read, refuses_with("two.safetensors", "lacks the tensor b"));
  folder.write("blob", one_tensor("b").substr(0, one_tensor("b").size() - 1));
  EXPECT_THAT(read, refuses_with("two.safetensors", "incomplete"));
  for (const std::string& outside : std::vector<std::string>{
           "../blob", "./../blob", "x/../../blob", "", R"(..\\blob)", R"(..\u0000/blob)", folder / "blob"}) {
    folder.write("m/model.safetensors.index.json", R"({"weight_map":{"b":")" + outside + "\"}}");
    EXPECT_THAT(read, refuses_with("index.json", "inside the model's folder"));
  }
}

TEST(ModelWeights, ExplainsAFolderWithoutThem) {
  const std::pair<const char*, const char*> cases[] = {
      {"config.json", "holds no weights"},
      {"pytorch_model-00001-of-00002.bin", "Copy the index"},
      {"adapter_config.json", "--adapter"},
      {"model-00001-of-00002.safetensors", "Copy the index"}};
  for (const auto& [file, advice] : cases) {
    const TempFolder folder;
    folder.write(file, "x");
    EXPECT_THAT([&] { read_model_weights(folder.path()); }, refuses_with(folder.path().string(), advice));
  }
}

}  // namespace
}  // namespace lathe
