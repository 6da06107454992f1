lathe_module(models lathe_runtime lathe_data)
lathe_tests(models lathe_models)
# Merging an adapter and GPTQ's panels are plain loops, for the compiler to vectorise.
set_property(SOURCE export.cpp gptq.cpp PROPERTY COMPILE_OPTIONS -O3)
