// Runs of A's rows, each by its own matrix of B, on Hopper's warpgroup instructions. Input is a half type or int8.
//
// Blocks stay on their SMs and take tiles of 128 x 256 in turn. One thread has the tensor memory accelerator fill STAGES
// buffers with 128 bytes along k, and two warpgroups multiply 64 rows each. The CLUSTER blocks of a cluster take tiles
// below one another, and each fetches a share of B for all.
// The host also defines the type Dest, MOST_GROUPS, IS_INTEGER, IS_BFLOAT16, and B_ALONG_K, which is B's order.

constexpr int ROWS = 128, COLUMNS = 256, LINE_BYTES = 128, TERMS = LINE_BYTES / sizeof(Input);
constexpr int A_BYTES = ROWS * LINE_BYTES, B_BYTES = COLUMNS * LINE_BYTES, STAGE_BYTES = A_BYTES + B_BYTES;
constexpr int BOX_COLUMNS = B_ALONG_K ? COLUMNS / CLUSTER : TERMS;
constexpr int BAND = 16 / CLUSTER;  // tiles go down so many rows of tiles before they go across, to stay in the L2 cache

struct alignas(64) TensorMap { u64 words[16]; };
struct Group {
    int end;  // of its tiles, counted through all groups
    int rows, first_row, matrix;
    int modulus;  // by which an int8 result is reduced
};
struct Arguments {
    TensorMap a, b;
    Dest* d;
    double alpha;
    i64 ldd, n, k, tiles;
    Group groups[MOST_GROUPS];
};

struct Shared {
    char stages[STAGES][STAGE_BYTES];
    Bytes<16> results[8][16][LINE_BYTES / 16 + 1];  // each warp's rows, on their way out
    u64 full[STAGES], empty[STAGES];                // barriers
};

DEVICE unsigned address_of(const void* shared) { return __cvta_generic_to_shared(shared); }

DEVICE void wait(const u64& barrier, int parity) {
    for (int is_done = 0; !is_done;)
        asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
                     : "=r"(is_done) : "r"(address_of(&barrier)), "r"(parity) : "memory");
}

DEVICE void arrive(u64& barrier, int block) {
    asm volatile("{.reg .b32 other; mapa.shared::cluster.u32 other, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [other];}"
                 ::"r"(address_of(&barrier)), "r"(block) : "memory");
}

DEVICE void synchronize_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

#define FETCH "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
template <int BLOCKS> DEVICE void fetch(void* dest, const TensorMap& map, int x, int y, int z, u64& barrier) {
    const unsigned shared = address_of(dest), done = address_of(&barrier);
    if constexpr (BLOCKS == 1)
        asm volatile(FETCH " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(done) : "memory");
    else
        asm volatile(FETCH ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;"
                     ::"r"(shared), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(done), "h"((unsigned short)((1 << BLOCKS) - 1)) : "memory");
}

// Of lines that are swizzled in 128 bytes. Eight of them follow each other, and the next box lies `box_bytes` further.
DEVICE u64 matrix_descriptor(const void* start, int box_bytes) {
    return (address_of(start) & 0x3ffff) >> 4 | (u64)(box_bytes >> 4) << 16 | (u64)(8 * LINE_BYTES >> 4) << 32 | 1ull << 62;
}

#if IS_INTEGER
#define SHAPE "m64n256k32.s32.s8.s8"
#define FLAGS ""
#else
#if IS_BFLOAT16
#define SHAPE "m64n256k16.f32.bf16.bf16"
#else
#define SHAPE "m64n256k16.f32.f16.f16"
#endif
#define FLAGS ", 1, 1, 0, %131"
#endif
#define TEN(p) "%" #p "0, %" #p "1, %" #p "2, %" #p "3, %" #p "4, %" #p "5, %" #p "6, %" #p "7, %" #p "8, %" #p "9, "
#define NAMES TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11) "%120, %121, %122, %123, %124, %125, %126, %127"
#define FOUR(i) "+r"(sums[i]), "+r"(sums[i + 1]), "+r"(sums[i + 2]), "+r"(sums[i + 3])
#define THIRTY_TWO(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12), FOUR(i + 16), FOUR(i + 20), FOUR(i + 24), FOUR(i + 28)
#define SUMS THIRTY_TWO(0), THIRTY_TWO(32), THIRTY_TWO(64), THIRTY_TWO(96)

// Starts on 32 bytes along k. `sums` are the bits of floats or ints.
DEVICE void multiply(int (&sums)[128], u64 a, u64 b, bool adds) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %130, 0; wgmma.mma_async.sync.aligned." SHAPE " {" NAMES "}, %128, %129, p" FLAGS ";}"
                 : SUMS : "l"(a), "l"(b), "r"((int)adds), "n"(!B_ALONG_K));
}

// Walks the tiles of this block, and the ring of stages.
struct Cursor {
    int number = blockIdx.x / CLUSTER, group = 0, top, left, stage = 0, parity = 0;

    DEVICE bool next_tile(const Arguments& args) {
        if (number >= args.tiles) return false;
        while (number >= args.groups[group].end) ++group;
        const int within = number - (group ? args.groups[group - 1].end : 0), across = (args.n + COLUMNS - 1) / COLUMNS;
        const int down = (args.groups[group].rows + CLUSTER * ROWS - 1) / (CLUSTER * ROWS);
        const int band = within / (BAND * across), rest = within % (BAND * across), height = min(BAND, down - band * BAND);
        top = ((band * BAND + rest % height) * CLUSTER + blockIdx.x % CLUSTER) * ROWS;
        left = (band % 2 ? across - 1 - rest / height : rest / height) * COLUMNS;
        number += gridDim.x / CLUSTER;
        return true;
    }
    DEVICE void next_stage() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }
};

// Elements beyond a matrix arrive as zeros. Rows beyond a group are those of another, and their sums are dropped.
DEVICE void produce(const Arguments& args, Shared& shared) {
    for (Cursor at; at.next_tile(args);) {
        const Group& group = args.groups[at.group];
        for (int term = 0; term < args.k; term += TERMS, at.next_stage()) {
            u64& full = shared.full[at.stage];
            wait(shared.empty[at.stage], at.parity ^ 1);
            asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address_of(&full)), "n"(STAGE_BYTES) : "memory");
            fetch<1>(shared.stages[at.stage], args.a, term, group.first_row + at.top, 0, full);
            for (int first = blockIdx.x % CLUSTER * BOX_COLUMNS; first < COLUMNS; first += CLUSTER * BOX_COLUMNS) {
                const int column = at.left + first;
                fetch<CLUSTER>(shared.stages[at.stage] + A_BYTES + first * LINE_BYTES, args.b, B_ALONG_K ? term : column,
                               B_ALONG_K ? column : term, group.matrix, full);
            }
        }
    }
}

DEVICE Dest finished(int sum, float alpha, int modulus, int reciprocal) {
#if IS_INTEGER
    if constexpr (same<Dest, int>) return sum;
    const int residue = sum - modulus * __mulhi(sum, reciprocal);  // above -modulus / 2, and below 1.5 moduli
    return residue > 127 ? residue - modulus : residue;
#else
    return convert<Dest>(__int_as_float(sum) * alpha);
#endif
}

// A warp writes its 16 rows, 128 bytes of each at a time.
DEVICE void store(const Arguments& args, Shared& shared, const Cursor& at, int warp, const int (&sums)[128]) {
    constexpr int RUN = LINE_BYTES / sizeof(Dest), LANES = 16 / sizeof(Dest);
    struct alignas(2 * sizeof(Dest)) Pair { Dest first, second; };
    const Group& group = args.groups[at.group];
    const int lane = threadIdx.x % 32, modulus = group.modulus, reciprocal = same<Dest, int8> ? ~0u / modulus : 0;
    const float alpha = args.alpha;
    auto& staged = shared.results[warp];
#pragma unroll
    for (int first = 0; first < COLUMNS; first += RUN) {
#pragma unroll
        for (int i = 0; i < RUN / 2; i += 2) {
            const int* const two = sums + first / 2 + i;
            ((Pair*)staged[lane / 4 + i % 4 * 4])[i / 4 * 4 + lane % 4] = {finished(two[0], alpha, modulus, reciprocal), finished(two[1], alpha, modulus, reciprocal)};
        }
        __syncwarp();
#pragma unroll
        for (int line = lane / 8, turn = 0; turn < 4; ++turn, line += 4) {
            const int row = at.top + 16 * warp + line, column = at.left + first + lane % 8 * LANES;
            if (row < group.rows && column < args.n) *(int4*)(args.d + (group.first_row + row) * args.ldd + column) = *(int4*)&staged[line][lane % 8];
        }
        __syncwarp();
    }
}

DEVICE void consume(const Arguments& args, Shared& shared, int warp) {
    const auto release = [&](int stage) {
        if (threadIdx.x % 128 < CLUSTER) arrive(shared.empty[stage], threadIdx.x % 128);
    };
    int sums[128];
    for (Cursor at; at.next_tile(args);) {
        if (at.top + warp / 4 * 64 >= args.groups[at.group].rows) {
            for (int term = 0; term < args.k; term += TERMS, at.next_stage()) {
                wait(shared.full[at.stage], at.parity);
                // No warp may fall a whole ring behind the one that releases.
                asm volatile("bar.sync %0, 128;" ::"r"(1 + warp / 4) : "memory");
                release(at.stage);
            }
            continue;
        }
        int previous = 0;
        for (int term = 0; term < args.k; term += TERMS, at.next_stage()) {
            wait(shared.full[at.stage], at.parity);
            const u64 a = matrix_descriptor(shared.stages[at.stage] + warp / 4 * (A_BYTES / 2), 16);
            const u64 b = matrix_descriptor(shared.stages[at.stage] + A_BYTES, B_ALONG_K ? 16 : BOX_COLUMNS * LINE_BYTES);
            asm volatile("wgmma.fence.sync.aligned;" : SUMS :: "memory");
#pragma unroll
            for (int step = 0; step < 4; ++step) multiply(sums, a + 2 * step, b + step * (B_ALONG_K ? 2 : LINE_BYTES), term || step);
            asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
            if (term) release(previous);
            previous = at.stage;
        }
        asm volatile("wgmma.wait_group.sync.aligned 0;" : SUMS :: "memory");
        release(previous);
        store(args, shared, at, warp, sums);
    }
}

extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(384, 1) wgmma(const __grid_constant__ Arguments args) {
    extern __shared__ char memory[];
    static_assert(sizeof(Shared) + 1024 <= SHARED_BYTES && sizeof(Arguments) == PARAMETER_BYTES);
    Shared& shared = *(Shared*)(memory + -address_of(memory) % 1024);  // where the swizzle's pattern starts
    if (threadIdx.x < STAGES) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(address_of(shared.full + threadIdx.x)));
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address_of(shared.empty + threadIdx.x)), "n"(2 * CLUSTER));
        asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
    }
    synchronize_cluster();
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (warp < 4) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (threadIdx.x == 0) produce(args, shared);
        __syncwarp();
        synchronize_cluster();  // a block's barriers must outlast the others' arrivals
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        consume(args, shared, warp - 4);
        synchronize_cluster();
    }
}
