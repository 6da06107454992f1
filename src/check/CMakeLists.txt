lathe_module(check lathe_train lathe_generate)
lathe_tests(check lathe_check)
