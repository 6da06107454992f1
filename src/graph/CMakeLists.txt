lathe_module(graph lathe_backends)
