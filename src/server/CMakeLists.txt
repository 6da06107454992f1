file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(lathe_server STATIC)
lathe_add_sources(lathe_server ${sources})
target_link_libraries(lathe_server PUBLIC lathe_generate)

# Linking cpp-httplib and OpenSSL behind it would add about 4 ms to every start of the program, so what uses
# them is a module, which http.cpp loads from lib/.
pkg_check_modules(httplib REQUIRED IMPORTED_TARGET cpp-httplib)
add_library(lathe_http MODULE httplib/listener.cpp)
target_include_directories(lathe_http PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(lathe_http PRIVATE PkgConfig::httplib Threads::Threads)
if(httplib_VERSION VERSION_LESS 0.18)
  target_compile_definitions(lathe_http PRIVATE LATHE_HTTPLIB_BEFORE_0_18)
endif()
set_target_properties(lathe_http PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
add_dependencies(lathe_server lathe_http)
