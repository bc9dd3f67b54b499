cmake_minimum_required(VERSION 3.17)
project(sharded_product C)

find_package(MPI REQUIRED)
find_package(distgemm 0.1 REQUIRED)

add_executable(sharded_product sharded_product.c)
target_link_libraries(sharded_product distgemm::distgemm MPI::MPI_C)
