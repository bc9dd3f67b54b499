// A contraction with a k of at most 32, whose result is written once, in whatever order its axes lie.
//
// The rows of the result are all its axes that A has, counted as one, and the columns those that B has. A block
// loads all of k for a tile's columns, and then goes down several tiles, loading one's rows while it multiplies the
// one before in register tiles.
// The host defines the type Element, AXES, THREADS, a thread's tile TM x TN, ACROSS, the threads along a row, and
// SCALED, HAS_C, CONJUGATES_ROWS and CONJUGATES_COLUMNS.

constexpr int ROWS = THREADS / ACROSS * TM, COLUMNS = ACROSS * TN;
constexpr int PADDING = 16 / sizeof(Element);

struct Side {
    i64 count, k_stride;
    i64 extent[AXES], in_factor[AXES], in_result[AXES];  // axis 0 is the result's fastest
};

struct Arguments {
    Operands operands;  // a is the factor of the rows, and c lies as dest does
    i64 k, tiles;  // that a block goes down
    Side rows, columns;
};

struct alignas(16) Column { Element lane[TM]; };  // of a thread's tile of the rows' factor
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
template <int LINES> DEVICE void fetch(Element* tile, const Element* factor, const Side& side, const Offsets* offsets, int k) {
    auto copy = [&](int line, int p) {
        copy_async<sizeof(Element)>(tile + p * (LINES + PADDING) + line, factor + offsets[line].in_factor + p * side.k_stride);
    };
    if (side.k_stride != 1) {
        for (int p = threadIdx.x / LINES; p < k; p += THREADS / LINES) copy(threadIdx.x % LINES, p);
    } else if (threadIdx.x % 32 < k) {
#pragma unroll 4
        for (int line = threadIdx.x / 32; line < LINES; line += THREADS / 32) copy(line, threadIdx.x % 32);
    }
    end_copy_group();
}

// A thread's columns are interleaved with its neighbours', so that they store runs of the result together.
DEVICE void multiply(const Arguments& args, const Element* a, const Element* b, const Offsets* rows, const Offsets* columns) {
    const int k = args.k, row = threadIdx.x / ACROSS * TM, column = threadIdx.x % ACROSS;
    Element sums[TM][TN] = {};
#pragma unroll 4
    for (int p = 0; p < k; ++p) {
        const Column x = *(const Column*)(a + p * (ROWS + PADDING) + row);
#pragma unroll
        for (int j = 0; j < TN; ++j) {
            const Element y = conjugate(b[p * (COLUMNS + PADDING) + column + j * ACROSS], CONJUGATES_COLUMNS);
#pragma unroll
            for (int i = 0; i < TM; ++i) multiply_add(sums[i][j], conjugate(x.lane[i], CONJUGATES_ROWS), y);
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
            Element value = SCALED ? times_scalar(sums[i][j], args.operands.alpha) : sums[i][j];
            if constexpr (HAS_C) value = value + times_scalar(args.operands.c[down + across[j]], args.operands.beta);
            args.operands.dest[down + across[j]] = value;
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 512 / THREADS) shallow(const Arguments args) {
    extern __shared__ Bytes<16> memory[];
    const int k = args.k;
    Offsets* const columns = (Offsets*)memory;
    auto rows = [&](int tile) { return columns + COLUMNS + tile % 3 * ROWS; };
    Element* const b = (Element*)(columns + COLUMNS + 3 * ROWS);
    auto a = [&](int tile) { return b + k * (COLUMNS + PADDING + tile % 2 * (ROWS + PADDING)); };

    i64 number = blockIdx.x;
    const i64 first_column = COLUMNS * take_index(number, (args.columns.count + COLUMNS - 1) / COLUMNS);
    const i64 first_row = number * args.tiles * ROWS;
    const int tiles = min(args.tiles, (args.rows.count - first_row + ROWS - 1) / ROWS);
    auto locate = [&](int tile) {
        if (threadIdx.x < ROWS) rows(tile)[threadIdx.x] = offsets_of(args.rows, first_row + tile * ROWS + threadIdx.x);
    };
    if (threadIdx.x < COLUMNS) columns[threadIdx.x] = offsets_of(args.columns, first_column + threadIdx.x);
    locate(0);
    locate(1);
    __syncthreads();
    fetch<COLUMNS>(b, args.operands.b, args.columns, columns, k);
    fetch<ROWS>(a(0), args.operands.a, args.rows, rows(0), k);

    // Each barrier frees the buffer and the offsets of the tile before.
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
        await_copies<0>();
        if (tile + 1 < tiles) fetch<ROWS>(a(tile + 1), args.operands.a, args.rows, rows(tile + 1), k);
        if (tile + 2 < tiles) locate(tile + 2);
        multiply(args, a(tile), b, rows(tile), columns);
    }
}
