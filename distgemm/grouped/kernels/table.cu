// A table of tiles on the float64 tensor cores: a small one takes a warp, and a larger one a block.
// The host also defines the SHAPE of a block's tile, and the fields of WarpWork.

typedef SHAPE Shape;

struct Arguments {
    Operands operands;
    const Tile* tiles;
    const Term* terms;  // all but each tile's first
    i64 count;
};

// Starts to bring a matrix into the L2 cache, unless it is mostly gaps. Only whole vectors inside it are named.
template <class T> DEVICE void prefetch(const T* buffer, const Strided& matrix, int rows, int columns) {
#if __CUDA_ARCH__ >= 900
    const u64 first = (u64)(buffer + matrix.offset) + 15 & ~15, end = (u64)(buffer + matrix.at(rows - 1, columns - 1) + 1) & ~15;
    if (columns && rows && first < end && end - first <= min(3ll * rows * columns * sizeof(T), 131072ull))
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"((unsigned)(end - first)));
#endif
}

// A block's first tile asks for its whole factors, so that the later slabs and tiles find them in the cache.
extern "C" __global__ void __launch_bounds__(Shape::THREADS, Shape::BLOCKS) by_blocks(const Arguments args) {
    if (threadIdx.x == 0) {
        const Tile& tile = args.tiles[blockIdx.x];
        const Term& term = tile.term;
        if (!tile.left) prefetch(args.operands.a, {term.a.at(tile.top, 0), term.a.row, term.a.column}, tile.rows, term.k);
        if (!tile.top) prefetch(args.operands.b, {term.b.at(0, tile.left), term.b.row, term.b.column}, term.k, tile.columns);
    }
    const Tile tile = args.tiles[blockIdx.x];
    multiply_tile(Shape(), args.operands, tile, args.terms);
}

// The fragments come straight from global memory. The columns are dealt so that a store writes runs of four.
DEVICE void multiply_alone(const Operands& operands, const Tile& tile, const Term* terms) {
    const int line = threadIdx.x % 32 / 4, lane = threadIdx.x % 4, column = line / 2 + line % 2 * 4;
    const int m = __shfl_sync(~0u, tile.rows, 0), n = __shfl_sync(~0u, tile.columns, 0), rows = (m + 7) / 8, columns = (n + 7) / 8;
    Wide sums[SIDE][SIDE][2] = {};
    for (const Term* term = &tile.term;; term = terms + term->next) {
        const Strided in_a = term->a, in_b = term->b;
        const Input *a = operands.a + in_a.at(line, lane), *b = operands.b + in_b.at(lane, column);
#pragma unroll 1
        for (int left = __shfl_sync(~0u, term->k, 0); left > 0; left -= 4 * DEPTH) {
            Input x[DEPTH][SIDE] = {}, y[DEPTH][SIDE] = {};
#pragma unroll
            for (int p = 0; p < DEPTH; ++p, a += 4 * in_a.column, b += 4 * in_b.row) {
                if (4 * p + lane >= left) continue;
#pragma unroll
                for (int i = 0; i < SIDE; ++i) {
                    if (8 * i + line < m) x[p][i] = a[8 * i * in_a.row];
                    if (8 * i + column < n) y[p][i] = b[8 * i * in_b.column];
                }
            }
            __syncwarp();  // keeps all the loads ahead of the first product
#pragma unroll
            for (int p = 0; p < DEPTH; ++p) {
                if (4 * p >= left) break;
                Wide u[SIDE], v[SIDE];
#pragma unroll
                for (int i = 0; i < SIDE; ++i) u[i] = widened(x[p][i], operands.conjugated & 1), v[i] = widened(y[p][i], operands.conjugated & 2);
                add_terms(sums, u, v, rows, columns);
            }
        }
        if (__shfl_sync(~0u, term->next, 0) < 0) break;
    }

    const Strided in_dest = tile.dest, in_c = tile.c;
    Dest* dest = operands.dest + in_dest.at(line, lane);
    const Dest* c = operands.c + in_c.at(line, lane);
#pragma unroll
    for (int i = 0; i < SIDE; ++i, dest += 8 * in_dest.row, c += 8 * in_c.row) {
        if (8 * i + line >= m) break;
        const auto for_each = [&](auto act) {
#pragma unroll
            for (int j = 0; j < 2 * SIDE; ++j)
                if (4 * j + lane < n) act(j, sums[i][j / 2][j % 2]);
        };
        if (operands.has_c) {
            Dest addends[2 * SIDE];  // the loads precede any store, since C may be the destination
            for_each([&](int j, Wide) { addends[j] = c[4 * j * in_c.column]; });
            for_each([&](int j, Wide sum) { dest[4 * j * in_dest.column] = operands.result(sum, addends[j]); });
        } else {
            for_each([&](int j, Wide sum) { dest[4 * j * in_dest.column] = operands.result(sum); });
        }
    }
}

// A warp makes RUN whole matrices in turn, and first asks for all their factors.
extern "C" __global__ void __launch_bounds__(WARP_THREADS, WARPS_PER_SM * 32 / WARP_THREADS) by_warps(const Arguments args) {
    const i64 first = ((i64)blockIdx.x * WARP_THREADS / 32 + __shfl_sync(~0u, threadIdx.x / 32, 0)) * RUN;
    const int count = min(args.count - first, (i64)RUN), lane = threadIdx.x % 32;
    if (lane < count) {
        const Tile& tile = args.tiles[first + lane];
        prefetch(args.operands.a, tile.term.a, tile.rows, tile.term.k);
        prefetch(args.operands.b, tile.term.b, tile.term.k, tile.columns);
        if (args.operands.has_c) prefetch(args.operands.c, tile.c, tile.rows, tile.columns);
    }
    __syncwarp();
#pragma unroll 1
    for (int i = 0; i < count; ++i) multiply_alone(args.operands, args.tiles[first + i], args.terms);
}
