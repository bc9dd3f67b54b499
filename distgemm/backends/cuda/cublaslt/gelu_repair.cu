// cuBLASLt's GELU gives NaN for -inf, and infinity above half of float's range. This kernel reads the result, and
// computes every such entry anew. The text before it defines the types A, B and Dest.

constexpr int THREADS = 256, LANES = 8, TURNS = 4;
enum { DEST, LEFT, RIGHT, ADDEND, BIAS, A_SCALE, B_SCALE, OPERANDS };

struct Arguments {
    char* address[OPERANDS];  // null for an absent operand
    double alpha, beta;
    i64 vectors, lines, batch, k;  // the result has `batch` matrices of `lines` lines of `vectors` aligned vectors
    i64 stride[OPERANDS][4];       // in elements: along the batch, the lines, a line, and k
};
struct alignas(16) Vector { Dest lane[LANES]; };

struct Place {
    i64 matrix, line, entry;
    template <class T> DEVICE T* in(const Arguments& args, int operand) const {
        const i64* stride = args.stride[operand];
        return (T*)args.address[operand] + matrix * stride[0] + line * stride[1] + entry * stride[2];
    }
    template <class T> DEVICE float value(const Arguments& args, int operand, float if_absent) const {
        return args.address[operand] ? widen(*in<T>(args, operand)) : if_absent;
    }
};

DEVICE bool is_suspect(Dest result) {
    const float x = widen(result);
    return same<Dest, bfloat16> ? !isfinite(x) : x != x;
}

DEVICE Dest recomputed(const Arguments& args, Place place) {
    const A* a = place.in<A>(args, LEFT);
    const B* b = place.in<B>(args, RIGHT);
    float x = 0;
    for (i64 term = 0; term < args.k && x == x; ++term, a += args.stride[LEFT][3], b += args.stride[RIGHT][3])
        x += widen(*a) * widen(*b);
    x = x * place.value<float>(args, A_SCALE, 1) * place.value<float>(args, B_SCALE, 1) * (float)args.alpha;
    if (args.address[ADDEND]) x += (float)args.beta * place.value<Dest>(args, ADDEND, 0);
    x += place.value<Dest>(args, BIAS, 0);
    x = x < -40 ? -40 : x;  // the same result, but not infinity over infinity
    return convert<Dest>(x / (1 + expf(-1.5957691216f * (x + 0.044715f * x * x * x))));
}

// The place of a thread's vector. They go backwards, because the end of the result is still in the cache.
// Threads beyond the start of the result get a negative line.
DEVICE Place place_of(const Arguments& args, int turn) {
    i64 number = args.vectors * args.lines * args.batch - 1 - (((i64)blockIdx.x * TURNS + turn) * THREADS + threadIdx.x);
    if (number < 0) return {0, -1, 0};
    const i64 first = LANES * take_index(number, args.vectors), line = take_index(number, args.lines);
    return {number, line, first};
}

extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS) gelu_repair(const Arguments args) {
    Vector vectors[TURNS] = {};
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn)
        if (const Place place = place_of(args, turn); place.line >= 0) vectors[turn] = *(Vector*)place.in<Dest>(args, DEST);
    unsigned suspects = 0;
#pragma unroll
    for (int bit = 0; bit < TURNS * LANES; ++bit)
        suspects |= (unsigned)is_suspect(vectors[bit / LANES].lane[bit % LANES]) << bit;
    for (; suspects; suspects &= suspects - 1) {
        const int bit = __ffs(suspects) - 1;
        Place place = place_of(args, bit / LANES);
        place.entry += bit % LANES;
        *place.in<Dest>(args, DEST) = recomputed(args, place);
    }
}
