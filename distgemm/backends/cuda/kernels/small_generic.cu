// small.cu for any shape: extents, strides and tiles are arguments. The two kernels give the same bits.
//
// The host defines the types Input, Math and Dest, THREADS, and LANES, the elements in a vector.

// number / divisor, where number * divisor < 2^31 and `reciprocal` is 2^31 / divisor, rounded up.
DEVICE unsigned divide(unsigned number, i64 reciprocal) { return __umulhi(2 * number, (unsigned)reciprocal); }

struct Strides {
    i64 matrix, line, step;
};

// An element of a group of matrices, each of which is copied as lines along its fastest axis.
struct Position {
    unsigned matrix, line, step;
    DEVICE i64 in(const Strides& global) const { return matrix * global.matrix + line * global.line + step * global.step; }
};

// How a group of matrices lies in shared memory.
struct Layout {
    i64 size, size_reciprocal, run, run_reciprocal;  // the elements of a matrix and of a line
    i64 matrix_pitch, line_pitch, row, column;       // an operand that the batch shares has no matrix pitch
    i64 has_vectors, is_flat;                        // flat: one run, in global memory too
    i64 start;  // in bytes

    DEVICE Position position(unsigned element) const {
        const unsigned matrix = divide(element, size_reciprocal), rest = element - matrix * (unsigned)size;
        const unsigned line = divide(rest, run_reciprocal);
        return {matrix, line, rest - line * (unsigned)run};
    }
    DEVICE unsigned offset(Position at) const { return at.matrix * (unsigned)matrix_pitch + at.line * (unsigned)line_pitch + at.step; }
    // Where an input's element lies.
    DEVICE unsigned byte(unsigned matrix, unsigned i, unsigned j) const {
        return (unsigned)start + (matrix * (unsigned)matrix_pitch + i * (unsigned)row + j * (unsigned)column) * (unsigned)sizeof(Input);
    }
};

struct Arguments {
    Operands operands;
    i64 batch;  // small.cu's arguments end here
    i64 m, n, k, group;
    i64 tile_size, down, across, tasks_reciprocal, across_reciprocal;  // a matrix is down x across tiles
    Layout shared[3];                                                  // of A, B and D
    Strides global[4];                                                 // of A, B, D and C
};

// Calls `move(shared, global, Count<lanes>)` on this thread's share of the first `matrices` matrices. `shared` is an
// offset, and `global(strides)` gives the other.
template <class Move> DEVICE void walk(const Layout& layout, unsigned matrices, Move move) {
    const unsigned elements = (layout.matrix_pitch ? matrices : 1) * (unsigned)layout.size;
    const auto move_strided = [&](unsigned element, auto lanes) {
        const Position at = layout.position(element);
        move(layout.offset(at), [&](const Strides& strides) { return at.in(strides); }, lanes);
    };
    constexpr int UNROLLED = sizeof(Input) < 4 ? 4 : 1;  // such elements are too short to be copied asynchronously
    if (LANES > 1 && layout.has_vectors && elements % LANES == 0) {
#pragma unroll 1
        for (unsigned element = threadIdx.x * LANES; element < elements; element += THREADS * LANES) move_strided(element, Count<LANES>());
    } else if (layout.is_flat) {
#pragma unroll UNROLLED
        for (unsigned element = threadIdx.x; element < elements; element += THREADS)
            move(element, [&](const Strides&) { return element; }, Count<1>());
    } else {
#pragma unroll UNROLLED
        for (unsigned element = threadIdx.x; element < elements; element += THREADS) move_strided(element, Count<1>());
    }
}

DEVICE void fetch(Input* dest, const Layout& layout, const Input* source, const Strides& strides, unsigned matrices) {
    walk(layout, matrices, [&](unsigned shared, auto global, auto lanes) {
        copy_async<decltype(lanes)::value * sizeof(Input)>(dest + shared, source + global(strides));
    });
}

// Once in shared memory, which is cheaper than at each use. The padding is conjugated too, and never read.
DEVICE void conjugate_all(Input* first, const void* end) {
#pragma unroll 1
    for (Input* each = first + threadIdx.x; each < end; each += THREADS) *each = conjugate(*each, true);
    __syncthreads();
}

// A thread's rows and columns are interleaved with its neighbours', which spreads them over the banks.
template <int TM, int TN> DEVICE void multiply(const Arguments& args, const char* memory, Math* d, unsigned matrices) {
    const unsigned m = args.m, n = args.n, k = args.k, down = args.down, across = args.across;
    const Layout &in_a = args.shared[0], &in_b = args.shared[1], &in_d = args.shared[2];
#pragma unroll 1
    for (unsigned task = threadIdx.x; task < matrices * down * across; task += THREADS) {
        const unsigned matrix = divide(task, args.tasks_reciprocal), rest = task - matrix * down * across;
        const unsigned row = divide(rest, args.across_reciprocal), column = rest - row * across;
        // In bytes, so that an address is the sum of one of these and of a step that the warp has in common.
        unsigned rows[TM], columns[TN];
#pragma unroll
        for (int i = 0; i < TM; ++i) rows[i] = in_a.byte(matrix, min(row + i * down, m - 1), 0);
#pragma unroll
        for (int j = 0; j < TN; ++j) columns[j] = in_b.byte(matrix, 0, min(column + j * across, n - 1));

        Math sums[TM][TN] = {};
        const char *a = memory, *b = memory;
#pragma unroll 2
        for (unsigned p = 0; p < k; ++p, a += (unsigned)in_a.column * sizeof(Input), b += (unsigned)in_b.row * sizeof(Input)) {
            Math x[TM], y[TN];
#pragma unroll
            for (int i = 0; i < TM; ++i) x[i] = convert<Math>(*(const Input*)(a + rows[i]));
#pragma unroll
            for (int j = 0; j < TN; ++j) y[j] = convert<Math>(*(const Input*)(b + columns[j]));
#pragma unroll
            for (int i = 0; i < TM; ++i)
#pragma unroll
                for (int j = 0; j < TN; ++j) multiply_add(sums[i][j], x[i], y[j]);
        }

        Math* const result = d + matrix * (unsigned)in_d.matrix_pitch;
#pragma unroll
        for (int i = 0; i < TM; ++i)
#pragma unroll
            for (int j = 0; j < TN; ++j) {
                const unsigned r = row + i * down, c = column + j * across;
                if (r < m && c < n) result[r * (unsigned)in_d.row + c * (unsigned)in_d.column] = sums[i][j];
            }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) small_generic(const Arguments args) {
    extern __shared__ Bytes<16> memory[];
    Input* const a = (Input*)((char*)memory + (unsigned)args.shared[0].start);
    Input* const b = (Input*)((char*)memory + (unsigned)args.shared[1].start);
    Math* const d = (Math*)((char*)memory + (unsigned)args.shared[2].start);
    const i64 first = blockIdx.x * args.group;
    const unsigned matrices = min(args.group, args.batch - first);
    fetch(a, args.shared[0], args.operands.a + first * args.global[0].matrix, args.global[0], matrices);
    fetch(b, args.shared[1], args.operands.b + first * args.global[1].matrix, args.global[1], matrices);
    end_copy_group();
    await_copies<0>();
    if (is_complex<Input> && args.operands.conjugated & 1) conjugate_all(a, b);
    if (is_complex<Input> && args.operands.conjugated & 2) conjugate_all(b, d);

    if (args.tile_size == 1) multiply<1, 1>(args, (const char*)memory, d, matrices);
    else if (args.tile_size == 4) multiply<2, 2>(args, (const char*)memory, d, matrices);
    else if (args.tile_size == 8) multiply<4, 2>(args, (const char*)memory, d, matrices);
    else if constexpr (sizeof(Math) < 16) multiply<4, 4>(args, (const char*)memory, d, matrices);
    __syncthreads();

    const Dest* const addends = args.operands.c + first * args.global[3].matrix;
    Dest* const results = args.operands.dest + first * args.global[2].matrix;
    walk(args.shared[2], matrices, [&](unsigned shared, auto global, auto lanes) {
        store_results<decltype(lanes)::value>(results + global(args.global[2]), d + shared, true, args.operands.has_c,
                                              addends + global(args.global[3]), args.operands);
    });
}
