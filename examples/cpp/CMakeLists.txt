cmake_minimum_required(VERSION 3.21)
project(example LANGUAGES CXX)

if(HEADWISE_SOURCE)
  add_subdirectory(${HEADWISE_SOURCE} headwise)
else()
  find_package(headwise REQUIRED)
endif()

add_executable(example main.cpp)
target_link_libraries(example PRIVATE headwise::headwise)

add_executable(train train.cpp)
target_link_libraries(train PRIVATE headwise::headwise)
