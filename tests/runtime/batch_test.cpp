#include "runtime/batch.h"

#include <gmock/gmock.h>

#include "data/examples/packing.h"

namespace lathe {
namespace {

using testing::ElementsAre;

TEST(Batch, PositionsRestartAndNoTargetCrossesABoundary) {
  Batch batch;
  batch.add({{10, 11, 12, 13, 14}, {false, false, true, true, false}}, 1);
  batch.add(fully_trained(std::vector{20, 21, 22}), 2);
  EXPECT_THAT(batch.ids, ElementsAre(10, 11, 12, 20, 21));
  EXPECT_THAT(batch.positions, ElementsAre(0, 1, 2, 0, 1));
  EXPECT_THAT(batch.offsets, ElementsAre(0, 3, 5));
  EXPECT_THAT(batch.scored_rows, ElementsAre(1, 2, 3, 4));
  EXPECT_THAT(batch.targets, ElementsAre(12, 13, 21, 22));
}

}  // namespace
}  // namespace lathe
