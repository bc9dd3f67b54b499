// Element types and their conversions. No CUDA header is needed, and every card runs the same code.

typedef long long i64;
typedef unsigned long long u64;
typedef double float64;
typedef float float32;
typedef int int32;
typedef signed char int8;
struct float16 { unsigned short bits; };
struct bfloat16 { unsigned short bits; };
struct float8_e4m3fn { unsigned char bits; };
struct float8_e5m2 { unsigned char bits; };
struct nibble { unsigned char bits; };  // int4, one to a byte
struct absent {};
template <class R> struct alignas(2 * sizeof(R)) Complex { R re, im; };
typedef Complex<float> complex64;
typedef Complex<double> complex128;
template <int N> struct alignas(N) Bytes { unsigned char bytes[N]; };

#define DEVICE __device__ __forceinline__

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T> constexpr bool is_complex = same<T, complex64> || same<T, complex128>;
template <class T> struct RealOf { typedef T type; };
template <class R> struct RealOf<Complex<R>> { typedef R type; };

template <class R> DEVICE Complex<R> operator+(Complex<R> x, Complex<R> y) { return {x.re + y.re, x.im + y.im}; }
template <class R> DEVICE Complex<R> operator*(Complex<R> x, R y) { return {x.re * y, x.im * y}; }
template <class R> DEVICE Complex<R> operator*(Complex<R> x, Complex<R> y) {
    return {x.re * y.re - x.im * y.im, x.re * y.im + x.im * y.re};
}
template <class T> DEVICE T conjugate(T x, bool wanted) {
    if constexpr (is_complex<T>) x.im = wanted ? -x.im : x.im;
    return x;
}

// widen() gives the exact value in a type that has arithmetic.
template <class T> DEVICE T widen(T x) { return x; }
DEVICE int widen(int8 x) { return x; }
DEVICE int widen(nibble x) { return (signed char)(x.bits << 4) >> 4; }
DEVICE float widen(bfloat16 x) { return __uint_as_float((unsigned)x.bits << 16); }
DEVICE float widen(float16 x) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(x.bits));
    return value;
}
DEVICE float widen(float8_e5m2 x) { return widen(float16{(unsigned short)(x.bits << 8)}); }
DEVICE float widen(float8_e4m3fn x) {
    if ((x.bits & 0x7f) == 0x7f) return __uint_as_float(0x7fc00000);
    return 256.0f * widen(float16{(unsigned short)((x.bits & 0x80) << 8 | (x.bits & 0x7f) << 7)});
}

// Rounds to nearest even and saturates.
template <int FRACTION_BITS, int BIAS> DEVICE unsigned char to_fp8(float x, float largest) {
    const unsigned sign = __float_as_uint(x) >> 24 & 0x80;
    if (x != x) return sign | 0x7f;
    const float magnitude = fminf(fabsf(x), largest);
    if (magnitude < 2.0f / (1 << BIAS)) return sign | __float2int_rn(magnitude * (1 << (BIAS - 1 + FRACTION_BITS)));
    constexpr int dropped = 23 - FRACTION_BITS;
    const unsigned bits = __float_as_uint(magnitude) - ((127 - BIAS) << 23);
    return sign | (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

template <class V> DEVICE int saturate(V x, int largest) {
    if constexpr (same<V, int>) return max(-largest - 1, min(x, largest));
    else return x != x ? 0 : (int)rint(fmax((V)(-largest - 1), fmin(x, (V)largest)));
}

// The host's `store` rounds in the same way.
template <class To, class From> DEVICE To convert(From source) {
    if constexpr (same<To, From>) {
        return source;
    } else {
        const auto x = widen(source);
        if constexpr (is_complex<To>) {
            typedef typename RealOf<To>::type R;
            if constexpr (is_complex<From>) return {(R)x.re, (R)x.im};
            else return {(R)x, 0};
        } else if constexpr (same<To, float16>) {
            float16 half;
            if constexpr (same<From, double>) asm("cvt.rn.f16.f64 %0, %1;" : "=h"(half.bits) : "d"(x));
            else asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"((float)x));
            return half;
        } else if constexpr (same<To, bfloat16>) {
            const unsigned bits = __float_as_uint((float)x);
            return {(unsigned short)(x != x ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
        } else if constexpr (same<To, float8_e4m3fn>) {
            return {to_fp8<3, 7>((float)x, 448.0f)};
        } else if constexpr (same<To, float8_e5m2>) {
            return {to_fp8<2, 15>((float)x, 57344.0f)};
        } else if constexpr (same<To, int8>) {
            return (int8)saturate(x, 127);
        } else if constexpr (same<To, nibble>) {
            return {(unsigned char)(saturate(x, 7) & 15)};
        } else if constexpr (same<To, int>) {
            return fabs((double)x) < 9.2e18 ? (int)llrint((double)x) : 0;  // wraps
        } else {
            return (To)x;
        }
    }
}

// A real factor scales both parts, so that an infinity does not become NaN through 0 * inf.
template <class M> DEVICE M times_scalar(M x, const double (&scalar)[2]) {
    typedef typename RealOf<M>::type R;
    if constexpr (is_complex<M>)
        if (scalar[1] != 0) return x * M{(R)scalar[0], (R)scalar[1]};
    if constexpr (same<M, int>) return (int)((unsigned)x * (unsigned)(int)scalar[0]);
    else return x * (R)scalar[0];
}

// 64-bit division is several times slower, and seldom needed.
DEVICE i64 take_index(i64& number, i64 extent) {
    const i64 quotient = (number | extent) >> 32 ? number / extent : (unsigned)number / (unsigned)extent;
    const i64 index = number - quotient * extent;
    number = quotient;
    return index;
}

// NumPy's NaN. Processors differ in the ones that their arithmetic makes.
template <class T> DEVICE T quiet_nan() {
    if constexpr (same<T, double>) return __longlong_as_double(0x7ff8ll << 48);
    else if constexpr (same<T, float>) return __uint_as_float(0x7fc00000);
    else if constexpr (same<T, float16>) return {0x7e00};
    else if constexpr (same<T, bfloat16>) return {0x7fc0};
    else if constexpr (same<T, float8_e4m3fn>) return {0x7f};
    else if constexpr (same<T, float8_e5m2>) return {0x7e};
    else return T{};
}

template <class To, class From> DEVICE To with_quiet_nan(From x) {
    typedef typename RealOf<To>::type R;
    if constexpr (is_complex<From>) return {with_quiet_nan<R>(x.re), with_quiet_nan<R>(x.im)};
    else return x != x ? quiet_nan<To>() : convert<To>(x);
}
