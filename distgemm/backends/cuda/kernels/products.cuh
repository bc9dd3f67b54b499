// What the product kernels share.

// A number that a lambda can use at compile time.
template <int VALUE> struct Count { static constexpr int value = VALUE; };

// Global to shared memory, past the registers on cards that can. IS_DENSE says that the memory around the source will
// be read too. The L2 cache then fetches it in longer pieces than narrow copies ask for.
template <int BYTES, bool IS_DENSE = false> DEVICE void copy_async(void* dest, const void* source) {
#if __CUDA_ARCH__ >= 800
    const unsigned shared = (unsigned)__cvta_generic_to_shared(dest);
    if constexpr (BYTES == 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared), "l"(source));
    else if constexpr (BYTES >= 4 && IS_DENSE)
        asm volatile("cp.async.ca.shared.global.L2::256B [%0], [%1], %2;" ::"r"(shared), "l"(source), "n"(BYTES));
    else if constexpr (BYTES >= 4)
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared), "l"(source), "n"(BYTES));
    else
#endif
        *(Bytes<BYTES>*)dest = *(const Bytes<BYTES>*)source;
}

// A zero takes the place of an element that is not there.
template <bool IS_DENSE = false, class T> DEVICE void copy_or_clear(T* dest, const T* source, bool is_there) {
#if __CUDA_ARCH__ >= 800
    const unsigned shared = (unsigned)__cvta_generic_to_shared(dest), bytes = is_there * sizeof(T);
    if constexpr (sizeof(T) >= 4 && IS_DENSE)
        asm volatile("cp.async.ca.shared.global.L2::256B [%0], [%1], %2, %3;" ::"r"(shared), "l"(source), "n"(sizeof(T)), "r"(bytes));
    else if constexpr (sizeof(T) >= 4)
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared), "l"(source), "n"(sizeof(T)), "r"(bytes));
    else
#endif
        *dest = is_there ? *source : T{};
}

DEVICE void end_copy_group() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Afterwards every thread of the block sees every thread's groups of copies, but for the latest PENDING.
template <int PENDING> DEVICE void await_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
    __syncthreads();
}

template <class R> DEVICE void multiply_add(R& sum, R a, R b) { sum = fma(a, b, sum); }
template <class R> DEVICE void multiply_add(Complex<R>& sum, Complex<R> a, Complex<R> b) {
    sum.re = fma(-a.im, b.im, fma(a.re, b.re, sum.re));
    sum.im = fma(a.im, b.re, fma(a.re, b.im, sum.im));
}

// float64 arithmetic passes on one operand's NaN, and the compiler chooses which. float32 arithmetic has one NaN only.
template <class T> DEVICE T with_one_nan(T x) {
    if constexpr (same<typename RealOf<T>::type, double>) return with_quiet_nan<T>(x);
    else return x;
}
