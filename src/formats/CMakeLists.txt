pkg_check_modules(nettle REQUIRED IMPORTED_TARGET nettle)
pkg_check_modules(compression REQUIRED IMPORTED_TARGET zlib libzstd)
lathe_module(formats lathe_core PkgConfig::nettle PkgConfig::compression ${CMAKE_DL_LIBS})
# Only libcurl's headers: http.cpp loads the library when it is first needed.
target_include_directories(lathe_formats SYSTEM PRIVATE ${CURL_INCLUDE_DIRS})
lathe_tests(formats lathe_formats)
