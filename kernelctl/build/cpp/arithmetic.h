// These are the operations of the manifest's expressions, as kernelctl.spec.expr defines them.
// One that overflows or divides by zero sets `undefined`.
using Int = std::int64_t;

struct Arithmetic {
    bool undefined = false;

    Int fail() { return undefined = true, 1; }
    Int add(Int a, Int b) { return (b > 0 ? a > INT64_MAX - b : a < INT64_MIN - b) ? fail() : a + b; }
    Int sub(Int a, Int b) { return (b < 0 ? a > INT64_MAX + b : a < INT64_MIN + b) ? fail() : a - b; }
    Int mul(Int a, Int b) {
        if (a == 0 || b == 0) return 0;
        if (a == -1 || b == -1) return sub(0, a == -1 ? b : a);
        const Int product = Int(std::uint64_t(a) * std::uint64_t(b));
        return product / b == a ? product : fail();
    }
    Int floordiv(Int a, Int b) { return b == 0 ? fail() : b == -1 ? sub(0, a) : a / b - (a % b != 0 && (a < 0) != (b < 0)); }
    Int mod(Int a, Int b) { return b == 0 ? fail() : b == -1 ? 0 : a % b != 0 && (a < 0) != (b < 0) ? a % b + b : a % b; }
    Int cdiv(Int a, Int b) { return floordiv(a, b) + (mod(a, b) != 0); }
    Int round_up(Int a, Int b) { return mul(cdiv(a, b), b); }
    Int exponent(Int b) { return b < 0 || b > 63 ? fail() : b; }
    Int times_power(Int a, Int base, Int b) {
        for (b = exponent(b); b > 0; --b) a = mul(a, base);
        return a;
    }
    Int pow(Int a, Int b) { return times_power(1, a, b); }
    Int shl(Int a, Int b) { return times_power(a, 2, b); }
    Int shr(Int a, Int b) { return a >> exponent(b); }
    Int abs(Int a) { return a < 0 ? sub(0, a) : a; }

    double div(double a, double b) { return b == 0 ? double(fail()) : a / b; }
    double sqrt(double a) { return a < 0 ? double(fail()) : std::sqrt(a); }
    double log2(double a) { return a <= 0 ? double(fail()) : std::log2(a); }
    double real_pow(double a, Int b) { return std::pow(a, double(exponent(b))); }
};
