cmake_minimum_required(VERSION 3.15)
project(parent C)

add_subdirectory("${CHECKOUT}" pubsub)

add_executable(chosen ../consumer/main.c)
target_link_libraries(chosen PRIVATE pubsub::pubsub)

add_executable(static ../consumer/main.c)
target_link_libraries(static PRIVATE pubsub::pubsub_static)
