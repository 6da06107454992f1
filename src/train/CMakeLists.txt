lathe_module(train lathe_eval PkgConfig::xxhash)
lathe_tests(train lathe_train lathe_generate)
