// A table of tiles without tensor cores: for copies, mixed types, and cards that are slow in float64.
// A warp makes one tile of up to TILE x TILE, and needs no other thread. The host also defines THREADS and the type Sums.

struct Arguments {
    Operands operands;
    const Tile* tiles;
    const Term* terms;  // all but each tile's first
    i64 count;
};

// A warp's lanes lie as 4 x 8, and each takes every fourth row and eighth column of the tile.
constexpr int LANE_ROWS = 4, LANE_COLUMNS = 8, ROWS = TILE / LANE_ROWS, COLUMNS = TILE / LANE_COLUMNS;

extern "C" __global__ void __launch_bounds__(THREADS) grouped(const Arguments args) {
    const i64 number = ((i64)blockIdx.x * THREADS + threadIdx.x) / 32;
    if (number >= args.count) return;
    const Operands& operands = args.operands;
    const Tile tile = args.tiles[number];
    const int lane = threadIdx.x % 32, top = tile.top + lane / LANE_COLUMNS, left = tile.left + lane % LANE_COLUMNS;
    const int bottom = tile.top + tile.rows, right = tile.left + tile.columns;
    if (top >= bottom || left >= right) return;

    Sums sums[ROWS][COLUMNS] = {};
    for (Term term = tile.term; !COPIES; term = args.terms[term.next]) {
        for (int k = 0; k < term.k; ++k) {
            // Beyond the tile's edge the last row and column are read again, and those sums are dropped.
            Sums x[ROWS], y[COLUMNS];
#pragma unroll
            for (int i = 0; i < ROWS; ++i)
                x[i] = conjugate(convert<Sums>(operands.a[term.a.at(min(top + i * LANE_ROWS, bottom - 1), k)]), operands.conjugated & 1);
#pragma unroll
            for (int j = 0; j < COLUMNS; ++j)
                y[j] = conjugate(convert<Sums>(operands.b[term.b.at(k, min(left + j * LANE_COLUMNS, right - 1))]), operands.conjugated & 2);
#pragma unroll
            for (int i = 0; i < ROWS; ++i)
#pragma unroll
                for (int j = 0; j < COLUMNS; ++j) sums[i][j] = sums[i][j] + x[i] * y[j];
        }
        if (term.next < 0) break;
    }

#pragma unroll
    for (int i = 0; i < ROWS; ++i)
#pragma unroll
        for (int j = 0; j < COLUMNS; ++j) {
            const int row = top + i * LANE_ROWS, column = left + j * LANE_COLUMNS;
            if (row >= bottom || column >= right) continue;
            const i64 in_dest = tile.dest.at(row, column), in_c = tile.c.at(row, column);
            if (COPIES) operands.dest[in_dest] = conjugate(operands.c[in_c], (operands.conjugated ^ operands.conjugated >> 1) & 4);
            else operands.store(sums[i][j], in_dest, in_c);
        }
}
