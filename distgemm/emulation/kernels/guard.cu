// The guard of emulated products: its two rounds over each line (KERNEL 0 and 1), and their judgement (2).
// error_bound.py has the reasons.

// The rounds would be bound by arithmetic if they took narrow values as float64.
#if IS_NARROW
typedef float Real;
typedef unsigned Bits;
constexpr int FRACTION_BITS = 23, EXPONENT_BIAS = 127;
DEVICE Bits magnitude_bits(Real x) { return __float_as_uint(x) & ~0u >> 1; }
DEVICE Real from_bits(Bits bits) { return __uint_as_float(bits); }
DEVICE int first_set(Bits bits) { return __ffs(bits); }
#else
typedef double Real;
typedef u64 Bits;
constexpr int FRACTION_BITS = 52, EXPONENT_BIAS = 1023;
DEVICE Bits magnitude_bits(Real x) { return __double_as_longlong(x) & ~0ull >> 1; }
DEVICE Real from_bits(Bits bits) { return __longlong_as_double(bits); }
DEVICE int first_set(Bits bits) { return __ffsll(bits); }
#endif
constexpr Bits LEADING_BIT = (Bits)1 << FRACTION_BITS, INFINITE = (2 * EXPONENT_BIAS + 1) * LEADING_BIT;

DEVICE int exponent_of(double x) {
    int exponent;
    frexp(x, &exponent);
    return exponent;
}

// One line's fields in the table.
struct Line {
    u64* first;
    i64 stride;
    DEVICE Line(const Array& table, const Item& item) : first(table.at<u64>(item.matrix, item.row, 0)), stride(table.channel) {}
    DEVICE u64& operator[](int field) const { return first[field * stride]; }
};

struct Guides {
    int peak_shift, typical_shift;
    double shifted_typical;
    DEVICE Guides(const Line& line) {
        const u64 mean_log = line[LOGS] / max(line[NONZERO], (u64)1);
        const double typical = __longlong_as_double(mean_log << LOG_SHIFT | 1ll << (LOG_SHIFT - 1));
        peak_shift = KEPT_BITS - exponent_of(__longlong_as_double(line[PEAK]));
        typical_shift = KEPT_BITS - exponent_of(typical);
        shifted_typical = Scale<>(typical_shift)(typical);
    }
};

#if KERNEL == 0
struct Round {
    static_assert(RUN <= 1 << (LOG_SHIFT - 31), "the logarithms are added in 32 bits");
    static constexpr int UNSEEN = 1 << 20;
    Bits peak = 0;
    unsigned logs = 0, nonzero = 0, nonfinite = 0;
    int lowest_bit = UNSEEN;  // its exponent, biased
    DEVICE Round(const Line&) {}
    DEVICE void add_part(Bits bits, bool is_finite) {
        const int lowest = max((int)(bits >> FRACTION_BITS), 1) + first_set(bits | LEADING_BIT);
        lowest_bit = min(lowest_bit, bits ? lowest : UNSEEN);
        nonfinite += !is_finite;
    }
    DEVICE void add_magnitude(Bits bits) {
        peak = max(peak, bits);
        logs += __double_as_longlong(from_bits(bits)) >> LOG_SHIFT;
        nonzero += bits != 0;
    }
    DEVICE void add_to(const Line& line) const {
        if (nonfinite) atomicAdd(&line[NONFINITE], (u64)nonfinite);
        if (!nonzero) return;
        atomicMax(&line[PEAK], (u64)__double_as_longlong(from_bits(peak)));
        atomicMax(&line[FINENESS], (u64)(LOWEST_BIT_BIAS + EXPONENT_BIAS + FRACTION_BITS + 1 - lowest_bit));
        atomicAdd(&line[LOGS], (u64)logs);
        atomicAdd(&line[NONZERO], (u64)nonzero);
    }
};
#else
struct Round {
    Scale<Real> by_peak, by_typical;
    Real typical;
    u64 squares = 0;
    unsigned clipped = 0;
    DEVICE Round(const Guides& guides)
        : by_peak(guides.peak_shift), by_typical(guides.typical_shift), typical(guides.shifted_typical) {}
    DEVICE void add_part(Bits bits, bool) {
        const unsigned bound = (unsigned)by_peak(from_bits(bits)) + (bits != 0);
        squares += (u64)bound * bound;
    }
    DEVICE void add_magnitude(Bits bits) { clipped += (unsigned)min(by_typical(from_bits(bits)), typical); }
    DEVICE void add_to(const Line& line) const {
        atomicAdd(&line[SQUARES], squares);
        atomicAdd(&line[CLIPPED], (u64)clipped);
    }
};
#endif

#if KERNEL < 2
// A thread adds its share of one line.
extern "C" __global__ void __launch_bounds__(THREADS) guard(const Arguments args) {
    const Array& source = args.arrays[0];
    EACH_ITEM(number) {
        const Item item(args, number);
        const i64 start = item.round * args.lanes * RUN + item.lane, step = args.lanes * source.inner;
        i64 left = args.inner - start + args.lanes - 1;
        take_index(left, args.lanes);
        const int count = min((i64)RUN, left);
        const Value* next = source.at<Value>(item.matrix, item.row, start);
        const Line line(args.arrays[1], item);
        Round round(line);
#pragma unroll 16
        for (int i = 0; i < count; ++i, next += step) {
            const Value value = *next;
            Bits magnitude = 0;
#pragma unroll
            for (int part = 0; part < 1 + is_complex<Value>; ++part) {
                const Bits given = magnitude_bits(component<Real>(value, part)), bits = given < INFINITE ? given : 0;
                round.add_part(bits, given < INFINITE);
                magnitude = max(magnitude, bits);
            }
            round.add_magnitude(magnitude);
        }
        round.add_to(line);
    }
}

#else
// A thread judges a few lines. The arrays are the norms, the table and the spread.
extern "C" __global__ void __launch_bounds__(THREADS) guard(const Arguments args) {
    const double k = args.inner;
    double unit = 0, size = 0, emptiness = 0, exact_width = 0, has_nonfinite = 0;
    EACH_ITEM(number) {
        const Item item(args, number);
        const Line line(args.arrays[1], item);
        const Guides guides(line);
        const double squares = line[SQUARES], nonfinite = line[NONFINITE];
        const int half_bits = (exponent_of(squares) + 1) / 2, norm = half_bits - guides.peak_shift;
        if (nonfinite) {
            has_nonfinite = 1;
        } else if (squares) {
            const int gap = min(guides.typical_shift - guides.peak_shift, WIDEST_GAP);
            const double scale = 1 / (guides.shifted_typical * sqrt(k)) * power_of_two(gap);
            unit = max(unit, scale * power_of_two(half_bits));
            size = max(size, sqrt(squares) * scale);
            emptiness = max(emptiness, 1 - line[CLIPPED] / (guides.shifted_typical * k));
            exact_width = max(exact_width, (double)(norm + (int)line[FINENESS] - LOWEST_BIT_BIAS));
        }
        *args.arrays[0].at<double>(item.matrix, item.row, 0) = nonfinite ? NONFINITE_MARK + nonfinite : norm;
    }
    // None is negative, so their bits are in the order of their values.
    const double spread[] = {unit, size, emptiness, exact_width, has_nonfinite};
#pragma unroll
    for (int i = 0; i < 5; ++i)
        if (spread[i]) atomicMax((u64*)args.arrays[2].address + i, (u64)__double_as_longlong(spread[i]));
}
#endif
