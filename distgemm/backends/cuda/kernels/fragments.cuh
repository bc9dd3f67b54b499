// Products on the float64 tensor cores, for every floating type: narrower values are widened, and summed in float64.
//
// A fragment is 8 lines by 4 terms of a factor, or 8 x 8 sums. Lane l holds term l % 4 of line l / 4, and the sums in
// row l / 4 and columns 2 (l % 4) and the next. The host defines the types Input, and Wide, which is float64 or complex128.

// By the sign bit, since a subtraction would take its turn on the float64 units.
DEVICE double negated_if(bool wanted, double x) {
    return __hiloint2double(__double2hiint(x) ^ (unsigned)wanted << 31, __double2loint(x));
}

template <class T> DEVICE auto widened(T value, bool conjugates) {
    if constexpr (is_complex<T>) return complex128{(double)value.re, negated_if(conjugates, value.im)};
    else return (double)widen(value);
}

DEVICE void add_fragment(double& left, double& right, double a, double b) {
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};" : "+d"(left), "+d"(right) : "d"(a), "d"(b));
}

// Two fragments of A by one of B. Hopper reaches its full rate only so.
DEVICE void add_fragments(double& left, double& right, double& next_left, double& next_right, double a, double next, double b) {
#if __CUDA_ARCH__ >= 900
    asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+d"(left), "+d"(right), "+d"(next_left), "+d"(next_right) : "d"(a), "d"(next), "d"(b));
#else
    add_fragment(left, right, a, b);
    add_fragment(next_left, next_right, next, b);
#endif
}

// Adds four terms to a warp's sums. Of its ROWS x COLUMNS fragments, only the first `rows` x `columns` are wanted.
template <class T, int ROWS, int COLUMNS>
DEVICE void add_terms(T (&sums)[ROWS][COLUMNS][2], const T (&a)[ROWS], const T (&b)[COLUMNS], int rows = ROWS, int columns = COLUMNS) {
#pragma unroll
    for (int j = 0; j < COLUMNS; ++j) {
        if (j >= columns) break;
        if constexpr (is_complex<T>) {
#pragma unroll
            for (int turn = 0; turn < 2 * ROWS; ++turn) {
                const int i = turn % ROWS;
                T(&own)[2] = sums[i][j];
                if (i >= rows) continue;
                if (turn < ROWS) add_fragments(own[0].re, own[1].re, own[0].im, own[1].im, a[i].re, a[i].im, b[j].re);
                else add_fragments(own[0].re, own[1].re, own[0].im, own[1].im, negated_if(true, a[i].im), a[i].re, b[j].im);
            }
        } else {
#pragma unroll
            for (int i = 0; i < ROWS; i += 2) {
                if (i >= rows) break;
                T(&own)[2] = sums[i][j];
                if (i + 1 < ROWS) add_fragments(own[0], own[1], sums[i + 1][j][0], sums[i + 1][j][1], a[i], a[i + 1], b[j]);
                else add_fragment(own[0], own[1], a[i], b[j]);
            }
        }
    }
}
