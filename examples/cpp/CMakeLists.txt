cmake_minimum_required(VERSION 3.22)
project(linear LANGUAGES CXX)

find_package(roundel 0.1 REQUIRED)

add_executable(linear linear.cpp)
target_link_libraries(linear PRIVATE roundel::roundel)
