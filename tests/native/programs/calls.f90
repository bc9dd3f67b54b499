! Every procedure of the module, with and without its optional arguments.
program calls
  use, intrinsic :: iso_c_binding
  use distgemm
  implicit none
  type(distgemm_context) :: context
  type(distgemm_plan) :: plan
  type(distgemm_desc) :: desc
  real(c_float) :: a(5, 4, 2), b(4, 3), c(2, 3, 2), d(2, 3, 2)
  real(c_float), target :: bias(3) = [100, 200, 300]
  integer(c_int64_t) :: backend
  character(:), allocatable :: text
  integer :: i

  if (distgemm_last_error() /= "") error stop "a message before any error"
  a = reshape([(real(i), i=1, 40)], shape(a))
  b = reshape([(real(7 - i), i=1, 12)], shape(b))
  c = reshape([(real(i*i), i=1, 12)], shape(c))
  call check(distgemm_context_create(DISTGEMM_NO_COMM, distgemm_config(backend=DISTGEMM_BACKEND_CPU), context))
  call check(distgemm_context_info(context, backend))
  if (backend /= DISTGEMM_BACKEND_CPU) error stop "the back end"

  ! Rows 2 and 3 of each A, by an element that stands for the rest of the array.
  desc = distgemm_desc(dtype=DISTGEMM_FLOAT32, m=2, n=3, k=4, batch_count=2, lda=5, b_stride=0)
  desc%bias = distgemm_vector(c_loc(bias), 3, DISTGEMM_FLOAT32)
  call check(distgemm_gemm(context, desc, a(2, 1, 1), b, d=d))
  call expect(1., 0.)
  call check(distgemm_plan_create(context, desc, a(2, 1, 1), b, c, d, plan))
  call check(distgemm_plan_execute(plan, a(2, 1, 1), b, c, d, alpha=(2d0, 0d0), beta=(-3d0, 0d0), stream=0_c_intptr_t))
  call check(distgemm_synchronize(context))
  call expect(2., -3.)
  call check(distgemm_plan_explain(plan, text))
  if (index(text, "cpu back end") == 0) error stop text

  if (distgemm_plan_execute(plan, a, b, c, d, stream=5_c_intptr_t) /= DISTGEMM_ERROR_ARGUMENT) error stop "a stream"
  if (distgemm_gemm(context, distgemm_desc(dtype=1, m=1, n=1), a, b, c) /= DISTGEMM_ERROR_ARGUMENT) error stop "no k"
  print '(a)', distgemm_last_error()
  call check(distgemm_plan_destroy(plan))
  call check(distgemm_context_destroy(context))

contains

  subroutine check(status)
    integer, intent(in) :: status
    if (status /= DISTGEMM_SUCCESS) error stop distgemm_last_error()
  end subroutine

  subroutine expect(alpha, beta)
    real, intent(in) :: alpha, beta
    integer :: j
    do j = 1, 2
      if (any(abs(d(:, :, j) - alpha*matmul(a(2:3, :, j), b) - beta*c(:, :, j) - spread(bias, 1, 2)) > 0)) &
        error stop "D"
    end do
  end subroutine

end program
