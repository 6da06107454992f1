file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(lathe_server STATIC)
lathe_add_sources(lathe_server ${sources})
target_link_libraries(lathe_server PUBLIC lathe_generate)

pkg_check_modules(httplib QUIET IMPORTED_TARGET cpp-httplib)
if(NOT httplib_FOUND)
  message(STATUS "Building without the HTTP server, so `lathe serve` will not run: install cpp-httplib.")
  return()
endif()
if(httplib_VERSION VERSION_LESS 0.18)
  set(definitions -DLATHE_HTTPLIB_BEFORE_0_18)
endif()

# Its interface changes from one minor version to the next, so the test is to compile what uses it.
if(NOT LATHE_CHECKED_HTTPLIB STREQUAL "${httplib_VERSION}")
  set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
  try_compile(httplib_fits ${CMAKE_CURRENT_BINARY_DIR}/probe ${CMAKE_CURRENT_SOURCE_DIR}/httplib/listener.cpp
              CMAKE_FLAGS -DINCLUDE_DIRECTORIES=${PROJECT_SOURCE_DIR}/src COMPILE_DEFINITIONS ${definitions}
              LINK_LIBRARIES PkgConfig::httplib OUTPUT_VARIABLE output)
  if(NOT httplib_fits)
    string(REGEX MATCH "error[^\n]*" cause "${output}")
    message(STATUS "Building without the HTTP server, so `lathe serve` will not run: it does not compile with "
                   "cpp-httplib ${httplib_VERSION} (${cause}).")
    return()
  endif()
  set(LATHE_CHECKED_HTTPLIB "${httplib_VERSION}" CACHE INTERNAL "")
endif()

# Linking cpp-httplib and OpenSSL behind it would add about 4 ms to every start of the program, so what uses
# them is a module, which http.cpp loads from lib/.
add_library(lathe_http MODULE httplib/listener.cpp)
target_include_directories(lathe_http PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(lathe_http PRIVATE ${definitions})
target_link_libraries(lathe_http PRIVATE PkgConfig::httplib Threads::Threads)
set_target_properties(lathe_http PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
add_dependencies(lathe_server lathe_http)
