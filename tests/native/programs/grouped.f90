! The module's grouped procedures: the squares of a 1 x 1 and a 2 x 2 block, and then three times those.
program grouped
  use, intrinsic :: iso_c_binding
  use distgemm
  implicit none
  type(distgemm_context) :: context
  type(distgemm_plan) :: plan
  type(distgemm_grouped_desc) :: desc
  integer(c_int64_t), target :: sides(2) = [1, 2]
  real(c_float) :: blocks(5) = [3, 1, 2, 3, 4], squares(5)

  desc = distgemm_grouped_desc(dtype=DISTGEMM_FLOAT32, count=2, m=c_loc(sides), n=c_loc(sides), k=c_loc(sides))
  call check(distgemm_context_create(DISTGEMM_NO_COMM, distgemm_config(backend=DISTGEMM_BACKEND_CPU), context))
  call check(distgemm_grouped_gemm(context, desc, blocks, blocks, squares))
  call check(distgemm_grouped_plan_create(context, desc, blocks, blocks, squares, plan))
  call check(distgemm_plan_execute(plan, blocks, blocks, squares, beta=(2d0, 0d0)))
  call check(distgemm_context_destroy(context))
  print '(5(i0, :, " "))', nint(squares)

contains

  subroutine check(status)
    integer, intent(in) :: status
    if (status /= DISTGEMM_SUCCESS) error stop distgemm_last_error()
  end subroutine

end program
