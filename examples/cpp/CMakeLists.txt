cmake_minimum_required(VERSION 3.21)
project(train LANGUAGES CXX)

find_package(paceline REQUIRED) # Or add_subdirectory() with a checkout.
add_executable(train train.cpp)
target_link_libraries(train PRIVATE paceline::paceline)
