pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)
lathe_module(train lathe_checkpoints PkgConfig::xxhash)
lathe_tests(train lathe_train lathe_generate)
