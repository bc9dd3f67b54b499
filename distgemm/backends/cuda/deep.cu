// Complex products with a small result and a long k. One block holds a whole result in registers, in tiles
// cut to fit it, and streams A and B through shared memory in slabs of SLAB terms.
//
// The host defines the type Math, the extents M and N, the strides A_ROW, A_STEP, B_ROW, B_STEP (a "row" of B
// is a column, and a step is along k), D_ROW and D_COLUMN, the rows A_ROWS and B_ROWS of a slab, and a grid of DOWN x ACROSS workers with TM x TN
// tiles each. With TENSOR_CORES a worker is a warp and a tile is 8 x 8; otherwise a thread and one element.

struct Arguments {
    const Math *a, *b;
    Math* d;
    i64 k;
    i64 inner;         // the extent of the second batch axis
    i64 stride[3][2];  // of A, B and D along the two batch axes
};

constexpr int SIDE = TENSOR_CORES ? 8 : 1;
constexpr int STAGE = (A_ROWS + B_ROWS) * PITCH;

// Terms beyond k become zeros. Rows beyond the matrix stay unset, and feed only sums that are never stored.
template <int ROWS, i64 ROW, i64 STEP> DEVICE void fetch(Math* shared, const Math* global, i64 terms) {
    const auto copy = [&](Math* target, const Math* source, int term) {
        if (term < terms) copy_async<sizeof(Math)>(target, source);
        else *target = {};
    };
    if constexpr (STEP <= ROW) {
        const int row = threadIdx.x / SLAB, term = threadIdx.x % SLAB;
        shared += row * PITCH + term, global += row * ROW + term * STEP;
#pragma unroll
        for (int i = 0; i < ROWS; i += THREADS / SLAB)
            if (row + i < ROWS) copy(shared + i * PITCH, global + i * ROW, term);
    } else {
#pragma unroll 1
        for (int element = threadIdx.x; element < ROWS * SLAB; element += THREADS) {
            const int row = element % ROWS, term = element / ROWS;
            copy(shared + row * PITCH + term, global + row * ROW + term * STEP, term);
        }
    }
}

#if TENSOR_CORES
// (re, im) += (top, bottom) * b on an 8 x 8 tile, for 4 terms.
DEVICE void tile_multiply_add(Math (&sums)[2], double top, double bottom, double b) {
#if __CUDA_ARCH__ >= 900
    asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+d"(sums[0].re), "+d"(sums[1].re), "+d"(sums[0].im), "+d"(sums[1].im)
        : "d"(top), "d"(bottom), "d"(b));
#endif
}
#endif

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) deep(const Arguments args) {
    extern __shared__ Bytes<16> memory[];
    const i64 outer = blockIdx.x / (unsigned)args.inner, inner = blockIdx.x % (unsigned)args.inner;
    const Math* const a = args.a + outer * args.stride[0][0] + inner * args.stride[0][1];
    const Math* const b = args.b + outer * args.stride[1][0] + inner * args.stride[1][1];
    Math* const d = args.d + outer * args.stride[2][0] + inner * args.stride[2][1];
    const auto fetch_slab = [&](i64 first) {
        Math* const stage = (Math*)memory + first / SLAB % 2 * STAGE;
        fetch<M, A_ROW, A_STEP>(stage, a + first * A_STEP, args.k - first);
        fetch<N, B_ROW, B_STEP>(stage + A_ROWS * PITCH, b + first * B_STEP, args.k - first);
    };

    const int worker = TENSOR_CORES ? threadIdx.x / 32 : threadIdx.x, lane = TENSOR_CORES ? threadIdx.x % 32 : 0;
    // Each row of warps is turned by one, so that those with an extra column of tiles use different tensor cores.
    const int row = worker / ACROSS * SIDE + lane / 4, column = (worker + TENSOR_CORES * (worker / ACROSS)) % ACROSS * SIDE;
    const auto has_column = [&](int j) { return !TENSOR_CORES || (j + 1) * ACROSS * SIDE <= B_ROWS || column + j * ACROSS * SIDE < B_ROWS; };
    const bool works = worker < DOWN * ACROSS;
    Math sums[TM][TN][TENSOR_CORES ? 2 : 1] = {};

    fetch_slab(0);
    for (i64 first = 0; first < args.k; first += SLAB) {
        await_copies();  // also: every thread is done with the other stage
        if (first + SLAB < args.k) fetch_slab(first + SLAB);
        if (!works) continue;
        const Math* const stage = (Math*)memory + first / SLAB % 2 * STAGE + lane % 4;
#pragma unroll 4
        for (int p = 0; p < SLAB; p += TENSOR_CORES ? 4 : 1) {
            Math x[TM], y[TN];
#pragma unroll
            for (int i = 0; i < TM; ++i) x[i] = stage[(row + i * DOWN * SIDE) * PITCH + p];
#pragma unroll
            for (int j = 0; j < TN; ++j)
                if (has_column(j)) y[j] = stage[(A_ROWS + column + lane / 4 + j * ACROSS * SIDE) * PITCH + p];
#if TENSOR_CORES
#pragma unroll
            for (int j = 0; j < TN; ++j)
                if (has_column(j)) {
                    const Math v = conjugate(y[j], CONJUGATES_B);
#pragma unroll
                    for (int i = 0; i < 2 * TM; ++i) {
                        const Math u = conjugate(x[i % TM], CONJUGATES_A);
                        if (i < TM) tile_multiply_add(sums[i][j], u.re, u.im, v.re);
                        else tile_multiply_add(sums[i - TM][j], -u.im, u.re, v.im);
                    }
                }
#else
#pragma unroll
            for (int i = 0; i < TM; ++i)
#pragma unroll
                for (int j = 0; j < TN; ++j) multiply_add(sums[i][j][0], x[i], y[j]);
#endif
        }
    }

#pragma unroll
    for (int i = 0; i < TM; ++i)
#pragma unroll
        for (int j = 0; j < TN; ++j)
#pragma unroll
            for (int half = 0; half < (TENSOR_CORES ? 2 : 1); ++half) {
                const int r = row + i * DOWN * SIDE, c = column + j * ACROSS * SIDE + lane % 4 * 2 + half;
                if (works && r < M && c < N) d[r * (i64)D_ROW + c * (i64)D_COLUMN] = sums[i][j][half];
            }
}
