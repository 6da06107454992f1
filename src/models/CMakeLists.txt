lathe_module(models lathe_runtime lathe_data)
lathe_tests(models lathe_models)
# Merging an adapter is a plain loop, for the compiler to vectorise.
set_property(SOURCE export.cpp PROPERTY COMPILE_OPTIONS -O3)
