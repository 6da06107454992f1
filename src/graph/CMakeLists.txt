lathe_module(graph lathe_backends)
lathe_tests(graph lathe_graph)
