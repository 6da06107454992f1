#include "formats/gguf_reader.h"

#include <fstream>

#include "core/json.h"
#include "formats/gguf_bytes.h"
#include "support/files.h"

namespace lathe {
namespace {

namespace g = gguf_bytes;

class GgufReader : public testing::Test {
 protected:
  GgufContents read(const std::string& bytes) {
    const Path path = folder / (std::to_string(files++) + ".gguf");
    std::ofstream(path, std::ios::binary) << bytes;
    return read_gguf(path);
  }

  static std::string sound_file(uint32_t version) {
    std::string data = bytes_of(1.5f) + bytes_of(-2.0f);
    data.resize(32);
    data += bytes_of(float_to_f16(0.5f)) + std::string(32, '\3');  // a block of Q8_0
    return g::file({g::key("epsilon", 6, bytes_of(1e-5f)), g::key("small", 3, bytes_of<int16_t>(-7)),
                    g::key("words", 9, g::list(8, 2, g::text("a") + g::text(""))),
                    g::key("flags", 9, g::list(7, 2, std::string("\1\0", 2)))},
                   {g::tensor("blocks", {32, 1}, 8, 32), g::tensor("floats", {2}, 0, 0)}, data, version);
  }

  TempFolder folder;
  int files = 0;
};

TEST_F(GgufReader, ReadsVersions2And3) {
  for (const uint32_t version : {2, 3}) {
    const GgufContents contents = read(sound_file(version));
    EXPECT_EQ(to_line(contents.metadata.at("epsilon").to_json()), "1e-05");
    EXPECT_EQ(to_line(contents.metadata.at("small").to_json()), "-7");
    EXPECT_THAT(*contents.metadata.at("words").texts(), testing::ElementsAre("a", ""));
    EXPECT_THAT(*contents.metadata.at("flags").numbers(), testing::ElementsAre(1, 0));
    EXPECT_THAT(contents.tensors.at("blocks").shape, testing::ElementsAre(1, 32));
    float values[2];
    contents.tensors.at("floats").read(1, 1, values, DType::f32);
    contents.tensors.at("blocks").read(31, 1, values + 1, DType::f32);
    EXPECT_THAT(values, testing::ElementsAre(-2.0f, 1.5f));
  }
}

TEST_F(GgufReader, RefusesAFileThatIsCutAnywhere) {
  const std::string whole = sound_file(3);
  for (size_t length = 0; length < whole.size(); ++length)
    EXPECT_THAT([&] { read(whole.substr(0, length)); }, refuses_with(".gguf")) << length;
}

TEST_F(GgufReader, NamesEachKindOfDamage) {
  const std::string data(128, '\0'), one = g::tensor("a", {16}, 0, 0), flag = g::key("k", 7, "\1");
  const std::string start = "GGUF" + bytes_of<uint32_t>(3), huge = bytes_of(UINT64_MAX);
  const std::pair<std::string, const char*> cases[] = {
      {"GGML" + data, "not a GGUF file"},
      {g::file({}, {}, "", 1), "version 1"},
      {g::file({}, {}, "", 3 << 24), "big-endian"},
      {start + huge + data, "tensors before byte 16, and the limit is 65536"},
      {start + bytes_of<uint64_t>(0) + huge, "keys before"},
      {g::file({huge}, {}, data), "bytes in a name"},
      {g::file({g::key("a\nb", 7, "\1")}, {}, data), "not ASCII"},
      {g::file({g::key("k", 13, "")}, {}, data), "no value type 13"},
      {g::file({g::key("k", 8, huge)}, {}, data), "runs past the end"},
      {g::file({g::key("k", 9, g::list(12, uint64_t{1} << 61, ""))}, {}, data), "items in a list"},
      {g::file({g::key("k", 9, g::list(9, 1, ""))}, {}, data), "list of lists"},
      {g::file({flag, flag}, {}, data), "two keys named k"},
      {g::file({g::key("general.alignment", 4, bytes_of(0))}, {}, data), "power of two"},
      {g::file({}, {one, one}, data), "two tensors named a"},
      {g::file({}, {g::tensor("a", {1, 1, 1, 1, 1}, 0, 0)}, data), "5 axes"},
      {g::file({}, {g::tensor("a", {0}, 0, 0)}, data), "length 0"},
      {g::file({}, {g::tensor("a", {uint64_t{1} << 32, uint64_t{1} << 32}, 0, 0)}, data),
       "length 4294967296"},
      {g::file({}, {g::tensor("a", {16, 2}, 8, 0)}, data), "whole blocks of Q8_0"},
      {g::file({}, {g::tensor("a", {1}, 0, 4)}, data), "not aligned"},
      {g::file({}, {one, g::tensor("b", {1}, 0, 32)}, data), "b overlaps"},
      {g::file({}, {g::tensor("a", {16}, 0, UINT64_MAX - 31)}, data), "a runs past the end"}};
  for (const auto& one_case : cases)
    EXPECT_THAT([&] { read(one_case.first); }, refuses_with(one_case.second));
}

TEST(GgufParts, AreNamedAfterAnyOfThem) {
  EXPECT_THAT(gguf_part_names("a/m-00002-of-00002.gguf"),
              testing::ElementsAre("a/m-00001-of-00002.gguf", "a/m-00002-of-00002.gguf"));
  for (const char* name : {"m.gguf", "m-00003-of-00002.gguf", "a-long-name-of-a-model.gguf"})
    EXPECT_THAT(gguf_part_names(name), testing::ElementsAre(name));
}

}  // namespace
}  // namespace lathe
