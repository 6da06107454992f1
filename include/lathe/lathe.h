#pragma once

// All of the public interface. docs/cpp.md describes it.
#include "lathe/cache.h"
#include "lathe/error.h"
#include "lathe/evaluation.h"
#include "lathe/model.h"
#include "lathe/options.h"
#include "lathe/post_training.h"
#include "lathe/training.h"
#include "lathe/version.h"
