lathe_module(ops lathe_dist)
