/* What each PTX instruction that computes a value does. threads.c includes this, and does the others.
 *
 * A register is 64 bits. An instruction looks only at as many as its type has.
 */
#include <math.h>
#include <stdint.h>
#include <string.h>

#define OPERATIONS(X) \
    X(add) X(sub) X(mul) X(mad) X(mul_high) X(div) X(rem) X(min) X(max) X(neg) X(abs) \
    X(add_pairs) X(min_pairs) X(max_pairs) X(and) X(or) X(xor) X(not) X(shl) X(shr) \
    X(funnel_l_wrap) X(funnel_l_clamp) X(funnel_r_wrap) X(funnel_r_clamp) X(extract) X(insert) X(permute) \
    X(compare) X(select) X(move) X(pack) X(to_float) X(to_halves) X(fused_double) \
    X(float_add) X(float_sub) X(float_mul) X(float_div) X(float_sqrt) X(float_rcp) X(float_neg) X(float_abs) \
    X(float_min) X(float_max) X(float_min_or_nan) X(float_max_or_nan) X(float_copysign) X(float_compare) X(float_move) \
    X(unpack) X(load) X(store) X(branch) X(exit) X(barrier) X(sync_warp) X(shuffle)
#define AS_NUMBER(name) OP_##name,
#define AS_TEXT(name) #name " "

enum Operation { OPERATIONS(AS_NUMBER) LAST_COMPUTED = OP_float_move };
const char *operations(void) { return OPERATIONS(AS_TEXT); }

enum Outcome { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };

struct Type { uint8_t bits, is_signed; };

/* As in ptx.py. The guard and the operands are the numbers of registers, and `test` is a set of outcomes. */
struct Instruction {
    uint8_t operation, count, space, test, negated;
    struct Type type, result;
    int32_t guard, operands[6];
};

static void fail(const char *format, ...) __attribute__((noreturn));

/* The low bits of a value, extended to 64. */
static inline uint64_t as(struct Type type, uint64_t value) {
    int spare = 64 - type.bits;
    return type.is_signed ? (uint64_t)((int64_t)(value << spare) >> spare) : value << spare >> spare;
}

static inline int is_less(struct Type type, uint64_t a, uint64_t b) {
    return type.is_signed ? (int64_t)a < (int64_t)b : a < b;
}

static double from_half(uint64_t value) {
    int exponent = value >> 10 & 31, fraction = value & 1023;
    double size = exponent ? ldexp(1024 + fraction, exponent - 25) : ldexp(fraction, -24);
    if (exponent == 31) size = fraction ? NAN : INFINITY;
    return value & 0x8000 ? -size : size;
}

static uint64_t to_half(double number) {
    if (isnan(number)) return 0x7FFF;
    uint64_t sign = signbit(number) ? 0x8000 : 0;
    if (fabs(number) >= 65520) return sign | 0x7C00;
    int exponent = fabs(number) < 0x1p-14 ? -14 : ilogb(number);
    return sign | (((exponent + 14) << 10) + (int)rint(ldexp(fabs(number), 10 - exponent)));
}

static inline double from_bits(struct Type type, uint64_t value) {
    if (type.bits == 32) return (union { uint32_t bits; float number; }){value}.number;
    return type.bits == 64 ? (union { uint64_t bits; double number; }){value}.number : from_half(value);
}

/* Math on floats is done in double, which has so many more bits that rounding twice gives the same as rounding once.
 * Unlike a CPU, a GPU has only one NaN for the result of narrower math. */
static inline uint64_t to_bits(struct Type type, double number) {
    if (type.bits == 32) return isnan(number) ? 0x7FFFFFFF : (union { float number; uint32_t bits; }){number}.bits;
    return type.bits == 64 ? (union { double number; uint64_t bits; }){number}.bits : to_half(number);
}

/* A NaN loses to a number, and -0 is less than 0. */
static double extreme(double x, double y, int wants_larger) {
    if (isnan(x) || isnan(y)) return isnan(x) ? y : x;
    return (x < y || (x == y && signbit(x))) == wants_larger ? y : x;
}

static uint64_t on_pairs(enum Operation operation, struct Type type, uint64_t both_a, uint64_t both_b) {
    uint64_t result = 0;
    for (int shift = 0; shift < 32; shift += 16) {
        uint64_t a = as(type, both_a >> shift), b = as(type, both_b >> shift);
        uint64_t half = operation == OP_add_pairs ? a + b : is_less(type, a, b) == (operation == OP_min_pairs) ? a : b;
        result |= (half & 0xFFFF) << shift;
    }
    return result;
}

static uint64_t extract(struct Type type, uint64_t a, int start, int length) {
    if (!length) return 0;
    if (start >= type.bits) return type.is_signed ? (int64_t)a >> 63 : 0;
    return as((struct Type){start + length > type.bits ? type.bits - start : length, type.is_signed}, a >> start);
}

static uint64_t insert(uint64_t field, uint64_t into, int start, int length) {
    if (start >= 64) return into;
    uint64_t mask = (length >= 64 ? ~0ull : (1ull << length) - 1) << start;
    return (into & ~mask) | (field << start & mask);
}

/* Each four bits of `choices` pick one of eight bytes, or with their top bit its sign. */
static uint64_t permute(uint64_t bytes, uint64_t choices) {
    uint64_t result = 0;
    for (int place = 0; place < 4; place++, choices >>= 4) {
        uint64_t byte = bytes >> 8 * (choices & 7) & 255;
        result |= (choices & 8 ? (byte >> 7) * 255 : byte) << 8 * place;
    }
    return result;
}

static inline uint64_t compute_float(const struct Instruction *in, uint64_t a, uint64_t b) {
    double x = from_bits(in->type, a), y = from_bits(in->type, b), z;
    uint64_t sign = 1ull << (in->type.bits - 1);
    switch (in->operation) {
    case OP_float_add: z = x + y; break;
    case OP_float_sub: z = x - y; break;
    case OP_float_mul: z = x * y; break;
    case OP_float_div: z = x / y; break;
    case OP_float_sqrt: z = sqrt(x); break;
    case OP_float_rcp: z = 1 / x; break;
    case OP_float_move: z = x; break;
    case OP_float_min: z = extreme(x, y, 0); break;
    case OP_float_max: z = extreme(x, y, 1); break;
    case OP_float_min_or_nan: z = isunordered(x, y) ? NAN : extreme(x, y, 0); break;
    case OP_float_max_or_nan: z = isunordered(x, y) ? NAN : extreme(x, y, 1); break;
    case OP_float_neg: return a ^ sign;
    case OP_float_abs: return a & ~sign;
    case OP_float_copysign: return (a & sign) | (b & ~sign);
    case OP_float_compare: return !!(in->test & (x < y ? LESS : x == y ? EQUAL : x > y ? GREATER : UNORDERED));
    case OP_to_halves: return to_half(x) << 16 | to_half(y);
    default: fail("operation %d has no meaning", in->operation);
    }
    return to_bits(in->result, z);
}

/* The value for the register `operands[0]`. */
static inline uint64_t compute(const struct Instruction *in, const uint64_t *registers) {
#define OPERAND(place) registers[in->operands[place]]
    struct Type type = in->type;
    uint64_t a = as(type, OPERAND(1)), b = as(type, OPERAND(2)), c = OPERAND(3), result = 0;
    uint32_t shift = OPERAND(2), funnel = c;
    switch (in->operation) {
    case OP_add: result = a + b; break;
    case OP_sub: result = a - b; break;
    case OP_mul: result = a * b; break;
    case OP_mad: result = a * b + c; break;
    case OP_mul_high:
        result = type.is_signed ? (__int128)(int64_t)a * (int64_t)b >> type.bits : (unsigned __int128)a * b >> type.bits;
        break;
    case OP_div:
    case OP_rem:
        if (!b) fail("an integer is divided by zero");
        result = type.is_signed ? (uint64_t)((__int128)(int64_t)a / (int64_t)b) : a / b;
        if (in->operation == OP_rem) result = a - result * b;
        break;
    case OP_min: result = is_less(type, a, b) ? a : b; break;
    case OP_max: result = is_less(type, a, b) ? b : a; break;
    case OP_neg: result = -a; break;
    case OP_abs: result = (int64_t)a < 0 ? -a : a; break;
    case OP_add_pairs:
    case OP_min_pairs:
    case OP_max_pairs: return on_pairs(in->operation, type, OPERAND(1), OPERAND(2));
    case OP_and: result = a & b; break;
    case OP_or: result = a | b; break;
    case OP_xor: result = a ^ b; break;
    case OP_not: result = ~a; break;
    case OP_shl: result = shift < 64 ? a << shift : 0; break;
    case OP_shr:
        if (type.is_signed) result = (int64_t)a >> (shift < 64 ? shift : 63);
        else result = shift < 64 ? a >> shift : 0;
        break;
    case OP_funnel_l_wrap: result = (b << 32 | a) << funnel % 32 >> 32; break;
    case OP_funnel_l_clamp: result = (b << 32 | a) << (funnel < 32 ? funnel : 32) >> 32; break;
    case OP_funnel_r_wrap: result = (b << 32 | a) >> funnel % 32; break;
    case OP_funnel_r_clamp: result = (b << 32 | a) >> (funnel < 32 ? funnel : 32); break;
    case OP_extract: result = extract(type, a, b & 255, c & 255); break;
    case OP_insert: result = insert(a, b, c & 255, OPERAND(4) & 255); break;
    case OP_permute: result = permute(b << 32 | a, c); break;
    case OP_compare: return !!(in->test & (a == b ? EQUAL : is_less(type, a, b) ? LESS : GREATER));
    case OP_select: result = c & 1 ? a : b; break;
    case OP_move: result = a; break;
    case OP_pack:
        for (int part = 0, bits = type.bits / in->count; part < in->count; part++)
            result = insert(OPERAND(1 + part), result, part * bits, bits);
        break;
    case OP_to_float: /* straight to a float: through a double, a 64-bit integer would be rounded twice */
        if (in->result.bits == 32) return to_bits(in->result, type.is_signed ? (float)(int64_t)a : (float)a);
        return to_bits(in->result, type.is_signed ? (double)(int64_t)a : (double)a);
    case OP_fused_double: return to_bits(type, fma(from_bits(type, a), from_bits(type, b), from_bits(type, c)));
    default: return compute_float(in, a, b);
    }
    return as(in->result, result);
#undef OPERAND
}
