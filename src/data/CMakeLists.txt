find_library(CSV_LIBRARY csv REQUIRED)
lathe_module(data lathe_chat ${CSV_LIBRARY})
lathe_tests(data lathe_data)
