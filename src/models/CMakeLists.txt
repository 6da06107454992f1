lathe_module(models lathe_runtime)
lathe_tests(models lathe_checkpoints)
