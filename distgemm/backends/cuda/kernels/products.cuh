// What the product kernels share. The host defines CONJUGATES_A and CONJUGATES_B.

template <class T, int COUNT> struct alignas(sizeof(T) * COUNT > 16 ? 16 : sizeof(T) * COUNT) Lanes { T lane[COUNT]; };

// Global to shared memory, past the registers on cards that can.
template <int BYTES> DEVICE void copy_async(void* target, const void* source) {
#if __CUDA_ARCH__ >= 800
    const unsigned shared = (unsigned)__cvta_generic_to_shared(target);
    if constexpr (BYTES == 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared), "l"(source));
    else if constexpr (BYTES >= 4)
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared), "l"(source), "n"(BYTES));
    else
#endif
        *(Bytes<BYTES>*)target = *(const Bytes<BYTES>*)source;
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
    a = conjugate(a, CONJUGATES_A);
    b = conjugate(b, CONJUGATES_B);
    sum.re = fma(-a.im, b.im, fma(a.re, b.re, sum.re));
    sum.im = fma(a.im, b.re, fma(a.re, b.im, sum.im));
}
