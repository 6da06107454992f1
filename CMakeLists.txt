cmake_minimum_required(VERSION 3.22)
project(Lathe VERSION 0.1.0 LANGUAGES CXX)

option(LATHE_TESTS "Build the tests" ON)
option(LATHE_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

include(cmake/Settings.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Modules.cmake)
include(cmake/Cuda.cmake OPTIONAL)

# Lowest first: a folder includes only from those before it.
foreach(folder core formats text data dist ops backends graph runtime models generate train bench api server cli)
  if(EXISTS ${PROJECT_SOURCE_DIR}/src/${folder}/CMakeLists.txt)
    add_subdirectory(src/${folder})
  endif()
endforeach()

# These spend their time in the folders below them, and take half as long again to compile at -O2.
foreach(target lathe lathe_api lathe_bench lathe_models lathe_server lathe_train)
  target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O1>)
endforeach()
if(LATHE_SANITIZE)
  # Each of these files would instrument Op's variant anew. Joined and unoptimised, they take a quarter of the time.
  set_target_properties(lathe_graph lathe_runtime PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_compile_options(lathe_graph PRIVATE -O0)
  target_compile_options(lathe_runtime PRIVATE -O0)
endif()

if(PROJECT_IS_TOP_LEVEL AND NOT SKBUILD)
  include(cmake/Install.cmake)
  include(cmake/Package.cmake)
endif()
