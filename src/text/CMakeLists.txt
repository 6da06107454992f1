lathe_module(text lathe_core)
file(GLOB jinja_sources CONFIGURE_DEPENDS jinja/*.cpp)
target_sources(lathe_text PRIVATE ${jinja_sources})
target_link_libraries(lathe_text PRIVATE PkgConfig::pcre2 PkgConfig::utf8proc PkgConfig::sentencepiece)
lathe_tests(text lathe_text)

lathe_probe(text_probe text/probe lathe_text)
