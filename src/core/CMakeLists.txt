lathe_module(core fmt::fmt nlohmann_json::nlohmann_json Threads::Threads PkgConfig::xxhash ${CMAKE_DL_LIBS})
target_include_directories(lathe_core PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
set_source_files_properties(version.cpp PROPERTIES COMPILE_DEFINITIONS LATHE_VERSION="${PROJECT_VERSION}")
lathe_tests(core lathe_core)
