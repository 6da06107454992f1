lathe_module(train lathe_checkpoints PkgConfig::xxhash)
lathe_tests(train lathe_train lathe_generate)
