#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>

#include "support/temporary_folder.h"

namespace lathe {

using TempFolder = TemporaryFolder;

// Matches a callable that throws InputError with every one of `parts` in its message.
template <class... Parts>
auto refuses_with(const Parts&... parts) {
  return testing::ThrowsMessage<InputError>(testing::AllOf(testing::HasSubstr(parts)...));
}

}  // namespace lathe
