# lathe_add_sources(TARGET FILES...) adds files that are compiled a folder at a time. Most of a small file's time
# goes into headers and their templates, and a unity build pays for those once. Names that are private to a file
# must therefore differ within its folder. A file with compile options of its own stays apart.
function(lathe_add_sources target)
  target_sources(${target} PRIVATE ${ARGN})
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${LATHE_UNITY} UNITY_BUILD_MODE GROUP)
  foreach(source ${ARGN})
    cmake_path(ABSOLUTE_PATH source)
    cmake_path(GET source PARENT_PATH folder)
    file(RELATIVE_PATH folder ${PROJECT_SOURCE_DIR} ${folder})
    string(MAKE_C_IDENTIFIER ${folder} group)
    set_source_files_properties(${source} TARGET_DIRECTORY ${target} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

# lathe_module(NAME LIBRARIES...) builds the sources in and below the current folder as lathe_NAME.
function(lathe_module name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
  add_library(lathe_${name} STATIC)
  lathe_add_sources(lathe_${name} ${sources})
  target_link_libraries(lathe_${name} PUBLIC ${ARGN})
endfunction()

# lathe_tests(NAME LIBRARIES...) builds tests/NAME/*.cpp as the program NAME_tests.
function(lathe_tests name)
  if(NOT LATHE_TESTS)
    return()
  endif()
  file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/tests/${name}/*.cpp)
  add_executable(${name}_tests EXCLUDE_FROM_ALL)
  lathe_add_sources(${name}_tests ${sources})
  target_include_directories(${name}_tests PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  # Test bodies gain nothing from optimisation and take three times as long to compile with it.
  target_compile_options(${name}_tests PRIVATE -O0)
  target_link_libraries(${name}_tests PRIVATE ${ARGN} GTest::gmock_main ${RAPIDCHECK_LIBRARY})
  set_target_properties(${name}_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  add_dependencies(tests ${name}_tests)
  add_test(NAME ${name} COMMAND ${name}_tests --gtest_brief=1)
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "RC_PARAMS=seed=1")
endfunction()

# lathe_probe(NAME FOLDER LIBRARY) builds tests/FOLDER/main.cpp as a program for the Python tests to run.
function(lathe_probe name folder library)
  if(NOT LATHE_TESTS)
    return()
  endif()
  add_executable(${name} EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/tests/${folder}/main.cpp)
  target_compile_options(${name} PRIVATE -O0)
  target_link_libraries(${name} PRIVATE ${library})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  add_dependencies(tests ${name})
endfunction()

add_custom_target(tests)
