// What the kernels of emulated products share: their arguments, and the walk over the lines of a batch of matrices.
//
// Threads share nothing but atomic sums. The host defines KERNEL, the type Value, and the constants and tables of
// exact_design.py. backends/cpu/exact.py gives the same bits.

constexpr int THREADS = 256;

struct Array {
    char* address;
    i64 batch, outer, inner, channel;  // strides, in elements
    template <class T> DEVICE T* at(i64 matrix, i64 row, i64 column) const {
        return (T*)address + matrix * batch + row * outer + column * inner;
    }
};

struct Arguments {
    i64 outer, inner;  // extents
    i64 lanes;         // neighbouring threads along the inner axis
    i64 rounds;        // groups of such lanes along that axis
    i64 items;
    i64 width;
    i64 shift;  // the digit that is encoded, or the limb from which a pass's sums are added
    Array arrays[ARRAYS];
};

// Neighbouring threads take a row's lanes, then the next rows, so that loads coalesce in either order of the source.
struct Item {
    i64 lane, row, round, matrix;
    DEVICE Item(const Arguments& args, i64 number) {
        lane = take_index(number, args.lanes);
        row = take_index(number, args.outer);
        round = take_index(number, args.rounds);
        matrix = number;
    }
};

#define EACH_ITEM(number) \
    for (i64 number = blockIdx.x * (i64)THREADS + threadIdx.x; number < args.items; number += gridDim.x * (i64)THREADS)

DEVICE double power_of_two(int exponent) { return __longlong_as_double((i64)(exponent + 1023) << 52); }

// A power of two beyond the type's range, as two factors. Only the second product can round, unless both give about 0.
template <class R = double> struct Scale {
    R first, second;
    DEVICE Scale(i64 exponent) {
        constexpr int MOST = same<R, double> ? 2000 : 250;
        const int e = exponent < -MOST ? -MOST : exponent > MOST ? MOST : (int)exponent;
        first = power_of_two(e / 2);
        second = power_of_two(e - e / 2);
    }
    DEVICE R operator()(R x) const { return x * first * second; }
};

template <class R = double, class T> DEVICE R component(T x, int part) {
    if constexpr (is_complex<T>) return part ? x.im : x.re;
    else return part ? 0 : (R)widen(x);
}
