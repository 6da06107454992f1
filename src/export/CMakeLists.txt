lathe_module(export lathe_checkpoints)
# GPTQ's panels are plain loops, for the compiler to vectorise.
set_property(SOURCE gptq.cpp PROPERTY COMPILE_OPTIONS -O3)
