! The overlap matrix S = psi^H psi of a plane-wave code, on each of two pools of ranks.
! A rank has some rows of its pool's psi, and gets all of S.
!
!     mpifort overlap_matrix.f90 $(pkg-config --cflags --libs distgemm-fortran) && mpirun -n 4 ./a.out
program overlap_matrix
  use, intrinsic :: iso_fortran_env, only: error_unit, int64, real64
  use mpi_f08
  use distgemm
  implicit none

  integer, parameter :: waves = 1009, bands = 23
  type(MPI_Comm) :: pool
  type(distgemm_context) :: context
  type(distgemm_desc) :: desc
  complex(real64), allocatable :: whole(:, :), psi(:, :), s(:, :)
  integer(int64) :: part(3)
  integer :: rank, ranks, colour, rows, last, g, band

  call MPI_Init()
  call MPI_Comm_rank(MPI_COMM_WORLD, rank)
  colour = mod(rank, 2)
  call MPI_Comm_split(MPI_COMM_WORLD, colour, rank, pool)
  call MPI_Comm_rank(pool, rank)
  call MPI_Comm_size(pool, ranks)
  call check(distgemm_context_create(pool%MPI_VAL, context=context))

  desc = distgemm_desc(dtype=DISTGEMM_COMPLEX128, m=bands, n=bands, k=waves, trans_a=DISTGEMM_OP_C)
  desc%a_layout = distgemm_layout(kind=DISTGEMM_SHARDED, axis=DISTGEMM_AXIS_K)
  desc%b_layout = desc%a_layout

  call check(distgemm_local_shape(context, desc, DISTGEMM_OPERAND_A, part))
  rows = int(part(2))
  call MPI_Scan(rows, last, 1, MPI_INTEGER, MPI_SUM, pool)
  allocate (whole(waves, bands), psi(rows, bands), s(bands, bands))
  do concurrent(g=1:waves, band=1:bands)
    whole(g, band) = cmplx(mod(g*band + colour, 29) - 14, mod(3*g + band, 11) - 5, real64)
  end do
  psi(:, :) = whole(last - rows + 1:last, :)

  call check(distgemm_gemm(context, desc, psi, psi, s))

  if (.not. all(abs(s - matmul(conjg(transpose(whole)), whole)) < 1e-6_real64)) call fail("the result is wrong")
  if (rank == 0) print '(a, i0, a, i0, a)', "S is right in pool ", colour, ", on ", ranks, " ranks"

  call check(distgemm_context_destroy(context))
  call MPI_Comm_free(pool)
  call MPI_Finalize()

contains

  subroutine check(status)
    integer, intent(in) :: status
    if (status /= DISTGEMM_SUCCESS) call fail(distgemm_last_error())
  end subroutine

  subroutine fail(message)
    character(*), intent(in) :: message
    write (error_unit, '(a)') message
    call MPI_Abort(MPI_COMM_WORLD, 1)
  end subroutine

end program
