// A batch of mid-size products of one shape. Each matrix of the result is cut into tiles of about equal size.
// The host appends an ENTRY for each shape of tile.

struct Arguments {
    Operands operands;
    Tile whole;     // of the first product
    i64 stride[4];  // of A, B, D and C along the batch
    int down, across, rows, columns;  // the number of tiles, and their extents
};

template <class Shape> DEVICE void multiply(const Arguments& args) {
    const unsigned tiles = args.down * args.across, product = blockIdx.x / tiles, number = blockIdx.x % tiles;
    Tile tile = args.whole;
    tile.term.a.offset += product * args.stride[0], tile.term.b.offset += product * args.stride[1];
    tile.dest.offset += product * args.stride[2], tile.c.offset += product * args.stride[3];
    tile.top = number / args.across * args.rows, tile.left = number % args.across * args.columns;
    tile.rows = min(args.rows, tile.rows - tile.top), tile.columns = min(args.columns, tile.columns - tile.left);
    tile.term.next = -1;
    multiply_tile(Shape(), args.operands, tile, nullptr);
}

#define ENTRY(name, ...) \
    extern "C" __global__ void __launch_bounds__(__VA_ARGS__::THREADS, __VA_ARGS__::BLOCKS) name(const Arguments args) { multiply<__VA_ARGS__>(args); }
