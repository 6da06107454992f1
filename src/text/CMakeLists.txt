lathe_module(text lathe_formats)
target_link_libraries(lathe_text PRIVATE PkgConfig::pcre2 PkgConfig::utf8proc PkgConfig::sentencepiece)
lathe_tests(text lathe_text)
