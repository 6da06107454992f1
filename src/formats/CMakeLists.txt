pkg_check_modules(compression REQUIRED IMPORTED_TARGET zlib libzstd)
lathe_module(formats lathe_quant PkgConfig::compression)
target_include_directories(lathe_formats SYSTEM PUBLIC ${PROTOZERO_INCLUDE_DIR})
lathe_tests(formats lathe_formats)
