cmake_minimum_required(VERSION 3.19)
project(apps CXX)
set(CMAKE_CXX_STANDARD 17)

find_package(executorch REQUIRED)
add_compile_definitions(${EXECUTORCH_COMPILE_DEFINITIONS})

# ExecuTorch's folders are not SYSTEM ones here, as a generated header must build either way.
add_library(clients OBJECT main.cpp names.cpp)
target_include_directories(clients PRIVATE ${GENERATED} ${EXECUTORCH_INCLUDE_DIRS})
# Without it, ExecuTorch itself stops at a hand-made tensor that has no strides.
target_compile_definitions(clients PRIVATE NDEBUG)

add_executable(app $<TARGET_OBJECTS:clients>)
target_link_libraries(app PRIVATE ${EXECUTORCH_LIBRARIES})

set(WITHOUT_XNNPACK ${EXECUTORCH_LIBRARIES})
list(FILTER WITHOUT_XNNPACK EXCLUDE REGEX "backend_")
add_executable(app_without_xnnpack $<TARGET_OBJECTS:clients>)
target_link_libraries(app_without_xnnpack PRIVATE ${WITHOUT_XNNPACK})

add_executable(files files.cpp)
target_include_directories(files PRIVATE ${GENERATED} ${EXECUTORCH_INCLUDE_DIRS})
target_link_libraries(files PRIVATE ${EXECUTORCH_LIBRARIES})

add_executable(plain plain.cpp)
target_include_directories(plain SYSTEM PRIVATE ${EXECUTORCH_INCLUDE_DIRS})
target_link_libraries(plain PRIVATE ${EXECUTORCH_LIBRARIES})
