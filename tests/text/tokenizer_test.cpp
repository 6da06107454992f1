#include "text/tokenizer/tokenizer.h"

#include <rapidcheck.h>

#include "core/json.h"
#include "core/little_endian.h"
#include "support/files.h"
#include "support/sentencepiece.h"
#include "text/utf8.h"

namespace lathe {
namespace {

using testing::ElementsAre;

// A Llama 2 kind of tokenizer, with `changes` merged into its file.
Json small_file(std::string_view changes = "{}") {
  Json file = Json::parse(R"({
    "added_tokens": [{"id": 1, "content": "<s>", "special": true},
                     {"id": 2, "content": "</s>", "special": true}],
    "normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}, {"type": "Prepend", "prepend": "▁"},
                   {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]},
    "post_processor": {"type": "TemplateProcessing", "special_tokens": {"<s>": {"ids": [1]}},
                       "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]},
    "decoder": {"type": "Sequence", "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"}, {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
    "model": {"type": "BPE", "unk_token": "<unk>", "fuse_unk": true, "byte_fallback": true,
              "merges": [["a", "a"], "▁ a", ["a", "b"], ["aa", "aa"]],
              "vocab": {"<unk>": 0, "<s>": 1, "</s>": 2, "▁": 3, "a": 4, "b": 5, "aa": 6, "▁a": 7,
                        "ab": 8, "aaaa": 9, "é": 10, "<0xC3>": 11, "<0xA0>": 12}}})");
  file.merge_patch(Json::parse(changes));
  return file;
}

std::shared_ptr<const Tokenizer> load_small(std::string_view changes = "{}", std::string_view config = "") {
  FileSet files{"small", {{"tokenizer.json", small_file(changes).dump()}}};
  if (!config.empty()) files.contents["tokenizer_config.json"] = config;
  return Tokenizer::load(std::move(files));
}

std::vector<std::string> sources(const Tokenizer& tokenizer, const std::string& text) {
  std::vector<std::string> parts;
  for (const TextSpan& span : tokenizer.encode(text, true).spans)
    parts.push_back(text.substr(span.begin, span.end - span.begin));
  return parts;
}

TEST(Tokenizer, MergesByRankThenFromTheLeft) {
  const auto tokenizer = load_small();
  EXPECT_THAT(tokenizer->encode("aaa ab", false).ids, ElementsAre(3, 6, 4, 7, 5));
  // Long words take another path.
  std::vector<TokenId> expected(27, 9);
  expected.front() = 3;
  expected.back() = 8;
  EXPECT_EQ(tokenizer->encode(std::string(101, 'a') + "b", false).ids, expected);
}

TEST(Tokenizer, FallsBackToBytesThenToTheUnknownToken) {
  const auto tokenizer = load_small();
  EXPECT_THAT(tokenizer->encode("àxyb", false).ids, ElementsAre(3, 11, 12, 0, 5));
  EXPECT_EQ(tokenizer->token_bytes(11, false), "\xc3");
  EXPECT_EQ(tokenizer->decode(std::vector{7, 7, 11, 12, 2, 11, 99, -1}), "a aà</s>\ufffd");
}

TEST(Tokenizer, SpansPointIntoTheTextBeforeNormalization) {
  EXPECT_THAT(sources(*load_small(), "ae\u0301 a</s>b"),
              ElementsAre("", "a", "e\u0301", " a", "</s>", "b", "b"));
}

TEST(Tokenizer, AddsBosOnlyWhenAsked) {
  const auto tokenizer = load_small();
  EXPECT_THAT(tokenizer->encode("a", true).ids, ElementsAre(1, 7));
  EXPECT_THAT(tokenizer->encode("<s>a", false).ids, ElementsAre(1, 7));
  EXPECT_EQ(tokenizer->bos(), 1);
  EXPECT_EQ(tokenizer->eos(), 2);
}

TEST(Tokenizer, AddedTokensFollowTheirFlags) {
  const auto tokenizer = load_small(R"({"normalizer": null, "added_tokens": [
      {"id": 13, "content": "<l>", "lstrip": true}, {"id": 14, "content": "<r>", "rstrip": true},
      {"id": 15, "content": "<r>>"}, {"id": 16, "content": "bb", "single_word": true}]})");
  EXPECT_THAT(sources(*tokenizer, "é \n<l><r> <r>>bb<l>bbé"),
              ElementsAre("", "é", " \n<l>", "<r> ", "<r>>", "bb", "<l>", "b", "b", "é"));
  EXPECT_EQ(tokenizer->size(), 17);
  EXPECT_EQ(tokenizer->find("<r>"), 14);
  EXPECT_FALSE(tokenizer->is_special(14));
}

TEST(Tokenizer, ExportKeepsTheLegacySettingAndTheTemplate) {
  for (const bool legacy : {true, false}) {
    const TempFolder folder;
    const Json config = {{"tokenizer_class", "LlamaTokenizer"}, {"legacy", legacy}};
    folder.write("in/tokenizer.json", small_file().dump());
    folder.write("in/tokenizer_config.json", config.dump());
    folder.write("in/chat_template.jinja", "{{ 1 }}");
    Tokenizer::load(folder / "in")->save(folder / "out");
    for (const char* name : {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"})
      EXPECT_EQ(read_file(folder / "out" / name), read_file(folder / "in" / name));
    EXPECT_THAT(Tokenizer::load(folder / "out")->encode("</s>a", false).ids, ElementsAre(2, legacy ? 7 : 4));
  }
}

TEST(Tokenizer, TheModelTypeSuppliesAMissingEndToken) {
  const TempFolder folder;
  Tokenizer::bytes()->save(folder.path());
  folder.write("tokenizer_config.json", "{}");
  EXPECT_EQ(Tokenizer::load(folder.path())->eos(), std::nullopt);
  folder.write("config.json", R"({"model_type": "gpt2"})");
  Tokenizer::load(folder.path())->save(folder / "out");
  EXPECT_EQ(Tokenizer::load(folder / "out")->eos(), 256);
}

TEST(Tokenizer, BytesAreTheirOwnIds) {
  const auto tokenizer = Tokenizer::bytes();
  EXPECT_EQ(tokenizer->size(), 257);
  EXPECT_EQ(tokenizer->eos(), 256);
  EXPECT_TRUE(tokenizer->is_special(256));
  EXPECT_THAT(tokenizer->encode("\xff<|endoftext|>", true).ids, ElementsAre(255, 256));
  EXPECT_TRUE(rc::check([&](const std::vector<uint8_t>& bytes) {
    const std::string text(bytes.begin(), bytes.end());
    const std::vector<TokenId> ids = tokenizer->encode(text, true).ids;
    RC_ASSERT(ids == std::vector<TokenId>(bytes.begin(), bytes.end()));
    RC_ASSERT(tokenizer->decode(ids) == repair_utf8(text));
  }));
}

TEST(Tokenizer, SpansRiseInsideTheTextWhateverIsInsertedOrRemoved) {
  const auto load_with = [](const std::vector<Json>& steps) {
    return load_small(Json{{"normalizer", {{"normalizers", steps}}}}.dump());
  };
  const auto replace = [](const char* expression, const char* content) {
    return Json{{"type", "Replace"}, {"pattern", {{"Regex", expression}}}, {"content", content}};
  };
  const Json strip{{"type", "Strip"}};
  EXPECT_THAT(sources(*load_with({strip, replace("", "▁")}), " bé "), ElementsAre("", "", "b", "", "é", ""));
  const std::vector<Json> steps{strip,
                                {{"type", "NFD"}},
                                {{"type", "Prepend"}, {"prepend", "▁"}},
                                replace("", "b"),
                                replace("$", "a"),
                                replace("a*", "é"),
                                replace("b", "")};
  EXPECT_TRUE(rc::check([&] {
    const auto tokenizer = load_with(*rc::gen::container<std::vector<Json>>(3, rc::gen::elementOf(steps)));
    std::string text;
    for (const std::string& part :
         *rc::gen::container<std::vector<std::string>>(5, rc::gen::element<std::string>("a", "b", " ", "é")))
      text += part;
    size_t last_end = 0;
    for (const TextSpan& span : tokenizer->encode(text, true).spans) {
      RC_ASSERT(span.begin <= span.end && last_end <= span.end && span.end <= text.size());
      last_end = span.end;
    }
  }));
}

// Recursion would overflow the stack here, and quadratic time would run for hours.
TEST(Tokenizer, TakesAMillionLikeCharacters) {
  const TempFolder folder;
  Tokenizer::bytes()->save(folder.path());
  folder.write("config.json", R"({"model_type": "qwen2"})");
  const auto splitting = Tokenizer::load(folder.path());
  for (const std::string unit : {"a", " ", ".", "語", "\u0301\u0323"}) {
    const std::string text = replace_all(std::string(1'000'000, 'x'), "x", unit);
    EXPECT_EQ(splitting->encode(text, false).ids.size(), text.size());
  }
  EXPECT_EQ(load_small()->encode(std::string(1'000'000, 'a'), false).ids.size(), 250'001U);
}

TEST(Tokenizer, RefusesByNameWhatItCannotReproduce) {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"model": {"type": "WordPiece"}})", "WordPiece"},
      {R"({"model": {"type": "Unigram", "vocab": [["a", 0.5]]}})", "Unigram"},
      {R"({"model": {"dropout": 0.1}})", "dropout"},
      {R"({"model": {"end_of_word_suffix": "</w>"}})", "end_of_word_suffix"},
      {R"({"normalizer": {"type": "Precompiled"}})", "Precompiled"},
      {R"({"pre_tokenizer": {"type": "UnicodeScripts"}})", "UnicodeScripts"},
      {R"({"pre_tokenizer": {"type": "Split", "pattern": {"Regex": "[a&&b]"}}})", "[a&&b]"},
      {R"({"post_processor": {"type": "BertProcessing"}})", "BertProcessing"},
      {R"({"decoder": {"type": "CTC"}})", "CTC"},
      {R"({"model": {"merges": ["b b"]}})", "'bb'"},
      {R"({"model": {"merges": [["a"]]}})", "merge 1 is not a pair"},
      {R"({"model": {"vocab": {"c": 4}}})", "share id 4"},
      {R"({"model": {"vocab": {"c": -1}}})", "'c'"},
      {R"({"model": {"vocab": {"c": 4000000000}}})", "4000000000"},
      {R"({"post_processor": {"special_tokens": {"<s>": {"ids": [99]}}}})", "id 99"},
      {R"({"added_tokens": [{"content": 1}]})", "wrong type"}};
  for (const auto& entry : cases)
    EXPECT_THAT([&] { load_small(entry.first); }, refuses_with("tokenizer.json", entry.second));
}

TEST(Tokenizer, ExplainsBadFilesAndText) {
  const TempFolder folder;
  EXPECT_THAT([&] { Tokenizer::load(folder.path()); },
              refuses_with("neither tokenizer.json nor tokenizer.model"));
  EXPECT_THAT([&] { Tokenizer::load(folder / "absent.json"); }, refuses_with("absent.json"));
  EXPECT_THAT([&] { Tokenizer::load(folder.write("cut.json", "{\n\"model\": {")); },
              refuses_with("cut.json:2"));
  EXPECT_THAT([&] { Tokenizer::load(folder.write("list.json", "[]")); },
              refuses_with("not a tokenizer.json"));
  EXPECT_THAT([&] { Tokenizer::load(folder.write("x.model", "IQ== 0\n")); },
              refuses_with("not a SentencePiece"));
  EXPECT_THAT([&] { load_small("{}", R"({"legacy": "yes"})"); }, refuses_with("tokenizer_config.json"));
  EXPECT_THAT([&] { load_small()->encode("ab\xff", false); }, refuses_with("UTF-8 at byte 2"));
}

// A unigram model whose pieces all score 0.
std::string small_sentencepiece() {
  std::string model = proto_field(1, proto_field(1, "<unk>") + "\x18\x02");
  for (const char* control : {"<s>", "</s>"}) model += proto_field(1, proto_field(1, control) + "\x18\x03");
  for (const char* piece : {"▁a", "a", "b"}) model += proto_field(1, proto_field(1, piece));
  return model;
}

TEST(SentencePiece, LegacyDecidesTheSpaceAfterASpecialToken) {
  const TempFolder folder;
  folder.write("tokenizer.model", small_sentencepiece());
  const auto bare = Tokenizer::load(folder.path());
  EXPECT_THAT(bare->encode("ab</s>a", true).ids, ElementsAre(1, 3, 5, 2, 3));
  EXPECT_THAT(sources(*bare, "ab a</s>a"), ElementsAre("", "a", "b", " a", "</s>", "a"));
  EXPECT_EQ(bare->decode(std::vector{3, 5, 3}), "ab a");
  bare->save(folder / "out");
  EXPECT_THAT(Tokenizer::load(folder / "out")->encode("a", true).ids, ElementsAre(1, 3));
  folder.write("tokenizer_config.json", R"({"legacy": false})");
  EXPECT_THAT(Tokenizer::load(folder.path())->encode("ab</s>a", true).ids, ElementsAre(3, 5, 2, 4));
}

TEST(SentencePiece, AMillionUnknownCharactersAreOneToken) {
  const TempFolder folder;
  const auto tokenizer = Tokenizer::load(folder.write("small.model", small_sentencepiece()));
  const Encoding encoding = tokenizer->encode("a" + std::string(1'000'000, '.') + "b", false);
  ASSERT_THAT(encoding.ids, ElementsAre(3, 0, 5));
  EXPECT_EQ(encoding.spans[1].end - encoding.spans[1].begin, 1'000'000U);
}

TEST(Tokenizer, WhatWouldGrowOrSearchWithoutBoundIsRefused) {
  const auto doubling = [](const char* part, const char* list) {
    const Json step{{"type", "Replace"}, {"pattern", {{"String", "a"}}}, {"content", "aa"}};
    return Json{{part, {{list, Json::array_t(60, step)}}}}.dump();
  };
  EXPECT_THAT([&] { load_small(doubling("normalizer", "normalizers"))->encode("a", false); },
              refuses_with("64 times as long"));
  EXPECT_THAT([&] { load_small(doubling("decoder", "decoders")); }, refuses_with("64 times as long"));
  const auto backtracking =
      load_small(R"({"pre_tokenizer": {"type": "Split", "pattern": {"Regex": "(a|aa)+$"}}})");
  EXPECT_THAT([&] { backtracking->encode(std::string(60, 'a') + "b", false); }, refuses_with("gave up"));
  // The character that normalizing lengthens most.
  EXPECT_NO_THROW(load_small(R"({"normalizer": {"type": "NFKD"}})")
                      ->encode(replace_all(std::string(999, 'x'), "x", "\ufdfa"), false));
}

TEST(Tokenizer, ItsFilesInMemoryAreThoseThatItSaves) {
  const TempFolder folder;
  const auto tokenizer = load_small("{}", R"({"eos_token": "<s>"})");
  tokenizer->save(folder.path());
  EXPECT_EQ(FileSet::read(folder.path(), Tokenizer::file_names()).contents, tokenizer->files().contents);
  const auto again = Tokenizer::load(tokenizer->files());
  EXPECT_EQ(again->eos(), 1);
  EXPECT_EQ(again->files().contents, tokenizer->files().contents);
  EXPECT_THAT([] { load_small("{}", "{\n,"); }, refuses_with("small/tokenizer_config.json:2"));
}

TEST(SentencePiece, AModelThatIsCutShortIsRefused) {
  const std::string pieces = small_sentencepiece();
  const std::string whole = pieces + proto_field(3, proto_field(2, character_map_of_c_to_b()));
  const auto load = [&](size_t size) {
    Tokenizer::load(FileSet{"cut", {{"tokenizer.model", whole.substr(0, size)}}});
  };
  EXPECT_THAT([&] { load(5); }, refuses_with("cut/tokenizer.model", "not a SentencePiece model"));
  EXPECT_THAT([&] { load(whole.size() - 9); }, refuses_with("cut/tokenizer.model", "normalization rules"));
}

TEST(Tokenizer, ADamagedSentencePieceModelIsBadInput) {
  const TempFolder folder;
  // A BPE model of <unk> and one more piece.
  const auto load = [&](const std::string& piece, const char* type) {
    return Tokenizer::load(
        folder.write("a.model", "\n\t\n\5<unk>\x18\2\n\7\n\3" + piece + "\x18" + type + "\x12\2\x18\2"));
  };
  EXPECT_EQ(load("\u2581", "\1")->size(), 2);
  EXPECT_THAT([&] { load("\u2581", "\3")->encode("a a", false); }, refuses_with("a.model", "damaged"));
  EXPECT_THAT([&] { load("<\xff>", "\3"); }, refuses_with("a.model", "piece 1 is not UTF-8"));
  const Path with_nul =
      folder.write("a.model", small_sentencepiece() + proto_field(1, proto_field(1, {'\0', 'a'})));
  EXPECT_THAT([&] { Tokenizer::load(with_nul); }, refuses_with("a.model", "cannot be indexed"));
}

TEST(SentencePiece, RulesThatLeadOutsideTheirTableAreRefused) {
  const TempFolder folder;
  const auto load = [&](const std::string& map) {
    return Tokenizer::load(
        folder.write("a.model", small_sentencepiece() + proto_field(3, proto_field(2, map))));
  };
  const std::string sound = character_map_of_c_to_b();
  EXPECT_THAT(load(sound)->encode("ac", false).ids, ElementsAre(3, 5));
  const auto with_unit = [&](size_t index, uint32_t unit) {
    return std::string(sound).replace(4 + 4 * index, 4, bytes_of(unit));
  };
  for (const std::string& map : {
           sound.substr(0, 2), sound.substr(0, 1000),
           with_unit(0, 1 << 30),                        // the root's children lie outside
           with_unit(1 ^ 'c', 1 << 30 | 'c'),            // so do those of "c"
           with_unit(2, 0x80000000 | 1 << 30),           // so does its replacement
           with_unit(2 ^ 'c', 'c' << 10 | 0x100 | 'c'),  // every run of "c" is a rule
       })
    EXPECT_THAT([&] { load(map); }, refuses_with("a.model", "normalization rules"));
}

}  // namespace
}  // namespace lathe
