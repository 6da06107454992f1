# The program and the tests of threads again, under ThreadSanitizer, in BUILD/tsan. Only the code whose data
# threads share is compiled again. The linker takes the rest, such as the kernels, from the ordinary libraries.
set(CMAKE_EXPORT_COMPILE_COMMANDS OFF)  # or these sources would be linted twice
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tsan)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tsan/lib)
add_compile_options(-fsanitize=thread -O0 -g1)
add_link_options(-fsanitize=thread)

# Whole folders, because the libraries hold an object for each folder.
set(patterns core/*.cpp core/*/*.cpp formats/*.cpp text/*.cpp text/jinja/*.cpp text/jinja/builtins/*.cpp
             text/tokenizer/*.cpp text/tokenizer/*/*.cpp chat/*.cpp data/*/*.cpp generate/*.cpp generate/*/*.cpp
             server/*.cpp server/requests/*.cpp server/replies/*.cpp)
list(TRANSFORM patterns PREPEND ${PROJECT_SOURCE_DIR}/src/)
file(GLOB sources CONFIGURE_DEPENDS ${patterns})
list(FILTER sources EXCLUDE REGEX "/version.cpp$")
add_library(tsan_objects OBJECT)
lathe_add_sources(tsan_objects ${sources})
target_link_libraries(tsan_objects PUBLIC lathe_server)

pkg_check_modules(microhttpd REQUIRED QUIET IMPORTED_TARGET libmicrohttpd libbrotlidec)
find_package(ZLIB REQUIRED)
add_library(tsan_http MODULE ${PROJECT_SOURCE_DIR}/src/server/microhttpd/listener.cpp)
target_include_directories(tsan_http PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(tsan_http PRIVATE PkgConfig::microhttpd ZLIB::ZLIB)
set_target_properties(tsan_http PROPERTIES OUTPUT_NAME lathe_http)

# Of the copies of an inline function, the linker keeps the first, so the checked objects come first.
get_target_property(libraries lathe LINK_LIBRARIES)
add_executable(tsan_lathe $<TARGET_OBJECTS:tsan_objects> $<TARGET_OBJECTS:lathe>)
target_link_libraries(tsan_lathe PRIVATE ${libraries})
set_target_properties(tsan_lathe PROPERTIES OUTPUT_NAME lathe)

add_executable(tsan_tests ${PROJECT_SOURCE_DIR}/tests/core/threads_test.cpp
               ${PROJECT_SOURCE_DIR}/tests/data/streaming_test.cpp
               ${PROJECT_SOURCE_DIR}/tests/backends/cpu/work_stealing_test.cpp
               ${PROJECT_SOURCE_DIR}/src/backends/cpu/stages.cpp ${PROJECT_SOURCE_DIR}/src/backends/cpu/work_stealing.cpp)
# The CPU backend's object holds those two as well, and the checked copies win.
target_link_options(tsan_tests PRIVATE LINKER:--allow-multiple-definition)
target_include_directories(tsan_tests PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(tsan_tests PRIVATE tsan_objects GTest::gmock_main ${RAPIDCHECK_LIBRARY})

add_custom_target(tsan)
add_dependencies(tsan tsan_http tsan_lathe tsan_tests)
