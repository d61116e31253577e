# Builds against an installed thinly. See docs/cpp.md.
cmake_minimum_required(VERSION 3.25)
project(thinly_example LANGUAGES CXX)

find_package(thinly REQUIRED)

add_executable(products products.cpp)
target_link_libraries(products PRIVATE thinly::thinly)

# The kernels are in the library, so this needs the CUDA runtime but not nvcc.
if(thinly_CUDA)
  target_sources(products PRIVATE cuda_machine.cpp)
  target_link_libraries(products PRIVATE CUDA::cudart_static)
else()
  target_sources(products PRIVATE cuda_absent.cpp)
endif()
