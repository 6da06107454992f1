lathe_module(generate lathe_checkpoints)
lathe_tests(generate lathe_generate)
