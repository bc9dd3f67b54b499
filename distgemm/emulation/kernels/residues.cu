// The residues of emulated products (KERNEL 0), and the rebuilding of their sums (1).

constexpr double WHOLE_NUMBERS = 6755399441055744.0;  // 1.5 * 2^52: adding it rounds, and leaves an integer in the low bits

#if KERNEL == 0
DEVICE bool is_finite(double x) { return (__double_as_longlong(x) >> 52 & 0x7ff) != 0x7ff; }

DEVICE double part_of(double x, double norm, const Scale<>& scale, i64 digit) {
    if constexpr (PART == SIGN) return (x > 0) - (x < 0);
    if constexpr (PART == INFINITE_SIGN) return is_finite(x) ? 0 : (x > 0) - (x < 0);
    const double integer = norm < NONFINITE_MARK ? rint(scale(x)) : 0;
    if constexpr (PART == WHOLE) return integer;
    const double leading = trunc(integer * power_of_two(-LIMB_BITS * (int)digit));
    return fma(trunc(leading * power_of_two(-LIMB_BITS)), -power_of_two(LIMB_BITS), leading);
}

// A thread turns RUN neighbouring values of a line into one word of residues for each channel.
extern "C" __global__ void __launch_bounds__(THREADS) residues(const Arguments args) {
    const Array &source = args.arrays[0], &norms = args.arrays[1], &target = args.arrays[2];
    constexpr int HALVES = 2 + 2 * is_complex<Value>;
    EACH_ITEM(number) {
        const Item item(args, number);
        const i64 start = (item.round * args.lanes + item.lane) * RUN;
        if (start >= (args.inner + LINE - 1) / LINE * LINE) continue;
        const double norm = *norms.at<double>(item.matrix, item.row, 0);
        const Scale<> scale(args.width - (i64)norm);
        const Value* const values = source.at<Value>(item.matrix, item.row, start);
        double halves[RUN][HALVES];
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
            const Value value = start + i < args.inner ? values[i * source.inner] : Value{};
#pragma unroll
            for (int part = 0; part < HALVES / 2; ++part) {
                const double integer = part_of(component(value, part), norm, scale, args.shift);
                const double high = HAS_HIGH ? fma(integer, power_of_two(-HALF_BITS), WHOLE_NUMBERS) - WHOLE_NUMBERS : 0;
                halves[i][2 * part] = HAS_HIGH ? fma(high, -power_of_two(HALF_BITS), integer) : integer;
                halves[i][2 * part + 1] = high;
            }
        }
        int8* const words = target.at<int8>(item.matrix, item.row, start);
#pragma unroll
        for (int channel = 0; channel < CHANNELS; ++channel) {
            unsigned word[2] = {};
#pragma unroll
            for (int i = 0; i < RUN; ++i) {
                double sum = halves[i][0];
#pragma unroll
                for (int half = 1; half < HALVES; ++half)
                    if (HAS_HIGH || half == 2) sum = fma(halves[i][half], FACTORS[channel][half], sum);
                const unsigned multiple = __double2loint(fma(sum, 1 / MODULI[channel], WHOLE_NUMBERS));
                const unsigned residue = __double2loint(sum + WHOLE_NUMBERS) - multiple * (unsigned)MODULI[channel];
                word[i / 4] |= (residue & 255) << 8 * (i % 4);
            }
            *(u64*)(words + channel * target.channel) = (u64)word[1] << 32 | word[0];
        }
    }
}

#else
// The arrays are the channels, the addends' planes, and then the result's planes, or else the target and the two norms.
constexpr int PLANES = LIMBS + HAS_NONFINITE, FIRST_ADDEND = CHANNELS > 0, FIRST_RESULT = FIRST_ADDEND + ADDS * PLANES;
constexpr int PARTS = 1 + is_complex<Value>, WINDOW_BITS = 62;
constexpr i64 LIMB_MASK = (1ll << LIMB_BITS) - 1;
typedef RealOf<Value>::type Real;
#if ARE_REDUCED
typedef int8 Channel;
#else
typedef int Channel;
#endif

DEVICE void carry(i64 (&limbs)[ALL_LIMBS]) {
#pragma unroll
    for (int i = 1; i < ALL_LIMBS; ++i) {
        limbs[i] += limbs[i - 1] >> LIMB_BITS;
        limbs[i - 1] &= LIMB_MASK;
    }
}

// The leading bits, with a last one that tells whether any of the rest is set, round as the whole number does.
DEVICE Real rounded(i64 (&limbs)[ALL_LIMBS], i64 exponent) {
    const bool is_negative = limbs[ALL_LIMBS - 1] < 0;
#pragma unroll
    for (int i = 0; i < ALL_LIMBS; ++i) limbs[i] = is_negative ? -limbs[i] : limbs[i];
    carry(limbs);
    i64 window = limbs[ALL_LIMBS - 1], lost = 0;
#pragma unroll
    for (int i = ALL_LIMBS - 2; i >= 0; --i) {
        const int dropped = max(0, 64 - __clzll(window) + LIMB_BITS - WINDOW_BITS);
        window = window << (LIMB_BITS - dropped) | limbs[i] >> dropped;
        lost |= limbs[i] & ((1ll << dropped) - 1);
        exponent += dropped;
    }
    window |= lost != 0;
    return (Real)Scale<>(exponent)((Real)(is_negative ? -window : window));
}

#if CHANNELS
// Adds the integer nearest to 0 that has these residues. Every step but the estimate of the multiple is exact.
DEVICE void add_remainder(const double (&residues)[CHANNELS], int part, int first, i64 (&limbs)[ALL_LIMBS], i64& infinities) {
    double sums[CODE_LIMBS] = {}, estimate = 0;
#pragma unroll
    for (int i = 0; i < CHANNELS / PARTS; ++i) {
        double residue = residues[PARTS * i];
        if constexpr (PARTS == 2) residue += part ? -residues[PARTS * i + PARTS - 1] : residues[PARTS * i + PARTS - 1];
#pragma unroll
        for (int limb = 0; limb < CODE_LIMBS; ++limb) sums[limb] = fma(residue, WEIGHTS[part][i][limb], sums[limb]);
    }
#pragma unroll
    for (int limb = 0; limb < CODE_LIMBS; ++limb) estimate = fma(sums[limb], SHARES[limb], estimate);
    const double multiple = estimate + WHOLE_NUMBERS - WHOLE_NUMBERS;
#pragma unroll
    for (int limb = 0; limb < CODE_LIMBS; ++limb) {
        const i64 found = (i64)fma(-multiple, MODULUS[limb], sums[limb]);
        if constexpr (COUNTS_INFINITIES) infinities += found;
#pragma unroll
        for (int i = 0; i < ALL_LIMBS; ++i) limbs[i] += !COUNTS_INFINITIES && i == first + limb ? found : 0;
    }
}
#endif

struct Entry {
    const Arguments& args;
    i64 matrix, row, column;
    template <class T> DEVICE T* in(int array) const { return args.arrays[array].at<T>(matrix, row, column); }
};

// An entry's sum in each channel.
struct Sums {
    int of[CHANNELS + !CHANNELS];
    DEVICE Sums(const Entry& entry) {
        const Channel* sum = entry.in<Channel>(0);
#pragma unroll
        for (int channel = 0; channel < CHANNELS; ++channel, sum += entry.args.arrays[0].channel) of[channel] = *sum;
    }
};

DEVICE void make(const Arguments& args, const Entry& entry, const Sums& sums) {
#if CHANNELS
    double residues[CHANNELS];
#pragma unroll
    for (int channel = 0; channel < CHANNELS; ++channel) {
        // A conversion takes four times as long as this subtraction.
        const u64 biased = (unsigned)sums.of[channel] ^ 1u << 31;
        const double sum = __longlong_as_double(0x433ll << 52 | biased) - (0x1p52 + 0x1p31);
        residues[channel] = ARE_REDUCED ? sum : fma(fma(sum, 1 / MODULI[channel], WHOLE_NUMBERS) - WHOLE_NUMBERS, -MODULI[channel], sum);
    }
#endif
    Value result;
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
        auto plane = [&](int array) { return (double*)entry.in<Plane>(array) + part; };
        i64 limbs[ALL_LIMBS] = {}, infinities = 0;
        if constexpr (ADDS) {
#pragma unroll
            for (int i = 0; i < LIMBS; ++i) limbs[i] = (i64)*plane(FIRST_ADDEND + i);
            if constexpr (HAS_NONFINITE) infinities = (i64)*plane(FIRST_ADDEND + LIMBS);
        }
#if CHANNELS
        add_remainder(residues, part, SHIFTS ? (int)args.shift : 0, limbs, infinities);
#endif
        carry(limbs);
#if ROUNDS
        const double a = *entry.in<double>(FIRST_RESULT + 1), b = *entry.in<double>(FIRST_RESULT + 2);
        Real value = rounded(limbs, (i64)(a + b) - 2 * args.width);
        const double terms = HAS_NONFINITE ? fmax(a - NONFINITE_MARK, 0.0) + fmax(b - NONFINITE_MARK, 0.0) : 0;
        const Real infinity = (Real)__longlong_as_double(0x7ffll << 52);
        if (terms) value = infinities == terms ? infinity : -infinities == terms ? -infinity : quiet_nan<Real>();
        ((Real*)&result)[part] = value;
#else
#pragma unroll
        for (int i = ALL_LIMBS - 1; i >= LIMBS; --i) limbs[i - 1] += limbs[i] * (1ll << LIMB_BITS);
#pragma unroll
        for (int i = 0; i < LIMBS; ++i) *plane(FIRST_RESULT + i) = (double)limbs[i];
        if constexpr (HAS_NONFINITE) *plane(FIRST_RESULT + LIMBS) = (double)infinities;
#endif
    }
    if constexpr (ROUNDS) *entry.in<Value>(FIRST_RESULT) = result;
}

// A thread makes up to RUN entries of a row, one in each group of lanes.
extern "C" __global__ void __launch_bounds__(THREADS) residues(const Arguments args) {
    EACH_ITEM(number) {
        const Item item(args, number);
        const i64 start = item.round * args.lanes * RUN + item.lane, end = min(args.inner, start + args.lanes * RUN);
        if (start >= end) continue;
        // The next entry's sums are on their way while one is made.
        Sums next({args, item.matrix, item.row, start});
#pragma unroll 1
        for (i64 column = start; column < end; column += args.lanes) {
            const Sums sums = next;
            if (column + args.lanes < end) next = Sums({args, item.matrix, item.row, column + args.lanes});
            make(args, {args, item.matrix, item.row, column}, sums);
        }
    }
}
#endif
