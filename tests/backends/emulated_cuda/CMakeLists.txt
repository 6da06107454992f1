# The CUDA backend for a machine without a GPU: its host code as it is, its kernels compiled as C++, and this
# folder in place of NVIDIA's libraries. Being object files, they are linked in preference to lathe_cuda's.
file(GENERATE OUTPUT kernels.cpp CONTENT "$<TARGET_PROPERTY:lathe_cuda_host,ALL_KERNELS>")
set(kernels ${CMAKE_CURRENT_BINARY_DIR}/kernels.cpp)

add_library(lathe_emulated_cuda OBJECT EXCLUDE_FROM_ALL ${kernels} cublaslt.cpp cudnn_plan.cpp instructions.cpp
                                                        runtime.cpp threads.cpp)
target_include_directories(lathe_emulated_cuda BEFORE PRIVATE include ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(lathe_emulated_cuda PUBLIC lathe_cuda_host INTERFACE $<TARGET_OBJECTS:lathe_cuda_host>)
target_compile_options(lathe_emulated_cuda PRIVATE -fno-strict-aliasing)
# A misaligned vector access is a fault on a GPU, so it is one here.
set_property(SOURCE ${kernels} PROPERTY COMPILE_OPTIONS -O1 -Wno-unknown-pragmas -fsanitize=alignment
                                        -fsanitize-undefined-trap-on-error)

add_executable(emulated_cuda_tests EXCLUDE_FROM_ALL host_test.cpp self_check_test.cpp)
if(LATHE_NCCL)
  target_sources(lathe_emulated_cuda PRIVATE nccl.cpp)
  target_sources(emulated_cuda_tests PRIVATE ranks_test.cpp)
endif()
target_link_libraries(emulated_cuda_tests PRIVATE lathe_emulated_cuda lathe_backend_suite lathe_check)
target_compile_options(emulated_cuda_tests PRIVATE -O0)
set_target_properties(emulated_cuda_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
add_dependencies(tests emulated_cuda_tests)
add_test(NAME emulated_cuda COMMAND emulated_cuda_tests --gtest_brief=1 --gtest_filter=*cuda*:Cuda*)
set_tests_properties(emulated_cuda PROPERTIES COST 100)  # the longest, so it starts first
# mold would take parts of lathe_cuda too, and then find their symbols defined twice.
target_link_options(emulated_cuda_tests PRIVATE -fuse-ld=bfd)
