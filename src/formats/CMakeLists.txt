pkg_check_modules(compression REQUIRED IMPORTED_TARGET zlib libzstd)
lathe_module(formats lathe_quant PkgConfig::compression)
lathe_tests(formats lathe_formats)
