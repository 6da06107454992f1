lathe_module(runtime lathe_graph lathe_data)
lathe_tests(runtime lathe_checkpoints)
