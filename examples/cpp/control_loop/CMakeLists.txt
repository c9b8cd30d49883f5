# cmake -S examples/cpp/control_loop -B build/control_loop && cmake --build build/control_loop
cmake_minimum_required(VERSION 3.15)
project(control_loop CXX)

# A project of your own would give GIT_REPOSITORY and GIT_TAG in place of SOURCE_DIR.
include(FetchContent)
FetchContent_Declare(pubsub SOURCE_DIR "${CMAKE_CURRENT_LIST_DIR}/../../..")
FetchContent_MakeAvailable(pubsub)

find_package(Threads REQUIRED)

add_executable(control_loop main.cpp)
target_compile_features(control_loop PRIVATE cxx_std_17)
target_compile_options(control_loop PRIVATE -fno-exceptions -fno-rtti)
target_link_libraries(control_loop PRIVATE pubsub::pubsub Threads::Threads)
