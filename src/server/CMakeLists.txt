file(GLOB sources CONFIGURE_DEPENDS *.cpp requests/*.cpp replies/*.cpp)
add_library(lathe_server STATIC)
lathe_add_sources(lathe_server ${sources})
# One unit, as each would spend most of its time on the same headers.
set_source_files_properties(${sources} PROPERTIES UNITY_GROUP src_server)
target_link_libraries(lathe_server PUBLIC lathe_generate)

pkg_check_modules(microhttpd QUIET IMPORTED_TARGET libmicrohttpd>=0.9.71 libbrotlidec)
if(NOT microhttpd_FOUND)
  message(STATUS "Building without the HTTP server, so `lathe serve` will not run: install libmicrohttpd and Brotli.")
  return()
endif()
find_package(ZLIB REQUIRED)

# Linking libmicrohttpd and GnuTLS behind it would slow every start of the program, so what uses them is a
# module, which http.cpp loads from lib/.
add_library(lathe_http MODULE microhttpd/listener.cpp)
target_include_directories(lathe_http PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(lathe_http PRIVATE PkgConfig::microhttpd ZLIB::ZLIB Threads::Threads)
set_target_properties(lathe_http PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
add_dependencies(lathe_server lathe_http)
