cmake_minimum_required(VERSION 3.17)
project(overlap_matrix Fortran)

find_package(MPI REQUIRED)
find_package(distgemm 0.1 REQUIRED COMPONENTS fortran)

add_executable(overlap_matrix overlap_matrix.f90)
target_link_libraries(overlap_matrix distgemm::fortran MPI::MPI_Fortran)
