! A program that knows nothing of distgemm. It solves A x = b by ScaLAPACK's LU, which calls PDGEMM on parts of one
! array. With an argument, it first passes PDGEMM a submatrix that is out of bounds.
program solver
  implicit none
  integer, parameter :: n = 23, nb = 5
  integer :: context, rank, ranks, rows, columns, row, column, i, j, info, desca(9), descb(9), pivots(n + nb)
  double precision :: a(n, n), b(n), x

  call blacs_pinfo(rank, ranks)
  call blacs_get(-1, 0, context)
  call blacs_gridinit(context, "C", 1, ranks)
  call blacs_gridinfo(context, rows, columns, row, column)
  call descinit(desca, n, n, nb, nb, 0, 0, context, n, info)
  call descinit(descb, n, 1, nb, nb, 0, 0, context, n, info)
  do i = 1, n
    do j = 1, n
      call pdelset(a, i, j, desca, element(i, j))
    end do
    call pdelset(b, i, 1, descb, sum([(element(i, j)*j, j=1, n)]))
  end do

  if (command_argument_count() > 0) &
    call pdgemm("N", "N", n, n, n, 1d0, a, 1, 1, desca, a, 2, 1, desca, 0d0, a, 1, 1, desca)
  call pdgesv(n, 1, a, 1, 1, desca, pivots, b, 1, 1, descb, info)
  do i = 1, n
    call pdelget("A", " ", x, b, i, 1, descb)
    if (info /= 0 .or. .not. abs(x - i) < 1d-9) error stop "the solution is wrong"
  end do
  if (rank == 0) print '(a)', "solved"
  call blacs_exit(0)

contains

  double precision function element(i, j)
    integer, intent(in) :: i, j
    element = sin(dble(i*i + 3*i*j + j))
  end function

end program
