file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_executable(lathe)
lathe_add_sources(lathe ${sources})
target_link_libraries(lathe PRIVATE lathe_bench lathe_check lathe_eval lathe_export lathe_server CLI11::CLI11
                      ${YAML_CPP_LIBRARIES} PkgConfig::libedit)
set_target_properties(lathe PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

if(LATHE_TESTS AND TARGET lathe_http)
  add_subdirectory(${PROJECT_SOURCE_DIR}/tests/races races EXCLUDE_FROM_ALL)
endif()
