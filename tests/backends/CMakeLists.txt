# The suite runs on whichever backends its program is linked to.
file(GLOB suite CONFIGURE_DEPENDS *.cpp)
list(FILTER suite EXCLUDE REGEX "/devices_test.cpp$")
add_library(lathe_backend_suite OBJECT EXCLUDE_FROM_ALL)
lathe_add_sources(lathe_backend_suite ${suite})
target_include_directories(lathe_backend_suite PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_compile_options(lathe_backend_suite PRIVATE -O0)
target_link_libraries(lathe_backend_suite PUBLIC lathe_runtime GTest::gmock_main
                      INTERFACE $<TARGET_OBJECTS:lathe_simd_sixteen_lanes>)

file(GLOB cpu_tests CONFIGURE_DEPENDS cpu/*.cpp)
if(NOT LATHE_ONEDNN)
  list(FILTER cpu_tests EXCLUDE REGEX "/onednn_test.cpp$")
endif()
add_executable(backends_tests EXCLUDE_FROM_ALL)
lathe_add_sources(backends_tests devices_test.cpp ${cpu_tests})
target_compile_options(backends_tests PRIVATE -O0)
target_link_libraries(backends_tests PRIVATE lathe_backend_suite)
set_target_properties(backends_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
add_dependencies(tests backends_tests)
# In halves, because the reference backend keeps only one core busy.
foreach(half 0 1)
  add_test(NAME backends_${half} COMMAND backends_tests --gtest_brief=1)
  set_tests_properties(backends_${half} PROPERTIES ENVIRONMENT "GTEST_TOTAL_SHARDS=2;GTEST_SHARD_INDEX=${half}")
endforeach()

lathe_probe(fp8_probe backends/fp8_probe lathe_backends)

if(LATHE_CUDA AND NOT LATHE_SANITIZE)
  add_subdirectory(emulated_cuda)
endif()
