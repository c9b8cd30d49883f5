cmake_minimum_required(VERSION 3.13)
project(consumer C CXX)
set(CMAKE_CXX_STANDARD 17)

find_package(pubsub ${WANTED} REQUIRED)
find_package(pubsub REQUIRED) # as a subproject would, a second time

add_executable(c_shared main.c)
target_link_libraries(c_shared PRIVATE pubsub::pubsub)

add_executable(c_static main.c)
target_link_libraries(c_static PRIVATE pubsub::pubsub_static)

add_executable(cpp_shared main.cpp)
target_link_libraries(cpp_shared PRIVATE pubsub::pubsub)
