lathe_module(adapters lathe_models)
# Merging is plain loops, for the compiler to vectorise.
set_property(SOURCE merge.cpp PROPERTY COMPILE_OPTIONS -O3)
