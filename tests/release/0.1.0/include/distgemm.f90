! distgemm from Fortran. distgemm.h describes each type and procedure; they differ from C's only in these ways:
! matrices are column-major by default, a communicator is passed as it is (comm%MPI_VAL with mpi_f08), and what may be
! NULL in C is optional. Ranks, offsets and the starts of boxes count from 0.
module distgemm
  use, intrinsic :: iso_c_binding
  implicit none
  private

  integer(c_int64_t), parameter, public :: DISTGEMM_UNSET = -huge(0_c_int64_t)
  integer(c_int), parameter, public :: DISTGEMM_SUCCESS = 0
  integer(c_int), parameter, public :: DISTGEMM_ERROR_ARGUMENT = 1
  integer(c_int), parameter, public :: DISTGEMM_ERROR_UNSUPPORTED = 2
  integer(c_int), parameter, public :: DISTGEMM_ERROR_MEMORY = 3
  integer(c_int), parameter, public :: DISTGEMM_ERROR_COMMUNICATION = 4
  integer(c_int), parameter, public :: DISTGEMM_ERROR_ENVIRONMENT = 5
  integer(c_int), parameter, public :: DISTGEMM_ERROR_OTHER = 6
  integer(c_int), parameter, public :: DISTGEMM_NO_COMM = -1
  integer(c_int), parameter, public :: DISTGEMM_BACKEND_CUDA = 1
  integer(c_int), parameter, public :: DISTGEMM_BACKEND_CPU = 2
  integer(c_int), parameter, public :: DISTGEMM_TRANSPORT_NCCL = 1
  integer(c_int), parameter, public :: DISTGEMM_TRANSPORT_MPI = 2
  integer(c_int), parameter, public :: DISTGEMM_CHECK_FIRST = 0
  integer(c_int), parameter, public :: DISTGEMM_CHECK_ALWAYS = 1
  integer(c_int), parameter, public :: DISTGEMM_CHECK_NEVER = 2
  integer(c_int), parameter, public :: DISTGEMM_OP_N = 0
  integer(c_int), parameter, public :: DISTGEMM_OP_T = 1
  integer(c_int), parameter, public :: DISTGEMM_OP_C = 2
  integer(c_int), parameter, public :: DISTGEMM_ORDER_ROW = 0
  integer(c_int), parameter, public :: DISTGEMM_ORDER_COL = 1
  integer(c_int), parameter, public :: DISTGEMM_AXIS_BATCH = 0
  integer(c_int), parameter, public :: DISTGEMM_AXIS_M = 1
  integer(c_int), parameter, public :: DISTGEMM_AXIS_N = 2
  integer(c_int), parameter, public :: DISTGEMM_AXIS_K = 3
  integer(c_int), parameter, public :: DISTGEMM_OPERAND_A = 0
  integer(c_int), parameter, public :: DISTGEMM_OPERAND_B = 1
  integer(c_int), parameter, public :: DISTGEMM_OPERAND_C = 2
  integer(c_int), parameter, public :: DISTGEMM_OPERAND_D = 3
  integer(c_int), parameter, public :: DISTGEMM_FLOAT32 = 1
  integer(c_int), parameter, public :: DISTGEMM_FLOAT64 = 2
  integer(c_int), parameter, public :: DISTGEMM_COMPLEX64 = 3
  integer(c_int), parameter, public :: DISTGEMM_COMPLEX128 = 4
  integer(c_int), parameter, public :: DISTGEMM_FLOAT16 = 5
  integer(c_int), parameter, public :: DISTGEMM_BFLOAT16 = 6
  integer(c_int), parameter, public :: DISTGEMM_FLOAT8_E4M3FN = 7
  integer(c_int), parameter, public :: DISTGEMM_FLOAT8_E5M2 = 8
  integer(c_int), parameter, public :: DISTGEMM_INT8 = 9
  integer(c_int), parameter, public :: DISTGEMM_INT4 = 10
  integer(c_int), parameter, public :: DISTGEMM_INT32 = 11
  integer(c_int), parameter, public :: DISTGEMM_REPLICATED = 1
  integer(c_int), parameter, public :: DISTGEMM_ROOT = 2
  integer(c_int), parameter, public :: DISTGEMM_SHARDED = 3
  integer(c_int), parameter, public :: DISTGEMM_BLOCK_CYCLIC = 4
  integer(c_int), parameter, public :: DISTGEMM_BOX = 5
  integer(c_int), parameter, public :: DISTGEMM_PARTIAL = 6
  integer(c_int), parameter, public :: DISTGEMM_COMPUTE_16F = 1
  integer(c_int), parameter, public :: DISTGEMM_COMPUTE_32F = 2
  integer(c_int), parameter, public :: DISTGEMM_COMPUTE_32F_FAST_TF32 = 3
  integer(c_int), parameter, public :: DISTGEMM_COMPUTE_32F_FAST_16F = 4
  integer(c_int), parameter, public :: DISTGEMM_COMPUTE_32F_FAST_16BF = 5
  integer(c_int), parameter, public :: DISTGEMM_COMPUTE_64F = 6
  integer(c_int), parameter, public :: DISTGEMM_COMPUTE_32I = 7
  integer(c_int), parameter, public :: DISTGEMM_COMPUTE_EMULATED = 8
  integer(c_int), parameter, public :: DISTGEMM_EPILOG_RELU = 1
  integer(c_int), parameter, public :: DISTGEMM_EPILOG_GELU = 2
  integer(c_int), parameter, public :: DISTGEMM_EPILOG_BIAS = 3
  integer(c_int), parameter, public :: DISTGEMM_EPILOG_RELU_BIAS = 4
  integer(c_int), parameter, public :: DISTGEMM_EPILOG_GELU_BIAS = 5
  integer(c_int), parameter, public :: DISTGEMM_ALGO_DEFAULT_TENSOR_OP = 1
  integer(c_int), parameter, public :: DISTGEMM_ALGO_AUTOTUNE = 2
  integer(c_int), parameter, public :: DISTGEMM_ALGO0 = 100
  integer(c_int), parameter, public :: DISTGEMM_ALGO0_TENSOR_OP = 200

  type, bind(c), public :: distgemm_context
    integer(c_int64_t) :: id = 0
  end type

  type, bind(c), public :: distgemm_plan
    integer(c_int64_t) :: id = 0
  end type

  type, bind(c), public :: distgemm_config
    integer(c_int64_t) :: struct_size = 64
    integer(c_int64_t) :: backend = 0, transport = 0
    integer(c_int64_t) :: device = DISTGEMM_UNSET, memory_limit = DISTGEMM_UNSET
    integer(c_int64_t) :: check_replicas = 0
    real(c_double) :: timeout = 0
    type(c_ptr) :: machine = c_null_ptr
  end type

  type, bind(c), public :: distgemm_layout
    integer(c_int64_t) :: kind = 0, root = 0, axis = 0
    type(c_ptr) :: sizes = c_null_ptr
    integer(c_int64_t) :: grid(2) = 0, block(2) = 0, source(2) = 0, order = 0
    integer(c_int64_t) :: start(3) = 0, shape(3) = 0
  end type

  type, bind(c), public :: distgemm_vector
    type(c_ptr) :: data = c_null_ptr
    integer(c_int64_t) :: length = 0, dtype = 0
  end type

  type, bind(c), public :: distgemm_desc
    integer(c_int64_t) :: struct_size = 1000
    integer(c_int64_t) :: m = DISTGEMM_UNSET, n = DISTGEMM_UNSET, k = DISTGEMM_UNSET, batch_count = 1
    integer(c_int64_t) :: trans_a = 0, trans_b = 0, order = DISTGEMM_ORDER_COL
    complex(c_double_complex) :: alpha = 1, beta = 0
    integer(c_int64_t) :: dtype = 0, a_dtype = 0, b_dtype = 0, c_dtype = 0, d_dtype = 0
    integer(c_int64_t) :: lda = DISTGEMM_UNSET, ldb = DISTGEMM_UNSET, ldc = DISTGEMM_UNSET, ldd = DISTGEMM_UNSET
    integer(c_int64_t) :: a_offset = 0, b_offset = 0, c_offset = 0, d_offset = DISTGEMM_UNSET
    integer(c_int64_t) :: a_stride = DISTGEMM_UNSET, b_stride = DISTGEMM_UNSET
    integer(c_int64_t) :: c_stride = DISTGEMM_UNSET, d_stride = DISTGEMM_UNSET
    type(distgemm_layout) :: a_layout = distgemm_layout(), b_layout = distgemm_layout()
    type(distgemm_layout) :: c_layout = distgemm_layout(), d_layout = distgemm_layout()
    type(distgemm_vector) :: bias = distgemm_vector(), a_scale = distgemm_vector()
    type(distgemm_vector) :: b_scale = distgemm_vector(), d_scale = distgemm_vector()
    integer(c_int64_t) :: split(0:3) = 0
    integer(c_int64_t) :: type_a = 0, type_b = 0, type_c = 0
    integer(c_int64_t) :: compute_type = 0, scale_type = 0, reduce_type = 0
    integer(c_int64_t) :: epilog = 0, algo = 0, max_workspace_bytes = DISTGEMM_UNSET
    integer(c_int64_t) :: fast_accum = 0, reproducible = 0, blocking = 1
  end type

  public :: distgemm_last_error, distgemm_context_create, distgemm_context_destroy, distgemm_context_info
  public :: distgemm_local_shape, distgemm_gemm, distgemm_synchronize
  public :: distgemm_plan_create, distgemm_plan_execute, distgemm_plan_explain, distgemm_plan_destroy

  interface
    integer(c_int) function distgemm_context_create(comm, config, context) bind(c)
      import
      integer(c_int), value :: comm
      type(distgemm_config), intent(in), optional :: config
      type(distgemm_context), intent(out) :: context
    end function

    integer(c_int) function distgemm_context_destroy(context) bind(c)
      import
      type(distgemm_context), intent(inout) :: context
    end function

    integer(c_int) function distgemm_context_info(context, backend, transport, device) bind(c)
      import
      type(distgemm_context), value :: context
      integer(c_int64_t), intent(out), optional :: backend, transport, device
    end function

    integer(c_int) function distgemm_local_shape(context, desc, operand, shape) bind(c)
      import
      type(distgemm_context), value :: context
      type(distgemm_desc), intent(in) :: desc
      integer(c_int), value :: operand
      integer(c_int64_t), intent(out) :: shape(3)
    end function

    integer(c_int) function distgemm_plan_create(context, desc, a, b, c, d, plan) bind(c)
      import
      type(distgemm_context), value :: context
      type(distgemm_desc), intent(in) :: desc
      type(*), intent(in), optional :: a(*), b(*), c(*), d(*)
      type(distgemm_plan), intent(out) :: plan
    end function

    integer(c_int) function distgemm_plan_destroy(plan) bind(c)
      import
      type(distgemm_plan), intent(inout) :: plan
    end function

    integer(c_int) function distgemm_synchronize(context) bind(c)
      import
      type(distgemm_context), value :: context
    end function

    integer(c_int) function c_gemm(context, desc, a, b, c, d, stream) bind(c, name="distgemm_gemm")
      import
      type(distgemm_context), value :: context
      type(distgemm_desc), intent(in) :: desc
      type(*), intent(in), optional :: a(*), b(*)
      type(*), optional :: c(*), d(*)
      type(c_ptr), value :: stream
    end function

    integer(c_int) function c_execute(plan, a, b, c, d, alpha, beta, stream) bind(c, name="distgemm_plan_execute")
      import
      type(distgemm_plan), value :: plan
      type(*), intent(in), optional :: a(*), b(*)
      type(*), optional :: c(*), d(*)
      complex(c_double_complex), intent(in), optional :: alpha, beta
      type(c_ptr), value :: stream
    end function

    integer(c_int) function c_explain(plan, text) bind(c, name="distgemm_plan_explain")
      import
      type(distgemm_plan), value :: plan
      type(c_ptr), intent(out) :: text
    end function

    type(c_ptr) function c_last_error() bind(c, name="distgemm_last_error")
      import
    end function

    integer(c_size_t) function c_length(text) bind(c, name="strlen")
      import
      type(c_ptr), value :: text
    end function
  end interface

contains

  function distgemm_last_error() result(message)
    character(:), allocatable :: message
    call copy_text(c_last_error(), message)
  end function

  integer(c_int) function distgemm_gemm(context, desc, a, b, c, d, stream) result(status)
    type(distgemm_context), intent(in) :: context
    type(distgemm_desc), intent(in) :: desc
    type(*), intent(in), optional :: a(*), b(*)
    type(*), optional :: c(*), d(*)
    integer(c_intptr_t), intent(in), optional :: stream
    status = c_gemm(context, desc, a, b, c, d, as_pointer(stream))
  end function

  integer(c_int) function distgemm_plan_execute(plan, a, b, c, d, alpha, beta, stream) result(status)
    type(distgemm_plan), intent(in) :: plan
    type(*), intent(in), optional :: a(*), b(*)
    type(*), optional :: c(*), d(*)
    complex(c_double_complex), intent(in), optional :: alpha, beta
    integer(c_intptr_t), intent(in), optional :: stream
    status = c_execute(plan, a, b, c, d, alpha, beta, as_pointer(stream))
  end function

  integer(c_int) function distgemm_plan_explain(plan, text) result(status)
    type(distgemm_plan), intent(in) :: plan
    character(:), allocatable, intent(out) :: text
    type(c_ptr) :: theirs
    status = c_explain(plan, theirs)
    text = ""
    if (status == DISTGEMM_SUCCESS) call copy_text(theirs, text)
  end function

  type(c_ptr) function as_pointer(stream)
    integer(c_intptr_t), intent(in), optional :: stream
    as_pointer = c_null_ptr
    if (present(stream)) as_pointer = transfer(stream, c_null_ptr)
  end function

  subroutine copy_text(theirs, text)
    type(c_ptr), intent(in) :: theirs
    character(:), allocatable, intent(out) :: text
    character(kind=c_char), pointer :: letters(:)
    call c_f_pointer(theirs, letters, [c_length(theirs)])
    allocate (character(size(letters)) :: text)
    if (size(letters) > 0) text = transfer(letters, text)
  end subroutine

end module
