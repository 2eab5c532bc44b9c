cmake_minimum_required(VERSION 3.16)
project(ShiplapExample C)

find_package(Shiplap REQUIRED)
add_executable(example main.c)
target_link_libraries(example PRIVATE Shiplap::runtime)
add_executable(train train.c)
target_link_libraries(train PRIVATE Shiplap::runtime)
