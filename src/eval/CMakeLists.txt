lathe_module(eval lathe_generate)
lathe_tests(eval lathe_eval)
