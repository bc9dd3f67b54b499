// A thin result with a very long k, such as the overlaps of two blocks of vectors. It takes two launches.
//
// In the first, warps take runs of k in turn, each through shared memory of its own, and a block leaves the sums of its
// part of k for one tile. The second adds the parts. Every sum has a fixed order.
// The host also defines THREADS, and appends an ENTRY for each shape of tile.

struct Arguments {
    Operands operands;
    Wide* parts;  // by row, column and part
    i64 m, n, k, part_count;
    i64 a_row, a_term, b_term, b_column, d_row, d_column, c_row, c_column;  // strides
};

constexpr int WARPS = THREADS / 32;

// Copies `lines` x `terms` of a tile of LINES x TERMS, in which further terms become zeros. A warp's lanes go ALONG the
// lines or across them.
template <int LINES, int TERMS, int PITCH, bool ALONG, bool IS_DENSE = false>
DEVICE void fetch(Input* tile, const Input* source, i64 line_stride, i64 term_stride, int lines, int terms) {
    constexpr int FAST = ALONG ? TERMS : LINES, SLOW = ALONG ? LINES : TERMS, LANES = FAST < 32 ? FAST : 32;
    const int fast = threadIdx.x % LANES, slow = threadIdx.x % 32 / LANES, line = ALONG ? slow : fast, term = ALONG ? fast : slow;
    source += line * line_stride + term * term_stride, tile += line * PITCH + term;
#pragma unroll
    for (int i = 0; i < SLOW; i += 32 / LANES, source += 32 / LANES * (ALONG ? line_stride : term_stride)) {
        asm("" : "+l"(source));  // or the compiler would hold every multiple of the stride in registers
#pragma unroll
        for (int j = 0; j < FAST; j += LANES)
            if ((ALONG ? i : j) < lines - line)
                copy_or_clear<IS_DENSE>(tile + (ALONG ? i * PITCH + j : j * PITCH + i), source + j * (ALONG ? term_stride : line_stride),
                                        (ALONG ? j : i) < terms - term);
    }
}

// The same for terms whose lines lie side by side without a gap. The lanes take as many whole terms as they can.
template <int TERMS, int PITCH> DEVICE void fetch_dense(Input* tile, const Input* source, int lines, int terms) {
    const int lane = threadIdx.x % 32, step = 32 / lines;
    if (lane >= step * lines) return;
    source += lane, tile += lane % lines * PITCH;
#pragma unroll 4
    for (int term = lane / lines; term < TERMS; term += step, source += step * lines) copy_or_clear<true>(tile + term, source, term < terms);
}

template <int LINES, int TERMS, int PITCH>
DEVICE void fetch(Input* tile, const Input* source, i64 line_stride, i64 term_stride, i64 lines, i64 terms) {
    const int rows = min(lines, (i64)LINES), depth = min(terms, (i64)TERMS);
    if (term_stride == 1) fetch<LINES, TERMS, PITCH, true, true>(tile, source, line_stride, 1, rows, depth);
    else if (line_stride == 1 && term_stride == rows) fetch_dense<TERMS, PITCH>(tile, source, rows, depth);
    else if (lines == 1 || abs(term_stride) <= abs(line_stride)) fetch<LINES, TERMS, PITCH, true>(tile, source, line_stride, term_stride, rows, depth);
    else fetch<LINES, TERMS, PITCH, false>(tile, source, line_stride, term_stride, rows, depth);
}

// Whether a factor is one aligned run, term after term.
DEVICE bool is_flat(const Input* source, i64 line_stride, i64 term_stride, i64 lines) {
    return term_stride == lines && (line_stride == 1 || lines == 1) && (i64)source % 16 == 0;
}

// Copies TERMS of such a factor as they lie, in whole vectors. Those after the first `terms` become zeros.
template <int TERMS> DEVICE void fetch_flat(Input* tile, const Input* source, int lines, i64 terms) {
    constexpr int LANES = 16 / sizeof(Input);
    const int count = min(terms, (i64)TERMS) * lines;
#pragma unroll 2
    for (int i = threadIdx.x % 32 * LANES; i < TERMS * lines; i += 32 * LANES)
        asm volatile("cp.async.ca.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"((unsigned)__cvta_generic_to_shared(tile + i)), "l"(source + i),
                     "r"(max(0, min(count - i, LANES)) * (int)sizeof(Input)));
}

// A tile of under 8 x 8 fills its fragment with SLICES of k side by side, and keeps the sums on the diagonal.
// IS_FLAT says that both factors are flat, and that the tile holds the whole result.
template <int ROWS, int COLUMNS, int TERMS, bool IS_FLAT> DEVICE void sum_part(const Arguments& args) {
    extern __shared__ Bytes<16> memory[];
    constexpr int WIDTH = ROWS < 8 ? ROWS : 8, SLICES = 8 / WIDTH, TM = ROWS / WIDTH, TN = COLUMNS / WIDTH, PITCH = TERMS + 4 * SLICES;
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    const unsigned down = (args.m + ROWS - 1) / ROWS, across = (args.n + COLUMNS - 1) / COLUMNS;
    const int part = blockIdx.x / (down * across), top = blockIdx.x % down * ROWS, left = blockIdx.x / down % across * COLUMNS;
    Input* const own = (Input*)memory + warp * (ROWS + COLUMNS) * PITCH;
    const auto staged_at = [&](int start, int lines, int line, int term) {
        line += lane / 4 % WIDTH, term += lane / 4 / WIDTH * 4 + lane % 4;
        return own[start * PITCH + (IS_FLAT ? term * lines + line : line * PITCH + term)];
    };
    const Input *const a = args.operands.a + top * args.a_row, *const b = args.operands.b + left * args.b_column;

    Wide sums[TM][TN][2] = {};
#pragma unroll 1
    for (i64 first = (part * WARPS + warp) * (i64)TERMS; first < args.k; first += args.part_count * WARPS * TERMS) {
        if constexpr (IS_FLAT) {
            fetch_flat<TERMS>(own, a + first * args.m, args.m, args.k - first);
            fetch_flat<TERMS>(own + ROWS * PITCH, b + first * args.n, args.n, args.k - first);
        } else {
            fetch<ROWS, TERMS, PITCH>(own, a + first * args.a_term, args.a_row, args.a_term, args.m - top, args.k - first);
            fetch<COLUMNS, TERMS, PITCH>(own + ROWS * PITCH, b + first * args.b_term, args.b_column, args.b_term, args.n - left, args.k - first);
        }
        asm volatile("cp.async.wait_all;" ::: "memory");
        __syncwarp();
#pragma unroll
        for (int p = 0; p < TERMS; p += 4 * SLICES) {
            Wide x[TM], y[TN];
#pragma unroll
            for (int i = 0; i < TM; ++i) x[i] = widened(staged_at(0, args.m, 8 * i, p), args.operands.conjugated & 1);
#pragma unroll
            for (int j = 0; j < TN; ++j) y[j] = widened(staged_at(ROWS, args.n, 8 * j, p), args.operands.conjugated & 2);
            add_terms(sums, x, y);
        }
        __syncwarp();
    }

    static_assert(sizeof(Wide[8][8]) <= (ROWS + COLUMNS) * PITCH * sizeof(Input));
    Wide(*const staged)[8][8] = (Wide(*)[8][8])memory;
#pragma unroll
    for (int i = 0; i < TM; ++i)
#pragma unroll
        for (int j = 0; j < TN; ++j) {
            __syncthreads();
            for (int half = 0; half < 2; ++half) staged[warp][lane / 4][lane % 4 * 2 + half] = sums[i][j][half];
            __syncthreads();
            const int r = threadIdx.x / 8, c = threadIdx.x % 8, row = top + 8 * i + r, column = left + 8 * j + c;
            if (r >= WIDTH || c >= WIDTH || row >= args.m || column >= args.n) continue;
            Wide sum = {};
#pragma unroll 1
            for (int each = 0; each < WARPS * SLICES; ++each) sum = sum + staged[each % WARPS][each / WARPS * WIDTH + r][each / WARPS * WIDTH + c];
            args.parts[(row * args.n + column) * args.part_count + part] = sum;
        }
}

// A tile of up to 16 rows holds the whole result. Larger ones have no registers for a flat factor's pitch either.
template <int ROWS, int COLUMNS, int TERMS> DEVICE void sum_part(const Arguments& args) {
    if constexpr (ROWS <= 16)
        if (is_flat(args.operands.a, args.a_row, args.a_term, args.m) && is_flat(args.operands.b, args.b_column, args.b_term, args.n))
            return sum_part<ROWS, COLUMNS, TERMS, true>(args);
    sum_part<ROWS, COLUMNS, TERMS, false>(args);
}

#define ENTRY(ROWS, COLUMNS, TERMS, BLOCKS_PER_SM)                                                                   \
    extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) tile_##ROWS##_##COLUMNS(const Arguments args) { \
        sum_part<ROWS, COLUMNS, TERMS>(args);                                                                        \
    }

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
