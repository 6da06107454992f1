#include "support/files.h"
#include "core/os/file_set.h"

namespace lathe {
namespace {

TEST(Files, AnUncommittedWriteLeavesTheOldFileAndNothingElse) {
  const TempFolder folder;
  const Path path = folder.write("weights", "old");
  AtomicFile(path).write("new");
  EXPECT_EQ(read_file(path), "old");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path()), {}), 1);
}

TEST(FileSet, HoldsTheNamedFilesThatExistAndWritesThemBack) {
  const TempFolder folder;
  const std::string binary("a\0b", 3);
  folder.write("in/deep/a", binary);
  folder.write("in/unnamed", "b");
  const FileSet files = FileSet::read(folder / "in", {"deep/a", "absent"});
  EXPECT_THAT(files.contents, testing::ElementsAre(testing::Pair("deep/a", binary)));
  EXPECT_EQ(files.find("absent"), nullptr);
  EXPECT_EQ(files.path_of("deep/a"), folder / "in/deep/a");
  files.write(folder / "out");
  EXPECT_EQ(read_file(folder / "out/deep/a"), binary);
}

}  // namespace
}  // namespace lathe
