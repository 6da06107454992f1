lathe_module(export lathe_checkpoints)
# Merging an adapter and GPTQ's panels are plain loops, for the compiler to vectorise.
set_property(SOURCE export.cpp gptq.cpp PROPERTY COMPILE_OPTIONS -O3)
target_compile_options(lathe_export PRIVATE $<$<CONFIG:Release>:-O1>)
