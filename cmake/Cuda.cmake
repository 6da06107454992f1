# Finds what the CUDA backend needs, and leaves LATHE_CUDA true or false.
include(${CMAKE_CURRENT_LIST_DIR}/Nvcc.cmake)

set(LATHE_CUDA AUTO CACHE STRING "Build the CUDA backend: ON, OFF, or AUTO for wherever it can be built")
include(CMakeDependentOption)
cmake_dependent_option(LATHE_LOCAL_GPU "Compile for this machine's GPUs only, if it has any" ON "NOT SKBUILD" OFF)
string(TOUPPER "${LATHE_CUDA}" cuda_wanted)

set(cuda_fault "")
if(NOT cuda_wanted)
  set(cuda_fault "LATHE_CUDA is off")
elseif(cuda_wanted STREQUAL AUTO AND LATHE_SANITIZE)
  set(cuda_fault "LATHE_SANITIZE is on")
else()
  lathe_choose_nvcc(cuda_fault)
endif()
if(NOT cuda_fault)
  lathe_choose_architectures()
  enable_language(CUDA)
  find_package(CUDAToolkit QUIET)
  find_file(cublas_header cublasLt.h HINTS ${CUDAToolkit_INCLUDE_DIRS} NO_SYSTEM_ENVIRONMENT_PATH NO_CACHE)
  if(NOT TARGET CUDA::cudart_static OR NOT cublas_header)
    set(cuda_fault "the toolkit of ${CMAKE_CUDA_COMPILER} lacks the CUDA runtime or the headers of cuBLAS")
  endif()
endif()
if(cuda_fault)
  if(cuda_wanted AND NOT cuda_wanted STREQUAL AUTO)
    message(FATAL_ERROR "LATHE_CUDA is on, but ${cuda_fault}.")
  endif()
  message(STATUS "Building without the CUDA backend: ${cuda_fault}.")
  set(LATHE_CUDA OFF)
  return()
endif()
set(LATHE_CUDA ON)
message(STATUS "Building with CUDA ${CUDAToolkit_VERSION} for the architectures ${CMAKE_CUDA_ARCHITECTURES}.")

if(CMAKE_CUDA_ARCHITECTURES MATCHES ";|^all")
  add_compile_options($<$<COMPILE_LANGUAGE:CUDA>:--threads=0>)  # the architectures side by side
endif()
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_EXTENSIONS OFF)
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)  # which CMake before 3.25.2 does not know
add_compile_options($<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)  # kernels call those of src/ops
set(CMAKE_CUDA_FLAGS_RELEASE "-O1")  # for the host code that starts kernels; theirs is always optimised
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
if(CCACHE)
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CCACHE})
endif()

# NVIDIA publishes cudnn-frontend's headers in a Python wheel. Any platform's wheel has the same ones.
function(lathe_fetch_cudnn_frontend folder)
  find_package(Python3 COMPONENTS Interpreter QUIET)
  file(WRITE ${folder}/requirements.txt "nvidia-cudnn-frontend==1.18.0 "
       "--hash=sha256:382ea063b92cbfd5b442cb75ff8422932d78276aecf139e46713ed1ad3d07af4\n")
  execute_process(
    COMMAND ${Python3_EXECUTABLE} -m pip download --quiet --disable-pip-version-check --no-deps --only-binary :all:
            --python-version 3.11 --platform manylinux_2_28_x86_64 -r requirements.txt
    WORKING_DIRECTORY ${folder} ERROR_QUIET)
  file(GLOB wheel ${folder}/*.whl)
  if(wheel)
    file(ARCHIVE_EXTRACT INPUT ${wheel} DESTINATION ${folder} PATTERNS include/*)
  endif()
endfunction()

find_path(CUDNN_INCLUDE_DIR cudnn.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ENV CUDNN_HOME PATH_SUFFIXES include)
find_file(cudnn_header cudnn_version.h HINTS ${CUDNN_INCLUDE_DIR} NO_CACHE)
lathe_header_version(cudnn_version ${cudnn_header} CUDNN_MAJOR CUDNN_MINOR)
set(cudnn_fault "")
if(NOT CUDNN_INCLUDE_DIR OR cudnn_version VERSION_LESS 9.6)
  set(cudnn_fault "install version 9.6 or later, or set CUDNN_INCLUDE_DIR")
else()
  set(fetched ${PROJECT_BINARY_DIR}/cudnn-frontend)
  if(NOT CUDNN_FRONTEND_INCLUDE_DIR AND NOT EXISTS ${fetched}/include/cudnn_frontend.h)
    lathe_fetch_cudnn_frontend(${fetched})
  endif()
  find_path(CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend.h PATHS ${fetched}/include NO_DEFAULT_PATH)
  if(NOT CUDNN_FRONTEND_INCLUDE_DIR)
    set(cudnn_fault "pip could not fetch cudnn-frontend. Install pip, or set CUDNN_FRONTEND_INCLUDE_DIR")
  endif()
endif()
set(LATHE_CUDNN ON)
if(cudnn_fault)
  message(STATUS "Building without cuDNN, so attention on a GPU may be slower: ${cudnn_fault}.")
  set(LATHE_CUDNN OFF)
endif()

find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ENV NCCL_HOME PATH_SUFFIXES include)
lathe_header_version(nccl_version ${NCCL_INCLUDE_DIR}/nccl.h NCCL_MAJOR NCCL_MINOR)
set(LATHE_NCCL ON)
if(nccl_version VERSION_LESS 2.14)  # the first whose calls need not block
  message(STATUS "Building without NCCL, so training takes one GPU only: install version 2.14 or later, or set "
                 "NCCL_INCLUDE_DIR.")
  set(LATHE_NCCL OFF)
endif()
