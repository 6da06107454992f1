#include "core/os/shared_library.h"

#include "support/files.h"

namespace lathe {
namespace {

TEST(SharedLibrary, TheFirstFileThatLoadsIsTaken) {
  const SharedLibrary library({"liblathe_absent.so", "libm.so.6", "liblathe_absent_too.so"});
  ASSERT_TRUE(library.is_loaded());
  EXPECT_EQ(library.require<double(double)>("sqrt")(9), 3);
  EXPECT_EQ(library.find<void()>("absent"), nullptr);
  EXPECT_THAT([&] { library.require<void()>("absent"); }, refuses_with("libm.so.6", "absent"));
}

TEST(SharedLibrary, OneThatDidNotLoadHasNoFunctions) {
  const SharedLibrary library({"liblathe_absent.so"});
  EXPECT_FALSE(library.is_loaded());
  EXPECT_THAT(library.failure(), testing::HasSubstr("liblathe_absent.so"));
  EXPECT_EQ(library.find<void()>("malloc"), nullptr);
}

}  // namespace
}  // namespace lathe
