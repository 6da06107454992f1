#include "train/log/loss_curve.h"

#include <gmock/gmock.h>

#include <cmath>
#include <sstream>

namespace lathe {
namespace {

using testing::HasSubstr;
using testing::Not;

LossSeries series_of(const std::vector<double>& losses) {
  LossSeries series;
  for (size_t i = 0; i < losses.size(); ++i) series.add(10 * static_cast<int64_t>(i + 1), losses[i]);
  return series;
}

// Of the training curve's points, in pixels from the top.
std::vector<double> heights_of(const std::vector<double>& losses) {
  const std::string svg = loss_curve_svg(series_of(losses), {});
  std::istringstream points(svg.substr(svg.find("points='") + 8));
  std::vector<double> heights;
  char comma = 0;
  for (double x = 0, y = 0; points >> x >> comma >> y;) heights.push_back(y);
  return heights;
}

TEST(LossCurve, SmallLossesStayApartAndInsideThePicture) {
  for (const std::vector<double>& losses : {std::vector{5.0, 0.01, 0.003, 0.001},
                                            {3e-6, 2e-6, 1e-6},
                                            {184.0, 1.6, 0.9},
                                            {2.5, 2.4, 2.3},
                                            {2.0, 1e-3, 1e-6}}) {
    const std::vector<double> heights = heights_of(losses);
    ASSERT_EQ(heights.size(), losses.size());
    for (size_t i = 1; i < heights.size(); ++i) EXPECT_GT(heights[i] - heights[i - 1], 20) << losses[i];
  }
  for (const std::vector<double>& losses :
       {std::vector{3.0, 1e-3, 0.0}, {0.0, 0.0}, {1.0, 1.0}, {3e38, 1e-45}, {-2.0, 1e-9, 5.0}}) {
    const std::vector<double> heights = heights_of(losses);
    ASSERT_EQ(heights.size(), losses.size());
    for (const double height : heights) EXPECT_TRUE(height >= 40 && height <= 425) << height;
  }
}

TEST(LossCurve, MarksTheLowestValidationLossOrTheGivenStep) {
  const LossSeries training = series_of({3, 2, 1, 0.5}), validation = series_of({2.5, 1.25, NAN, 1.5});
  EXPECT_THAT(loss_curve_svg(training, validation), HasSubstr("best step 20, validation loss 1.25<"));
  EXPECT_THAT(loss_curve_svg(training, validation, 40), HasSubstr("best step 40, validation loss 1.5<"));
  EXPECT_THAT(loss_curve_svg(training, {}), Not(HasSubstr("best")));

  LossSeries averaged;
  for (int step = 1; step <= 10'000; ++step) averaged.add(step, step == 4321 ? 0.5 : 1);
  EXPECT_THAT(loss_curve_svg({}, averaged), HasSubstr("best step 4,321, validation loss 0.5<"));
}

}  // namespace
}  // namespace lathe
