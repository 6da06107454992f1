cmake_minimum_required(VERSION 3.22)
project(Lathe VERSION 0.1.0 LANGUAGES CXX)

option(LATHE_TESTS "Build the tests" ON)
option(LATHE_UNITY "Compile the sources of each folder as one unit" ON)
option(LATHE_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

include(cmake/Settings.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Modules.cmake)
include(cmake/Cuda.cmake OPTIONAL)

# Lowest first: a folder includes only from those before it.
foreach(folder core quant formats hub text chat data dist ops backends graph runtime models adapters checkpoints
               export generate eval train bench check api server cli)
  add_subdirectory(src/${folder})
endforeach()

# These spend their time in the folders below them, and take half as long again to compile at -O2.
foreach(target lathe lathe_adapters lathe_api lathe_bench lathe_check lathe_checkpoints lathe_export lathe_hub
               lathe_models lathe_server lathe_train)
  target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O1>)
endforeach()

if(PROJECT_IS_TOP_LEVEL AND NOT SKBUILD)
  include(cmake/Install.cmake)
  include(cmake/Package.cmake)
endif()
