// What small.cu and small_generic.cu share. Both add each element's terms in the order of k with `multiply_add`, end
// with `store_results`, and are compiled to fuse nothing unasked. So their bits are equal, whatever their tiles.

template <class T, int COUNT> struct alignas(sizeof(T) * COUNT > 16 ? 16 : sizeof(T) * COUNT) Lanes { T lane[COUNT]; };

// One store for all lanes. In an unrolled loop the compiler would give each lane a store of its own.
template <class T> DEVICE void store_whole(T* dest, T values) {
#ifdef __CUDA_ARCH__
    unsigned w[4];
    if constexpr (sizeof(T) == 8 || sizeof(T) == 16) memcpy(w, &values, sizeof(T));
    if constexpr (sizeof(T) == 8) asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(dest), "r"(w[0]), "r"(w[1]));
    else if constexpr (sizeof(T) == 16)
        asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(dest), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
    else
#endif
        *dest = values;
}

// d = alpha * sums + beta * c, for COUNT neighbours. Scaling by an alpha of 1 changes no bit.
template <int COUNT>
DEVICE void store_results(Dest* d, const Math* sums, bool is_scaled, bool has_c, const Dest* c, const Operands& operands) {
    auto x = *(const Lanes<Math, COUNT>*)sums;
    Lanes<Dest, COUNT> values;
    if (is_scaled) {
#pragma unroll
        for (int i = 0; i < COUNT; ++i) x.lane[i] = times_scalar(x.lane[i], operands.alpha);
    }
    if (has_c) {
        values = *(const Lanes<Dest, COUNT>*)c;
#pragma unroll
        for (int i = 0; i < COUNT; ++i) x.lane[i] = x.lane[i] + times_scalar(convert<Math>(values.lane[i]), operands.beta);
    }
#pragma unroll
    for (int i = 0; i < COUNT; ++i) values.lane[i] = convert<Dest>(with_one_nan(x.lane[i]));
    store_whole((Lanes<Dest, COUNT>*)d, values);
}
