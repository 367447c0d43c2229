# docs/cpp.md has the commands. The header, chat.h, is in the build folder, where export.py put it.
cmake_minimum_required(VERSION 3.19)
project(chat CXX)

find_package(executorch REQUIRED)

add_executable(chat chat.cpp)
target_compile_features(chat PRIVATE cxx_std_17)
target_compile_definitions(chat PRIVATE ${EXECUTORCH_COMPILE_DEFINITIONS})
target_include_directories(chat PRIVATE ${CMAKE_BINARY_DIR} ${EXECUTORCH_INCLUDE_DIRS})
target_link_libraries(chat PRIVATE ${EXECUTORCH_LIBRARIES})
