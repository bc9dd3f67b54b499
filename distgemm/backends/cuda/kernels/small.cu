// Many small products of one shape. A block copies GROUP of them into shared memory in long runs, multiplies
// them there in register tiles, and writes the results out in long runs again.
//
// The host defines the types Input, Math and Dest, the extents M, N and K, the tile TM x TN, and for each
// operand X in A, B, C and D:
//   X_RUN, X_LINES, X_BLOCKS    a group is X_BLOCKS x X_LINES runs of X_RUN elements, copied X_LANES at a time
//   X_GLOBAL_*, X_SHARED_*      the strides of those three levels, and of a matrix
//   X_ROW, X_COLUMN, X_START    where a matrix's elements, and the first matrix, lie in shared memory

struct Arguments {
    Operands operands;
    i64 batch;
};

#define GEOMETRY(X)                                                                                         \
    struct Geometry##X {                                                                                    \
        static constexpr int run = X##_RUN, lines = X##_LINES, blocks = X##_BLOCKS, lanes = X##_LANES;      \
        static constexpr int vectors = blocks * lines * (run / lanes), matrix = X##_MATRIX_ELEMENTS;        \
        static constexpr bool is_dense = X##_GLOBAL_MATRIX == run || X##_GLOBAL_MATRIX == matrix;           \
        static DEVICE i64 global(unsigned element) {                                                        \
            return element / (run * lines) * (i64)X##_GLOBAL_BLOCK + element / run % lines * (i64)X##_GLOBAL_LINE + \
                   element % run * (i64)X##_GLOBAL_STEP;                                                    \
        }                                                                                                   \
        static DEVICE unsigned shared(unsigned element) {                                                   \
            return element / (run * lines) * X##_SHARED_BLOCK + element / run % lines * X##_SHARED_LINE + element % run; \
        }                                                                                                   \
    };
GEOMETRY(A) GEOMETRY(B) GEOMETRY(C) GEOMETRY(D)

// Calls `move(element, Count<lanes>)` on this thread's share of the first `matrices` matrices.
template <class G, class Move> DEVICE void walk(int matrices, Move move) {
    if (matrices * G::matrix >= G::vectors * G::lanes) {
#pragma unroll 16
        for (unsigned first = 0; first < G::vectors; first += THREADS)
            if (first + THREADS <= G::vectors || first + threadIdx.x < G::vectors)
                move((first + threadIdx.x) * G::lanes, Count<G::lanes>());
    } else {
#pragma unroll 1
        for (unsigned element = threadIdx.x; element < matrices * G::matrix; element += THREADS) move(element, Count<1>());
    }
}

template <class G> DEVICE void fetch(Input* shared, const Input* global, int matrices) {
    walk<G>(matrices, [&](unsigned element, auto lanes) {
        copy_async<decltype(lanes)::value * sizeof(Input), G::is_dense>(shared + G::shared(element), global + G::global(element));
    });
}

extern "C" __global__ void __launch_bounds__(THREADS) small(const Arguments args) {
    extern __shared__ Bytes<16> memory[];
    Input* const a = (Input*)((char*)memory + A_START);
    Input* const b = (Input*)((char*)memory + B_START);
    Math* const d = (Math*)((char*)memory + D_START);
    const i64 first = blockIdx.x * (i64)GROUP;
    const int matrices = min((i64)GROUP, args.batch - first);
    fetch<GeometryA>(a, args.operands.a + first * A_GLOBAL_MATRIX, matrices);
    fetch<GeometryB>(b, args.operands.b + first * B_GLOBAL_MATRIX, matrices);
    end_copy_group();
    await_copies<0>();

    // A thread's rows and columns are interleaved with its neighbours', which spreads them over the banks.
    constexpr int DOWN = (M + TM - 1) / TM, ACROSS = (N + TN - 1) / TN;
#pragma unroll 1
    for (unsigned task = threadIdx.x; task < matrices * DOWN * ACROSS; task += THREADS) {
        const unsigned matrix = task / (DOWN * ACROSS), row = task / ACROSS % DOWN, column = task % ACROSS;
        const Input *rows[TM], *columns[TN];
#pragma unroll
        for (int i = 0; i < TM; ++i)
            rows[i] = a + matrix * A_SHARED_MATRIX + ((i + 1) * DOWN <= M ? row + i * DOWN : min(row + i * DOWN, M - 1u)) * A_ROW;
#pragma unroll
        for (int j = 0; j < TN; ++j)
            columns[j] = b + matrix * B_SHARED_MATRIX +
                         ((j + 1) * ACROSS <= N ? column + j * ACROSS : min(column + j * ACROSS, N - 1u)) * B_COLUMN;

        Math sums[TM][TN] = {};
        constexpr int UNROLLED = UNROLL;
#pragma unroll UNROLLED
        for (int p = 0; p < K; ++p) {
            Math x[TM], y[TN];
#pragma unroll
            for (int i = 0; i < TM; ++i) x[i] = conjugate(convert<Math>(rows[i][p * A_COLUMN]), CONJUGATES_A);
#pragma unroll
            for (int j = 0; j < TN; ++j) y[j] = conjugate(convert<Math>(columns[j][p * B_ROW]), CONJUGATES_B);
#pragma unroll
            for (int i = 0; i < TM; ++i)
#pragma unroll
                for (int j = 0; j < TN; ++j) multiply_add(sums[i][j], x[i], y[j]);
        }

        Math* const corner = d + matrix * D_SHARED_MATRIX + row * D_ROW + column * D_COLUMN;
#pragma unroll
        for (int i = 0; i < TM; ++i)
#pragma unroll
            for (int j = 0; j < TN; ++j)
                if (row + i * DOWN < M && column + j * ACROSS < N) corner[i * DOWN * D_ROW + j * ACROSS * D_COLUMN] = sums[i][j];
    }
    __syncthreads();

    walk<GeometryD>(matrices, [&](unsigned element, auto lanes) {
        store_results<decltype(lanes)::value>(args.operands.dest + first * D_GLOBAL_MATRIX + GeometryD::global(element),
                                              d + GeometryD::shared(element), SCALED, HAS_C,
                                              args.operands.c + first * C_GLOBAL_MATRIX + GeometryC::global(element), args.operands);
    });
}
