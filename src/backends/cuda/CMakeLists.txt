if(NOT LATHE_CUDA)
  target_sources(lathe_backends PRIVATE absent.cpp)
  return()
endif()

file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS *.cpp)
list(FILTER host_sources EXCLUDE REGEX "absent.cpp$|/vendor/[^/]*$")
if(NOT LATHE_NCCL)
  list(TRANSFORM host_sources REPLACE "/communicator.cpp$" "/communicator_absent.cpp")
endif()

# The kernels compile as one unit, because nvcc spends more time on the headers than on most of them.
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS *.cu)
list(TRANSFORM kernel_sources REPLACE "(.+)" "#include \"\\1\"  // NOLINT(bugprone-suspicious-include)\n")
string(JOIN "" all_kernels ${kernel_sources})
file(GENERATE OUTPUT kernels.cu CONTENT "${all_kernels}")

# The emulation in tests/backends links these same objects, and compiles the same kernels.
add_library(lathe_cuda_host OBJECT)
lathe_add_sources(lathe_cuda_host ${host_sources})
target_link_libraries(lathe_cuda_host PUBLIC lathe_ops lathe_dist)
target_include_directories(lathe_cuda_host SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
set_target_properties(lathe_cuda_host PROPERTIES ALL_KERNELS "${all_kernels}")

add_library(lathe_cuda STATIC ${CMAKE_CURRENT_BINARY_DIR}/kernels.cu vendor/library.cpp vendor/cublaslt.cpp)
target_link_libraries(lathe_cuda PRIVATE lathe_cuda_host CUDA::cudart_static)
set_property(SOURCE vendor/library.cpp PROPERTY COMPILE_DEFINITIONS LATHE_CUDA_LIBRARIES="${CUDAToolkit_LIBRARY_DIR}")
target_link_libraries(lathe_backends PRIVATE lathe_cuda)

if(LATHE_NCCL)
  target_include_directories(lathe_cuda_host SYSTEM PUBLIC ${NCCL_INCLUDE_DIR})
  target_sources(lathe_cuda PRIVATE vendor/nccl.cpp)
endif()

if(LATHE_CUDNN)
  target_sources(lathe_cuda PRIVATE vendor/cudnn.cpp vendor/cudnn_plan.cpp)
  target_include_directories(lathe_cuda SYSTEM PRIVATE ${CUDNN_INCLUDE_DIR} ${CUDNN_FRONTEND_INCLUDE_DIR})
  # It spends its time inside cuDNN. -O0 would build faster, but the linker keeps the first copy of each inline
  # function, and unoptimised copies from here would then slow down the other libraries.
  set_property(SOURCE vendor/cudnn_plan.cpp PROPERTY COMPILE_OPTIONS -O1 -DCUDNN_FRONTEND_SKIP_JSON_LIB)
else()
  target_sources(lathe_cuda PRIVATE vendor/cudnn_absent.cpp)
endif()
