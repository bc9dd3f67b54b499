// Products, or copies, of small blocks from a table. A warp makes one tile of a block, and needs no other thread.
// The table has three parts: each tile's block, BLOCK_WORDS for each block, and TERM_WORDS for each product.

struct Strided { i64 offset, row_stride, column_stride; };
struct Block { i64 rows, columns, first_tile, first_term, terms; Strided dest, c; };
struct Term { i64 k; Strided a, b; };
struct Arguments {
    const TypeA* a;
    const TypeB* b;
    const TypeD* c;
    TypeD* dest;
    const i64* table;
    i64 tiles, blocks;
    i64 conjugated;  // a bit for each of a, b, c and dest
    i64 scaled, has_c;
    double alpha[2], beta[2];
};
static_assert(sizeof(Block) == 8 * BLOCK_WORDS && sizeof(Term) == 8 * TERM_WORDS && sizeof(Arguments) == 8 * WORDS);

// A warp's lanes lie as 4 x 8, and each takes every fourth row and eighth column of the tile.
constexpr int LANE_ROWS = 4, LANE_COLUMNS = 8, ROWS = TILE / LANE_ROWS, COLUMNS = TILE / LANE_COLUMNS;

DEVICE i64 at(const Strided& matrix, i64 row, i64 column) {
    return matrix.offset + row * matrix.row_stride + column * matrix.column_stride;
}

extern "C" __global__ void __launch_bounds__(THREADS) grouped(const Arguments p) {
    const i64 tile = ((i64)blockIdx.x * THREADS + threadIdx.x) / 32;
    if (tile >= p.tiles) return;
    const Block* const blocks = (const Block*)(p.table + p.tiles);
    const Term* const terms = (const Term*)(blocks + p.blocks);
    const Block block = blocks[p.table[tile]];
    const int lane = threadIdx.x % 32, number = tile - block.first_tile, across = (block.columns + TILE - 1) / TILE;
    const int top = number / across * TILE + lane / LANE_COLUMNS, left = number % across * TILE + lane % LANE_COLUMNS;
    if (top >= block.rows || left >= block.columns) return;

    Sums sums[ROWS][COLUMNS] = {};
    for (i64 t = 0; t < block.terms; ++t) {
        const Term term = terms[block.first_term + t];
        for (int k = 0; k < term.k; ++k) {
            // Beyond the block's edge the last row and column are read again, and those sums are dropped.
            Sums x[ROWS], y[COLUMNS];
#pragma unroll
            for (int i = 0; i < ROWS; ++i) {
                const i64 row = min((i64)top + i * LANE_ROWS, block.rows - 1);
                x[i] = conjugate(convert<Sums>(p.a[at(term.a, row, k)]), p.conjugated & 1);
            }
#pragma unroll
            for (int j = 0; j < COLUMNS; ++j) {
                const i64 column = min((i64)left + j * LANE_COLUMNS, block.columns - 1);
                y[j] = conjugate(convert<Sums>(p.b[at(term.b, k, column)]), p.conjugated & 2);
            }
#pragma unroll
            for (int i = 0; i < ROWS; ++i)
#pragma unroll
                for (int j = 0; j < COLUMNS; ++j) sums[i][j] = sums[i][j] + x[i] * y[j];
        }
    }

#pragma unroll
    for (int i = 0; i < ROWS; ++i)
#pragma unroll
        for (int j = 0; j < COLUMNS; ++j) {
            const int row = top + i * LANE_ROWS, column = left + j * LANE_COLUMNS;
            if (row >= block.rows || column >= block.columns) continue;
            const TypeD c = p.has_c ? conjugate(p.c[at(block.c, row, column)], p.conjugated & 4) : TypeD{};
            Finish value = convert<Finish>(sums[i][j]);
            if (p.scaled) value = times_scalar(value, p.alpha);
            if (p.has_c) value = value + times_scalar(convert<Finish>(c), p.beta);
            // A block without any product is a copy of its C.
            p.dest[at(block.dest, row, column)] = conjugate(block.terms ? convert<TypeD>(value) : c, p.conjugated & 8);
        }
}
