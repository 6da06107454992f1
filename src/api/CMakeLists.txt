lathe_module(api)
# Its users see the public headers and nothing else.
target_link_libraries(lathe_api PRIVATE lathe_train lathe_generate)
target_include_directories(lathe_api PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_compile_features(lathe_api PUBLIC cxx_std_20)
add_library(lathe::api ALIAS lathe_api)

add_executable(reward_loop EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/examples/reward_loop.cpp)
target_link_libraries(reward_loop PRIVATE lathe::api)
set_target_properties(reward_loop PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/examples)

lathe_tests(api lathe_api lathe_checkpoints)
lathe_probe(options_probe api/probe lathe_api)
if(LATHE_TESTS)
  add_dependencies(api_tests reward_loop)
endif()

add_subdirectory(${PROJECT_SOURCE_DIR}/python ${PROJECT_BINARY_DIR}/python)
