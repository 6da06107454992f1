#include <gmock/gmock.h>

#include <cmath>

#include "core/json.h"
#include "support/files.h"
#include "train/log/loss_curve.h"
#include "train/log/run_log.h"

namespace lathe {
namespace {

using testing::HasSubstr;

TEST(RunLog, AResumedRunKeepsTheRowsUpToItsPosition) {
  const std::string first = "{\"step\":0,\"val_loss\":3.0}\n{\"step\":1,\"loss\":null}\n";
  const std::string validation = "{\"step\":1,\"val_loss\":2.0}\n";
  const std::pair<LogPosition, std::string> cases[] = {
      {{}, ""}, {{1, false}, first}, {{1, true}, first + validation}};
  for (const auto& [keep, kept] : cases) {
    const TempFolder out;
    out.write("metrics.jsonl", first + validation + "{\"step\":2,\"loss\":1.0}\n{\"step\":1,\"lo");
    RunLog log(out.path(), {}, keep);
    log.write({{"step", 2}, {"loss", std::nan("")}});
    EXPECT_EQ(read_file(out / "metrics.jsonl"), kept + "{\"step\":2,\"loss\":null}\n");
    log.draw_curve();
    const std::string curve = read_file(out / "loss.svg");
    EXPECT_THAT(curve, testing::Not(testing::ContainsRegex("nan|inf")));
    EXPECT_EQ(curve.find("validation loss") != curve.npos, !kept.empty());
  }
}

TEST(RunLog, RunsThatShareATensorBoardFolderReplaceOnlyTheirOwnEvents) {
  const TempFolder folder;
  for (const char* out : {"a", "b", "a"}) RunLog(folder / out, folder / "board", {}).write({{"step", 1}});
  int in_use = 0;
  for (const auto& file : std::filesystem::directory_iterator(folder / "board"))
    in_use += file.file_size() > 0;
  EXPECT_EQ(in_use, 2);
}

TEST(LossCurve, AMillionStepsAreThinnedToTheirMeans) {
  LossSeries series;
  for (int step = 1; step <= 1'000'000; ++step) series.add(step, 5 - step * 4e-6);
  EXPECT_GE(series.points().size(), 1000);
  for (const LossSeries::Point& point : series.points()) ASSERT_NEAR(point.loss, 5 - point.step * 4e-6, 1e-9);
  const std::string svg = loss_curve_svg(series, {});
  EXPECT_LT(svg.size(), 40'000);
  EXPECT_THAT(svg, HasSubstr(">800,000<"));
}

}  // namespace
}  // namespace lathe
