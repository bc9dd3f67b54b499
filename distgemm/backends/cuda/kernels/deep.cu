// Complex products with a small result and a long k. One block holds a whole result in registers, in tiles
// cut to fit it, and streams A and B through STAGES slabs of shared memory, of SLAB terms each.
//
// The host defines the type Math, the largest result MOST_M x MOST_N, the rows A_ROWS and B_ROWS of a slab (a "row" of
// B is a column), and a grid of DOWN x ACROSS workers with TM x TN tiles each. With TENSOR_CORES a worker is a warp and
// a tile is 8 x 8; otherwise a thread and one element.
//
// A GENERIC kernel reads its Shape from the arguments, and an exact one from macros. Both add an element's terms in the
// order of k, in the same instructions, so their bits are equal.

struct Shape {
    i64 m, n;
    i64 a_row, a_step, b_step, b_row, d_row, d_column;  // strides; a step is along k
    i64 conjugates_a, conjugates_b;
};

struct Arguments {
    const Math *a, *b;
    Math* d;
    i64 k;
    i64 inner;         // the extent of the second batch axis
    i64 stride[3][2];  // of A, B and D along the two batch axes
    Shape shape;
};

constexpr int SIDE = TENSOR_CORES ? 8 : 1;
constexpr int STAGE = (A_ROWS + B_ROWS) * PITCH;

constexpr int TERMS_PER_TURN = TENSOR_CORES ? 4 : 1, TURNS = SLAB / TERMS_PER_TURN;

// Does the share of a slab's copy that is due in one turn. All at once, it would hold up the reads of shared memory.
// Terms beyond k become zeros. Rows beyond the matrix stay unset, and feed only sums that are never stored.
template <int MOST_ROWS>
DEVICE void fetch(Math* shared, const Math* global, int rows, i64 row_stride, i64 step, i64 terms, int turn) {
    const auto copy = [&](Math* dest, const Math* source, int term) {
        if (term < terms) copy_async<sizeof(Math)>(dest, source);
        else *dest = {};
    };
    if (step <= row_stride) {
        const int row = threadIdx.x / SLAB, term = threadIdx.x % SLAB;
        shared += row * PITCH + term, global += row * row_stride + term * step;
#pragma unroll
        for (int i = 0; i < MOST_ROWS; i += THREADS / SLAB)
            if (i * FETCH_TURNS / MOST_ROWS == turn && row + i < rows) copy(shared + i * PITCH, global + i * row_stride, term);
    } else if (turn == 0) {
#pragma unroll 1
        for (int element = threadIdx.x; element < MOST_ROWS * SLAB; element += THREADS) {
            const int row = element % MOST_ROWS, term = element / MOST_ROWS;
            if (!GENERIC || row < rows) copy(shared + row * PITCH + term, global + row * row_stride + term * step, term);
        }
    }
}

#if TENSOR_CORES
// By the sign bit, since a subtraction would take its turn on the float64 units.
DEVICE double negated_if(bool wanted, double x) {
    return wanted ? __hiloint2double(__double2hiint(x) ^ 0x80000000, __double2loint(x)) : x;
}

// Four complex terms of an 8 x 8 tile as one real 16 x 8 x 8 product: (re; im) += (a.re, -a.im; a.im, a.re) * (b.re; b.im).
DEVICE void multiply_add(Math (&sums)[2], Math a, Math b, bool conjugates_a, bool conjugates_b) {
    asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+d"(sums[0].re), "+d"(sums[1].re), "+d"(sums[0].im), "+d"(sums[1].im)
        : "d"(a.re), "d"(negated_if(conjugates_a, a.im)), "d"(negated_if(conjugates_a == conjugates_b, a.im)),
          "d"(negated_if(conjugates_b, a.re)), "d"(b.re), "d"(b.im));
}
#else
DEVICE void multiply_add(Math (&sums)[1], Math a, Math b, bool conjugates_a, bool conjugates_b) {
    multiply_add(sums[0], conjugate(a, conjugates_a), conjugate(b, conjugates_b));
}
#endif

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) deep(const Arguments args) {
    extern __shared__ Bytes<16> memory[];
#if GENERIC
    const Shape& shape = args.shape;
#else
    constexpr Shape shape = {MOST_M, MOST_N, A_ROW, A_STEP, B_STEP, B_ROW, D_ROW, D_COLUMN, CONJUGATES_A, CONJUGATES_B};
#endif
    const int m = shape.m, n = shape.n;
    const i64 outer = blockIdx.x / (unsigned)args.inner, inner = blockIdx.x % (unsigned)args.inner;
    const Math* const a = args.a + outer * args.stride[0][0] + inner * args.stride[0][1];
    const Math* const b = args.b + outer * args.stride[1][0] + inner * args.stride[1][1];
    Math* const d = args.d + outer * args.stride[2][0] + inner * args.stride[2][1];
    const int slabs = (args.k + SLAB - 1) / SLAB;
    const auto fetch_slab = [&](int slab, int turn) {
        Math* const stage = (Math*)memory + slab % STAGES * STAGE;
        const i64 first = slab * (i64)SLAB;
        if (slab >= slabs) return;
        fetch<MOST_M>(stage, a + first * shape.a_step, m, shape.a_row, shape.a_step, args.k - first, turn);
        fetch<MOST_N>(stage + A_ROWS * PITCH, b + first * shape.b_step, n, shape.b_row, shape.b_step, args.k - first, turn);
    };

    const int worker = TENSOR_CORES ? threadIdx.x / 32 : threadIdx.x, lane = TENSOR_CORES ? threadIdx.x % 32 : 0;
    // Each row of warps is turned by one, so that those with an extra column of tiles use different tensor cores.
    const int row = worker / ACROSS * SIDE + lane / 4, column = (worker + TENSOR_CORES * (worker / ACROSS)) % ACROSS * SIDE;
    // A warp skips its tiles that lie beyond the matrix.
    const auto has_row = [&](int i) { return !(GENERIC && TENSOR_CORES) || (i * DOWN + worker / ACROSS) * SIDE < m; };
    const auto has_column = [&](int j) {
        return !TENSOR_CORES || (!GENERIC && (j + 1) * ACROSS * SIDE <= B_ROWS) || column + j * ACROSS * SIDE < (GENERIC ? n : B_ROWS);
    };
    const bool works = TENSOR_CORES || worker < DOWN * ACROSS;
    Math sums[TM][TN][TENSOR_CORES ? 2 : 1] = {};

    // Adds a slab's terms to a worker's first `rows` x `columns` tiles, and meanwhile fetches a later slab.
    const auto multiply_slab = [&](int slab, auto rows, auto columns) {
        constexpr int ROWS = decltype(rows)::value, COLUMNS = decltype(columns)::value;
        const Math* const stage = (Math*)memory + slab % STAGES * STAGE + lane % 4;
        constexpr int UNROLLED = TENSOR_CORES ? TURNS : GENERIC ? 2 : 4;
#pragma unroll UNROLLED
        for (int turn = 0; turn < TURNS; ++turn) {
            if (0 < turn && turn < FETCH_TURNS) fetch_slab(slab + STAGES - 1, turn);
            if (!works) continue;
            Math x[ROWS];
#pragma unroll
            for (int i = 0; i < ROWS; ++i) x[i] = stage[(row + i * DOWN * SIDE) * PITCH + turn * TERMS_PER_TURN];
#pragma unroll
            for (int j = 0; j < COLUMNS; ++j) {
                if (!has_column(j)) continue;
                const Math y = stage[(A_ROWS + column + lane / 4 + j * ACROSS * SIDE) * PITCH + turn * TERMS_PER_TURN];
#pragma unroll
                for (int i = 0; i < ROWS; ++i)
                    if (has_row(i)) multiply_add(sums[i][j], x[i], y, shape.conjugates_a, shape.conjugates_b);
            }
        }
    };

    for (int slab = 0; slab < STAGES - 1; ++slab) {
#pragma unroll
        for (int turn = 0; turn < FETCH_TURNS; ++turn) fetch_slab(slab, turn);
        end_copy_group();
    }
    for (int slab = 0; slab < slabs; ++slab) {
        await_copies<STAGES - 2>();  // also: every thread is done with the stage that is filled next
        fetch_slab(slab + STAGES - 1, 0);
#if GENERIC && !TENSOR_CORES
        // A test for each tile would cost more than it saves, so a side has either all its tiles or FEW.
        constexpr int FEW = 3;
        if (m <= FEW * DOWN && n <= FEW * ACROSS) multiply_slab(slab, Count<FEW>(), Count<FEW>());
        else if (m <= FEW * DOWN) multiply_slab(slab, Count<FEW>(), Count<TN>());
        else if (n <= FEW * ACROSS) multiply_slab(slab, Count<TM>(), Count<FEW>());
        else
#endif
            multiply_slab(slab, Count<TM>(), Count<TN>());
        end_copy_group();
    }

#pragma unroll
    for (int i = 0; i < TM; ++i)
#pragma unroll
        for (int j = 0; j < TN; ++j)
#pragma unroll
            for (int half = 0; half < (TENSOR_CORES ? 2 : 1); ++half) {
                const int r = row + i * DOWN * SIDE, c = column + j * ACROSS * SIDE + lane % 4 * 2 + half;
                // The zeros that pad the last slab would turn a sum of -0 into 0, and slabs differ in length.
                const Math sum = with_one_nan(sums[i][j][half] + Math{});
                if (works && r < m && c < n) d[r * shape.d_row + c * shape.d_column] = sum;
            }
}
