lathe_module(adapters lathe_models)
# Merging is plain loops, for the compiler to vectorise.
set_property(SOURCE weight_views.cpp PROPERTY COMPILE_OPTIONS -O3)
