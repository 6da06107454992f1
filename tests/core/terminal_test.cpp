#include "core/os/terminal.h"

#include <gtest/gtest.h>

#include "core/progress.h"

namespace lathe {
namespace {

TEST(Terminal, OnlyControlCharactersAreSpeltOut) {
  EXPECT_EQ(escape_controls("é\u00a0\u20ac\t\n\\\xc2"), "é\u00a0\u20ac\t\n\\\xc2");
  EXPECT_EQ(escape_controls("\x1b[m\r\x7f\xc2\xc2\x9b"), "\\u001b[m\\u000d\\u007f\xc2\\u009b");
}

TEST(Terminal, TextIsCutBetweenCharacters) {
  EXPECT_EQ(cut_to_columns("a数据b", 4), "a数");
  EXPECT_EQ(cut_to_columns("a数据b", 6), "a数据b");
  EXPECT_EQ(cut_to_columns("数", 1), "");
}

TEST(Progress, FormatsFigures) {
  EXPECT_EQ(format_count(1234567), "1,234,567");
  EXPECT_EQ(format_count(-123), "-123");
  EXPECT_EQ(format_bytes(3 << 29), "1.50 GiB");
  EXPECT_EQ(format_duration(3725), "1:02:05");
}

}  // namespace
}  // namespace lathe
