// A thin result with a very long k, such as the overlaps of two blocks of vectors. It takes two launches.
//
// In the first, warps take runs of k in turn, straight from global memory, and each block leaves the sums of its part
// of k for one tile. The second adds the parts. Every sum has a fixed order. The host also defines THREADS.

struct Arguments {
    Operands operands;
    Wide* parts;  // by row, column and part
    i64 m, n, k, part_count;
    i64 slices;  // a result of under 5 x 5 fills a fragment with so many runs of k, side by side
    i64 a_row, a_term, b_term, b_column, d_row, d_column, c_row, c_column;  // strides
};

constexpr int WARPS = THREADS / 32;

// Keeps the compiler from holding every multiple of a stride in registers.
DEVICE const char* opaque(const char* address) {
    asm("" : "+l"(address));
    __builtin_assume(__isGlobal(address));
    return address;
}

// A warp has ROWS x COLUMNS fragments, and loads DEPTH of each at once.
template <int ROWS, int COLUMNS, int DEPTH> DEVICE void sum_part(const Arguments& args) {
    __shared__ Wide staged[WARPS][8][8];
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    const int slices = ROWS * COLUMNS == 1 ? args.slices : 1, width = 8 / slices, line = lane / 4 % width;
    const unsigned down = (args.m + 8 * ROWS - 1) / (8 * ROWS), across = (args.n + 8 * COLUMNS - 1) / (8 * COLUMNS);
    const int part = blockIdx.x / (down * across), top = blockIdx.x % down * 8 * ROWS, left = blockIdx.x / down % across * 8 * COLUMNS;
    const int step = 4 * slices, run = DEPTH * step, own = lane / 4 / width * 4 + lane % 4;
    const i64 turn = args.part_count * WARPS * run, a_bytes = args.a_term * sizeof(Input), b_bytes = args.b_term * sizeof(Input);
    i64 first = (part * WARPS + warp) * (i64)run;

    // Beyond the matrix its last line is read again, and those sums are dropped.
    const Input *a[ROWS], *b[COLUMNS];
#pragma unroll
    for (int i = 0; i < ROWS; ++i) a[i] = args.operands.a + min((i64)top + 8 * i + line, args.m - 1) * args.a_row + (first + own) * args.a_term;
#pragma unroll
    for (int j = 0; j < COLUMNS; ++j) b[j] = args.operands.b + min((i64)left + 8 * j + line, args.n - 1) * args.b_column + (first + own) * args.b_term;

    const auto advance = [&](i64 terms) {
#pragma unroll
        for (int i = 0; i < ROWS; ++i) a[i] = (const Input*)opaque((const char*)a[i] + terms * a_bytes);
#pragma unroll
        for (int j = 0; j < COLUMNS; ++j) b[j] = (const Input*)opaque((const char*)b[j] + terms * b_bytes);
    };

    Wide sums[ROWS][COLUMNS][2] = {};
    const auto add_run = [&](auto depth, auto has_term) {
        constexpr int COUNT = decltype(depth)::value;
        Input x[COUNT][ROWS], y[COUNT][COLUMNS];
#pragma unroll
        for (int p = 0; p < COUNT; ++p, advance(step)) {
#pragma unroll
            for (int i = 0; i < ROWS; ++i) x[p][i] = has_term() ? *a[i] : Input{};
#pragma unroll
            for (int j = 0; j < COLUMNS; ++j) y[p][j] = has_term() ? *b[j] : Input{};
        }
        __syncwarp();  // keeps all the loads ahead of the first product
#pragma unroll
        for (int p = 0; p < COUNT; ++p) {
            Wide u[ROWS], v[COLUMNS];
#pragma unroll
            for (int i = 0; i < ROWS; ++i) u[i] = widened(x[p][i], args.operands.conjugated & 1);
#pragma unroll
            for (int j = 0; j < COLUMNS; ++j) v[j] = widened(y[p][j], args.operands.conjugated & 2);
            add_terms(sums, u, v);
        }
    };
#pragma unroll 1
    for (; first + run <= args.k; first += turn, advance(turn - run)) add_run(Count<DEPTH>(), [] { return true; });
#pragma unroll 1
    for (; first < args.k; first += step) add_run(Count<1>(), [&] { return first + own < args.k; });

#pragma unroll
    for (int i = 0; i < ROWS; ++i)
#pragma unroll
        for (int j = 0; j < COLUMNS; ++j) {
            __syncthreads();
            for (int half = 0; half < 2; ++half) staged[warp][lane / 4][lane % 4 * 2 + half] = sums[i][j][half];
            __syncthreads();
            const int r = threadIdx.x / 8, c = threadIdx.x % 8, row = top + 8 * i + r, column = left + 8 * j + c;
            if (r >= width || c >= width || row >= args.m || column >= args.n) continue;
            Wide sum = {};
#pragma unroll 1
            for (int each = 0; each < WARPS * slices; ++each) sum = sum + staged[each % WARPS][each / WARPS * width + r][each / WARPS * width + c];
            args.parts[(row * args.n + column) * args.part_count + part] = sum;
        }
}

#define ENTRY(name, rows, columns, loads, blocks_per_sm) \
    extern "C" __global__ void __launch_bounds__(THREADS, blocks_per_sm) name(const Arguments args) { \
        sum_part<rows, columns, loads>(args); \
    }
ENTRY(tile_0, ROWS_0, COLUMNS_0, DEPTH_0, BLOCKS_0)
ENTRY(tile_1, ROWS_1, COLUMNS_1, DEPTH_1, BLOCKS_1)
ENTRY(tile_2, ROWS_2, COLUMNS_2, DEPTH_2, BLOCKS_2)
ENTRY(tile_3, ROWS_3, COLUMNS_3, DEPTH_3, BLOCKS_3)

template <class T> DEVICE T from_other_lane(T x, int mask) {
    if constexpr (is_complex<T>) return {from_other_lane(x.re, mask), from_other_lane(x.im, mask)};
    else return __shfl_xor_sync(~0u, x, mask);
}

// A warp makes one element.
extern "C" __global__ void __launch_bounds__(THREADS) skinny(const Arguments args) {
    const int element = blockIdx.x * WARPS + threadIdx.x / 32, row = element / (int)args.n, column = element % (int)args.n;
    if (row >= args.m) return;
    Wide sum = {};
#pragma unroll 8
    for (int part = threadIdx.x % 32; part < args.part_count; part += 32) sum = sum + args.parts[element * args.part_count + part];
    for (int mask = 16; mask; mask /= 2) sum = sum + from_other_lane(sum, mask);
    if (threadIdx.x % 32 == 0) args.operands.store(sum, row * args.d_row + column * args.d_column, row * args.c_row + column * args.c_column);
}
