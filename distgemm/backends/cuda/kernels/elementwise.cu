// Copies, conversions and the epilog on strided arrays.
//
// The host defines the types Dest, Source, C, Bias, AScale, BScale and DScale (`absent` where unused),
// Math (`absent` for a plain conversion), and CONVERTS, WRAPS, ACCUMULATES, SCALED, GAINED, ACTIVATION and STRICT.

constexpr int AXES = 6;
constexpr int THREADS = 256;
enum { DEST, SOURCE, ADDEND, BIAS, A_SCALE, B_SCALE, D_SCALE, OPERANDS };

struct Arguments {
    char* address[OPERANDS];
    i64 stride[OPERANDS][AXES];  // in elements; axis 0 is the dest's fastest
    i64 extent[AXES];
    i64 axes;
    i64 conjugated;  // a bit for each operand
    i64 per_row;     // work items along axis 0
    i64 items;
    i64 parts, part_stride;  // the source is the sum of this many arrays, this far apart
    double scalar[3][2];  // alpha, beta and gain
};

template <class T> constexpr bool present = !same<T, absent>;
constexpr int WIDEST = sizeof(Dest) > sizeof(Source) ? sizeof(Dest) : sizeof(Source);
constexpr int LANES = 16 / WIDEST;  // elements that one thread handles
template <class T> struct alignas(sizeof(T) * LANES > 16 ? 16 : sizeof(T) * LANES) Vector { T lane[LANES]; };

struct Place {
    i64 index[AXES];
    DEVICE Place(const Arguments& args, i64 number, int first_axis) {
#pragma unroll
        for (int axis = 0; axis < AXES; ++axis) {
            const bool is_used = axis >= first_axis && axis < args.axes;
            index[axis] = !is_used ? 0 : axis == args.axes - 1 ? number : take_index(number, args.extent[axis]);
        }
    }
    template <class T> DEVICE T* row(const Arguments& args, int operand) const {
        T* start = (T*)args.address[operand];
#pragma unroll
        for (int axis = 1; axis < AXES; ++axis)
            if (axis < args.axes) start += index[axis] * args.stride[operand][axis];
        return start;
    }
};

template <class T> DEVICE bool is_vector(const T* first, i64 stride, i64 start, i64 extent) {
    return stride == 1 && start >= 0 && start + LANES <= extent && (u64)first % alignof(Vector<T>) == 0;
}

template <class T> DEVICE Vector<T> load(const Arguments& args, int operand, const Place& place, i64 start, i64 shift = 0) {
    Vector<T> values = {};
    if constexpr (present<T>) {
        const i64 stride = args.stride[operand][0];
        const T* first = place.row<T>(args, operand) + start * stride + shift;
        if (is_vector(first, stride, start, args.extent[0])) {
            values = *(const Vector<T>*)first;
        } else {
#pragma unroll
            for (int i = 0; i < LANES; ++i)
                if ((u64)(start + i) < (u64)args.extent[0]) values.lane[i] = first[i * stride];
        }
#pragma unroll
        for (int i = 0; i < LANES; ++i) values.lane[i] = conjugate(values.lane[i], args.conjugated >> operand & 1);
    }
    return values;
}

template <class M, class T> DEVICE M times(M x, T factor) {
    if constexpr (!present<T>) return x;
    else if constexpr (is_complex<T>) return x * convert<M>(factor);
    else return x * convert<typename RealOf<M>::type>(factor);
}

template <class M> DEVICE M plus(M x, M y) {
    if constexpr (same<M, int>) return (int)((unsigned)x + (unsigned)y);
    else return x + y;
}

template <class M, class T, class S, class Cc, class B, class As, class Bs, class Ds>
DEVICE T evaluate(const Arguments& args, T old, S source, Cc c, B bias, As a_scale, Bs b_scale, Ds d_scale) {
    if constexpr (!present<M>) {
        if constexpr (present<S>) return convert<T>(source);
        else return T{};
    } else {
        M x = {};
        if constexpr (present<S>) {
            if constexpr (WRAPS && !is_complex<S>) x = convert<M>(convert<int>(source));
            else x = convert<M>(source);
            x = times(times(x, a_scale), b_scale);
            if constexpr (SCALED) x = times_scalar(x, args.scalar[0]);
        }
        if constexpr (ACCUMULATES) x = plus(x, convert<M>(old));
        if constexpr (present<Cc>) x = plus(x, times_scalar(convert<M>(c), args.scalar[1]));
        if constexpr (present<B>) x = plus(x, convert<M>(bias));
        if constexpr (ACTIVATION == 1 && !is_complex<M>) x = x < 0 ? 0 : x;
        if constexpr (ACTIVATION == 2 && !is_complex<M>) {
            x = x < -40 ? (M)-40 : x;  // the same result, but not infinity over infinity
            x = x / (1 + exp((M)-1.5957691216057308 * (x + (M)0.044715 * x * x * x)));
        }
        x = times(x, d_scale);
        if constexpr (GAINED) x = times_scalar(x, args.scalar[2]);
        if constexpr (STRICT) return with_quiet_nan<T>(x);
        else return convert<T>(x);
    }
}

// Adds the further parts of a split k. Sums are made only in types that have arithmetic.
template <class S> DEVICE void add_parts(Vector<S>& sums, const Arguments& args, const Place& place, i64 start) {
    if constexpr (present<Math> && (is_complex<S> || same<S, double> || same<S, float> || same<S, int>)) {
#pragma unroll 4
        for (i64 part = 1; part < args.parts; ++part) {
            const auto more = load<S>(args, SOURCE, place, start, part * args.part_stride);
#pragma unroll
            for (int i = 0; i < LANES; ++i) sums.lane[i] = plus(sums.lane[i], more.lane[i]);
        }
    }
}

// Each row is cut where the dest is aligned, so that all stores but a row's first and last are whole vectors.
extern "C" __global__ void __launch_bounds__(THREADS) by_rows(const Arguments args) {
    for (i64 item = blockIdx.x * (i64)THREADS + threadIdx.x; item < args.items; item += gridDim.x * (i64)THREADS) {
        i64 number = item;
        const i64 vector = args.axes == 1 ? number : take_index(number, args.per_row);
        const Place place(args, number, 1);
        const i64 stride = args.stride[DEST][0];
        Dest* const row = place.row<Dest>(args, DEST);
        const i64 start = vector * LANES - (stride == 1 ? (u64)row / sizeof(Dest) % LANES : 0);

        Vector<Dest> result = {};
        if constexpr (ACCUMULATES) result = load<Dest>(args, DEST, place, start);
        auto source = load<Source>(args, SOURCE, place, start);
        add_parts(source, args, place, start);
        const auto c = load<C>(args, ADDEND, place, start);
        const auto bias = load<Bias>(args, BIAS, place, start);
        const auto a_scale = load<AScale>(args, A_SCALE, place, start);
        const auto b_scale = load<BScale>(args, B_SCALE, place, start);
        const auto d_scale = load<DScale>(args, D_SCALE, place, start);
#pragma unroll
        for (int i = 0; i < LANES; ++i) {
            const Dest value = evaluate<Math>(args, result.lane[i], source.lane[i], c.lane[i], bias.lane[i],
                                                a_scale.lane[i], b_scale.lane[i], d_scale.lane[i]);
            result.lane[i] = conjugate(value, args.conjugated & 1);
        }

        Dest* const first = row + start * stride;
        if (is_vector(first, stride, start, args.extent[0])) {
            *(Vector<Dest>*)first = result;
        } else {
#pragma unroll
            for (int i = 0; i < LANES; ++i)
                if ((u64)(start + i) < (u64)args.extent[0]) first[i * stride] = result.lane[i];
        }
    }
}

#if CONVERTS
// A conversion whose source runs fastest along axis 1. Both sides are coalesced through a tile.
constexpr int TILE = sizeof(Dest) > 4 ? 32 : 64;
constexpr int PADDING = sizeof(Dest) >= 4 ? 1 : 4 / sizeof(Dest);

extern "C" __global__ void __launch_bounds__(THREADS) by_tiles(const Arguments args) {
    __shared__ Dest tile[TILE][TILE + PADDING];
    constexpr int ROWS = THREADS / TILE;
    const int along = threadIdx.x % TILE, across = threadIdx.x / TILE;
    for (i64 item = blockIdx.x; item < args.items; item += gridDim.x) {
        i64 number = item;
        const i64 x = TILE * take_index(number, args.per_row);
        const i64 y = TILE * take_index(number, (args.extent[1] + TILE - 1) / TILE);
        const Place place(args, number, 2);
        const int width = min((i64)TILE, args.extent[0] - x), height = min((i64)TILE, args.extent[1] - y);

        const i64* stride = args.stride[SOURCE];
        const Source* source = place.row<Source>(args, SOURCE) + (x + across) * stride[0] + (y + along) * stride[1];
        Source values[TILE / ROWS] = {};
#pragma unroll
        for (int i = 0; i < TILE / ROWS; ++i)
            if (across + i * ROWS < width && along < height) values[i] = source[i * ROWS * stride[0]];
#pragma unroll
        for (int i = 0; i < TILE / ROWS; ++i)
            tile[across + i * ROWS][along] =
                conjugate(convert<Dest>(values[i]), (args.conjugated ^ args.conjugated >> SOURCE) & 1);
        __syncthreads();

        stride = args.stride[DEST];
        Dest* dest = place.row<Dest>(args, DEST) + (x + along) * stride[0] + (y + across) * stride[1];
#pragma unroll
        for (int i = 0; i < TILE / ROWS; ++i)
            if (along < width && across + i * ROWS < height)
                dest[i * ROWS * stride[1]] = tile[along][across + i * ROWS];
        __syncthreads();
    }
}

// A conversion between irregular sets of positions. In place of each stride stands a table of offsets.
extern "C" __global__ void __launch_bounds__(THREADS) by_tables(const Arguments args) {
    for (i64 item = blockIdx.x * (i64)THREADS + threadIdx.x; item < args.items; item += gridDim.x * (i64)THREADS) {
        const Place place(args, item, 0);
        const Source* source = (const Source*)args.address[SOURCE];
        Dest* dest = (Dest*)args.address[DEST];
#pragma unroll
        for (int axis = 0; axis < AXES; ++axis) {
            if (axis < args.axes) {
                source += __ldg((const i64*)args.stride[SOURCE][axis] + place.index[axis]);
                dest += __ldg((const i64*)args.stride[DEST][axis] + place.index[axis]);
            }
        }
        *dest = conjugate(convert<Dest>(*source), (args.conjugated ^ args.conjugated >> SOURCE) & 1);
    }
}
#endif
