# Builds the examples against an installed Lathe.
cmake_minimum_required(VERSION 3.22)
project(LatheExamples LANGUAGES CXX)
find_package(Lathe 0.1 REQUIRED)

foreach(example tune reward_loop)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE lathe::api)
endforeach()
