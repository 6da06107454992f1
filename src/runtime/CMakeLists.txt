lathe_module(runtime lathe_graph lathe_backends lathe_packing)
lathe_tests(runtime lathe_models)
