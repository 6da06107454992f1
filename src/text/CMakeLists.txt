lathe_module(text lathe_formats)
target_link_libraries(lathe_text PRIVATE PkgConfig::pcre2 PkgConfig::utf8proc ${SENTENCEPIECE_LIBRARY})
target_include_directories(lathe_text SYSTEM PRIVATE ${SENTENCEPIECE_INCLUDE_DIR})
lathe_tests(text lathe_text)
