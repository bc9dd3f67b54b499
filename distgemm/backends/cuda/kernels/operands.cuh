// The operands of dest = alpha * a * b + beta * c, with which the arguments of several kernels begin, and its last step.
// operands.py fills them in. The host defines the types TypeA, TypeB, Dest, and Finish, in which alpha and beta apply.

struct Operands {
    const TypeA* a;
    const TypeB* b;
    const Dest* c;
    Dest* dest;
    double alpha[2], beta[2];
    int conjugated;  // a bit for each of a, b, c and dest
    int has_c;

    DEVICE Dest stored(Finish value) const { return conjugate(convert<Dest>(value), conjugated & 8); }
    // Scaling by an alpha of 1 changes no bit.
    template <class Sum> DEVICE Dest result(Sum sum) const { return stored(times_scalar(convert<Finish>(sum), alpha)); }
    template <class Sum> DEVICE Dest result(Sum sum, Dest addend) const {
        return stored(times_scalar(convert<Finish>(sum), alpha) + times_scalar(convert<Finish>(conjugate(addend, conjugated & 4)), beta));
    }
    template <class Sum> DEVICE void store(Sum sum, i64 in_dest, i64 in_c) const { dest[in_dest] = has_c ? result(sum, c[in_c]) : result(sum); }
};

// A matrix that spans fewer than 2^31 elements.
struct Strided {
    i64 offset;
    int row, column;
    DEVICE i64 at(int i, int j) const { return offset + (i * row + j * column); }
};

// One product of the sum that makes a matrix of the result. `next` is the number of the following one, or -1.
struct Term {
    Strided a, b;
    int k, next;
};

// A part of such a matrix.
struct Tile {
    Term term;
    Strided dest, c;
    int top, left, rows, columns;
};
