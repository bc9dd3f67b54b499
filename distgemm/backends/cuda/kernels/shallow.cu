// A contraction with a k of at most 32, whose result is written once, in whatever order its axes lie.
//
// The rows of the result are all its axes that A has, counted as one, and the columns those that B has. A block
// finds the offsets of a tile's rows and columns, loads all of k for them, and multiplies in register tiles.
// The host defines the type Element, AXES, THREADS, a thread's tile TM x TN, and ACROSS, the threads along a row.

constexpr int ROWS = THREADS / ACROSS * TM, COLUMNS = ACROSS * TN;
constexpr int PADDING = 16 / sizeof(Element);

struct Side {
    const Element* factor;
    i64 count, k_stride, conjugated;
    i64 extent[AXES], in_factor[AXES], in_result[AXES];  // axis 0 is the result's fastest
};

struct Arguments {
    const Element* c;  // lies as d does; null if there is none
    Element* d;
    double scalar[2][2];  // alpha and beta
    i64 k;
    Side rows, columns;
};

struct Offsets { i64 in_factor, in_result; };

// Lines beyond the last repeat it, so loads need no guard. Their offset in the result is negative.
DEVICE Offsets offsets_of(const Side& side, i64 line) {
    i64 number = min(line, side.count - 1);
    Offsets found = {0, 0};
#pragma unroll
    for (int axis = 0; axis < AXES && number; ++axis) {
        const i64 index = take_index(number, side.extent[axis]);
        found.in_factor += index * side.in_factor[axis];
        found.in_result += index * side.in_result[axis];
    }
    if (line >= side.count) found.in_result = -1;
    return found;
}

// Neighbouring threads read neighbouring elements: along k if the factor is contiguous so, and else across lines.
template <int LINES> DEVICE void load(Element* tile, const Side& side, const Offsets* offsets, int k) {
    if (side.k_stride == 1) {
        constexpr int WARPS = THREADS / 32;
        const int p = threadIdx.x % 32, first = threadIdx.x / 32;
        if (p >= k) return;
        Element values[LINES / WARPS];
#pragma unroll
        for (int i = 0; i < LINES / WARPS; ++i) values[i] = side.factor[offsets[first + i * WARPS].in_factor + p];
#pragma unroll
        for (int i = 0; i < LINES / WARPS; ++i)
            tile[p * (LINES + PADDING) + first + i * WARPS] = conjugate(values[i], side.conjugated);
    } else {
        constexpr int STEP = THREADS / LINES;
        const int line = threadIdx.x % LINES, first = threadIdx.x / LINES;
        const Element* source = side.factor + offsets[line].in_factor;
        Element values[32 / STEP];
#pragma unroll
        for (int i = 0; i < 32 / STEP; ++i)
            if (first + i * STEP < k) values[i] = source[(first + i * STEP) * side.k_stride];
#pragma unroll
        for (int i = 0; i < 32 / STEP; ++i)
            if (first + i * STEP < k) tile[(first + i * STEP) * (LINES + PADDING) + line] = conjugate(values[i], side.conjugated);
    }
}

template <class R> DEVICE void add_product(R& sum, R a, R b) { sum = fma(a, b, sum); }
template <class R> DEVICE void add_product(Complex<R>& sum, Complex<R> a, Complex<R> b) {
    sum.re = fma(-a.im, b.im, fma(a.re, b.re, sum.re));
    sum.im = fma(a.im, b.re, fma(a.re, b.im, sum.im));
}

extern "C" __global__ void __launch_bounds__(THREADS, 512 / THREADS) shallow(const Arguments args) {
    extern __shared__ Bytes<16> memory[];
    __shared__ Offsets rows[ROWS], columns[COLUMNS];
    const int k = args.k;
    Element* const a = (Element*)memory;
    Element* const b = a + k * (ROWS + PADDING);

    i64 tile_row = blockIdx.x;
    const i64 tile_column = take_index(tile_row, (args.columns.count + COLUMNS - 1) / COLUMNS);
    for (int line = threadIdx.x; line < ROWS + COLUMNS; line += THREADS) {
        if (line < ROWS) rows[line] = offsets_of(args.rows, tile_row * ROWS + line);
        else columns[line - ROWS] = offsets_of(args.columns, tile_column * COLUMNS + line - ROWS);
    }
    __syncthreads();
    load<ROWS>(a, args.rows, rows, k);
    load<COLUMNS>(b, args.columns, columns, k);
    __syncthreads();

    // A thread's columns are interleaved with its neighbours', so that they store runs of the result together.
    struct alignas(16) Rows { Element lane[TM]; };
    const int row = threadIdx.x / ACROSS * TM, column = threadIdx.x % ACROSS;
    Element sums[TM][TN] = {};
#pragma unroll 4
    for (int p = 0; p < k; ++p) {
        const Rows x = *(const Rows*)(a + p * (ROWS + PADDING) + row);
#pragma unroll
        for (int j = 0; j < TN; ++j) {
            const Element y = b[p * (COLUMNS + PADDING) + column + j * ACROSS];
#pragma unroll
            for (int i = 0; i < TM; ++i) add_product(sums[i][j], x.lane[i], y);
        }
    }

    i64 across[TN];
#pragma unroll
    for (int j = 0; j < TN; ++j) across[j] = columns[column + j * ACROSS].in_result;
#pragma unroll
    for (int i = 0; i < TM; ++i) {
        const i64 down = rows[row + i].in_result;
#pragma unroll
        for (int j = 0; j < TN; ++j) {
            if ((down | across[j]) < 0) continue;
            Element value = times_scalar(sums[i][j], args.scalar[0]);
            if (args.c) value = value + times_scalar(args.c[down + across[j]], args.scalar[1]);
            args.d[down + across[j]] = value;
        }
    }
}
