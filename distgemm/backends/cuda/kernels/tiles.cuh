// One tile of any extents and strides, by one block. Slabs of SLAB terms pass through STAGES buffers of shared memory.
//
// The block has DOWN x ACROSS warps, each with TM x TN fragments. They take fragments in turn, so they share a small
// tile evenly.

template <int DOWN, int ACROSS, int TM, int TN, int SLAB, int STAGES, int BLOCKS_PER_SM> struct TileShape {
    static constexpr int THREADS = 32 * DOWN * ACROSS, BLOCKS = BLOCKS_PER_SM;
};

// A thread's share of a factor's slabs: one term of every GROUP-th line. Neighbouring threads read neighbours in memory.
template <int LINES, int SLAB, int PITCH, int GROUP> struct Fetcher {
    const Input* source;
    int lines, line, term, line_stride, term_stride;

    DEVICE Fetcher(const Input* first, int lines, int line_stride, int term_stride) : lines(lines), line_stride(line_stride), term_stride(term_stride) {
        const bool runs_along_k = abs(term_stride) <= abs(line_stride);
        line = runs_along_k ? threadIdx.x / SLAB : threadIdx.x % GROUP;
        term = runs_along_k ? threadIdx.x % SLAB : threadIdx.x / GROUP;
        source = first + (line * line_stride + term * term_stride);
    }

    // Terms beyond the `left` ones become zeros. Lines beyond the tile stay unset, and feed only sums that are never stored.
    DEVICE void fetch_next(Input* slab, int left) {
        const Input* from = source;
        slab += line * PITCH + term;
#pragma unroll
        for (int i = 0; i < LINES; i += GROUP, from += GROUP * line_stride)
            if (i < lines - line) copy_or_clear(slab + i * PITCH, from, term < left);
        source += SLAB * term_stride;
    }
};

template <int DOWN, int ACROSS, int TM, int TN, int SLAB, int STAGES, int BLOCKS>
DEVICE void multiply_tile(TileShape<DOWN, ACROSS, TM, TN, SLAB, STAGES, BLOCKS> shape, const Operands& operands, const Tile& tile, const Term* terms) {
    extern __shared__ Bytes<16> memory[];
    constexpr int TILE_ROWS = 8 * TM * DOWN, TILE_COLUMNS = 8 * TN * ACROSS, THREADS = shape.THREADS;
    // The pitches of lines in shared memory spread a fragment over the banks.
    constexpr int PITCH = SLAB + 4, RESULT_PITCH = TILE_COLUMNS + 8, STAGE = (TILE_ROWS + TILE_COLUMNS) * PITCH;
    const unsigned warp = __shfl_sync(~0u, threadIdx.x / 32, 0), line = threadIdx.x % 32 / 4, lane = threadIdx.x % 4;
    // The warps are turned from block to block, so that those with an extra fragment use different tensor cores.
    const unsigned turned = (warp + blockIdx.x / 4) % (DOWN * ACROSS), top = turned / ACROSS * 8, left = turned % ACROSS * 8;
    const int rows = (tile.rows - top + 8 * DOWN - 1) / (8 * DOWN), columns = (tile.columns - left + 8 * ACROSS - 1) / (8 * ACROSS);
    Wide sums[TM][TN][2] = {};

    for (Term term = tile.term;; term = terms[term.next]) {
        Fetcher<TILE_ROWS, SLAB, PITCH, THREADS / SLAB> a(operands.a + term.a.at(tile.top, 0), tile.rows, term.a.row, term.a.column);
        Fetcher<TILE_COLUMNS, SLAB, PITCH, THREADS / SLAB> b(operands.b + term.b.at(0, tile.left), tile.columns, term.b.column, term.b.row);
        // The first turns only fetch.
#pragma unroll 1
        for (int first = (1 - STAGES) * SLAB, stage = 0; first < term.k; first += SLAB) {
            if (first >= 0) await_copies<STAGES - 2>();  // also: every thread is done with the stage that is filled next
            if (const int unfetched = term.k - first - (STAGES - 1) * SLAB; unfetched > 0) {
                a.fetch_next((Input*)memory + stage, unfetched);
                b.fetch_next((Input*)memory + stage + TILE_ROWS * PITCH, unfetched);
            }
            end_copy_group();
            stage = stage < (STAGES - 1) * STAGE ? stage + STAGE : 0;
            if (first < 0) continue;
            const Input* const in_a = (Input*)memory + stage + (top + line) * PITCH + lane;
            const Input* const in_b = (Input*)memory + stage + (TILE_ROWS + left + line) * PITCH + lane;
#pragma unroll
            for (int p = 0; p < SLAB && first + p < term.k; p += 4) {
                Wide x[TM], y[TN];
#pragma unroll
                for (int i = 0; i < TM; ++i) x[i] = widened(in_a[8 * DOWN * i * PITCH + p], operands.conjugated & 1);
#pragma unroll
                for (int j = 0; j < TN; ++j) y[j] = widened(in_b[8 * ACROSS * j * PITCH + p], operands.conjugated & 2);
                add_terms(sums, x, y, rows, columns);
            }
        }
        __syncthreads();
        if (term.next < 0) break;
    }

    // The sums pass through shared memory, so that the result is written along its rows.
    Finish* const staged = (Finish*)memory;
#pragma unroll
    for (int i = 0; i < TM; ++i)
#pragma unroll
        for (int j = 0; j < TN; ++j)
#pragma unroll
            for (int half = 0; half < 2; ++half)
                if (i < rows && j < columns)
                    staged[(top + line + 8 * DOWN * i) * RESULT_PITCH + left + 8 * ACROSS * j + 2 * lane + half] = convert<Finish>(sums[i][j][half]);
    __syncthreads();

    // A thread keeps to one column.
    const int step = THREADS / tile.columns, column = threadIdx.x % tile.columns;
    int row = threadIdx.x / tile.columns;
    if (row >= step) return;
    const Finish* sum = staged + row * RESULT_PITCH + column;
    Dest* dest = operands.dest + tile.dest.at(tile.top + row, tile.left + column);
    const int dest_step = step * tile.dest.row, c_step = step * tile.c.row, end = tile.rows;
    if (!operands.has_c) {
#pragma unroll 4
        for (; row < end; row += step, sum += step * RESULT_PITCH, dest += dest_step) *dest = operands.result(*sum);
        return;
    }
    constexpr int LOADS = 8;  // loads that precede any store, since C may be the destination
    for (const Dest* c = operands.c + tile.c.at(tile.top + row, tile.left + column); row < end;) {
        Dest addends[LOADS];
#pragma unroll
        for (int i = 0; i < LOADS; ++i, c += c_step) addends[i] = row + i * step < end ? *c : Dest{};
#pragma unroll
        for (int i = 0; i < LOADS; ++i, row += step, sum += step * RESULT_PITCH, dest += dest_step)
            if (row < end) *dest = operands.result(*sum, addends[i]);
    }
}
