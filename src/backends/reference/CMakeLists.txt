file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
lathe_add_sources(lathe_backends ${sources})
