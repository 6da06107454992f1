#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include "support/calling_formats.h"

namespace lathe {
namespace {

std::string random_answer(const std::string& call) {
  const std::string start = call.substr(0, *rc::gen::inRange<size_t>(0, call.size()));
  const auto piece =
      rc::gen::elementOf(std::vector<std::string>{call, call, start, "<think>", "</think>", "</thi", "<", "{",
                                                  "\n", " ", "é", "text", std::string(255, ' ')});
  std::string text;
  for (const std::string& next : *rc::gen::resize(12, rc::gen::container<std::vector<std::string>>(piece)))
    text += next;
  return text;
}

RC_GTEST_PROP(OutputParser, GivesTheSameForAnyChunks, (bool is_thinking)) {
  for (const CallingFormat& calling : calling_formats()) {
    const std::string text = random_answer(calling.call), prompt = is_thinking ? "<think>\n" : "";
    const ParsedOutput whole = parse_in_chunks(calling, prompt, text, text.size() + 1);
    RC_ASSERT(parse_in_chunks(calling, prompt, text, 1) == whole);
    RC_ASSERT(parse_in_chunks(calling, prompt, text, *rc::gen::inRange<size_t>(2, 40)) == whole);
    if (whole.calls.empty() && !is_thinking && text.find("<think>") == text.npos)
      RC_ASSERT(whole.content == text);
  }
}

TEST(OutputParser, ReadsEachSyntax) {
  std::vector<std::string> arguments;
  for (const CallingFormat& calling : calling_formats()) {
    const ParsedOutput parsed =
        parse_in_chunks(calling, "", "<think>\na b\n</think>\n\nSo:\n" + calling.call, 3);
    EXPECT_EQ(parsed.reasoning, "a b");
    EXPECT_EQ(parsed.content, "So:");
    for (const ToolCall& call : parsed.calls) arguments.push_back(call.arguments);
  }
  EXPECT_EQ(arguments, (std::vector<std::string>{
                           R"({"n":[1.50,"é"]})", R"({"s":"\"}"})", R"({"s":"7","n":[true,"a"]})",
                           R"({"s":"a}","n":[1,{"k":null}]})", R"x({"s":"a)","n":[1,null]})x", "{}"}));
}

TEST(OutputParser, StreamsWhatCannotBeAMarker) {
  OutputParser parser(calling_formats()[1].format,
                      ToolUse::read(parse_json(R"([{"name": "f"}])", "tools"), nullptr, true), "");
  EXPECT_EQ(parser.push("<think>One </").reasoning, "One");
  EXPECT_EQ(parser.push("b></think>Two <c").reasoning, " </b>");
  EXPECT_EQ(parser.push("ode> ").content, " <code>");
  EXPECT_EQ(parser.finish().content, " ");
}

TEST(OutputParser, GivesUpOnDeepOrEndlessCalls) {
  std::string repeated;
  for (int i = 0; i < 2000; ++i) repeated += "<call>f{s:[<p=s>";
  for (const CallingFormat& calling : calling_formats()) {
    for (const std::string& text : {repeated, "<call>f{s:" + std::string(100'000, '[')})
      EXPECT_TRUE(parse_in_chunks(calling, "", text, 4096).content == text);
  }
}

}  // namespace
}  // namespace lathe
