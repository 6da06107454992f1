pkg_check_modules(nettle REQUIRED IMPORTED_TARGET nettle)
lathe_module(hub lathe_formats PkgConfig::nettle ${YAML_CPP_LIBRARIES})
# Only libcurl's headers: http.cpp loads the library when it is first needed.
target_include_directories(lathe_hub SYSTEM PRIVATE ${CURL_INCLUDE_DIRS})
lathe_tests(hub lathe_hub)
