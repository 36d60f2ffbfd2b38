// The instructions that compute within one lane, as the PTX manual defines them. ptx.py normalizes their names.
#include <algorithm>
#include <cmath>
#include <limits>

#include "interpreter.h"

namespace {

// Inactive lanes compute too, so that the loop vectorizes. No formula may trap.
template <class Formula, class T>
void execute_lanewise(Warp& warp, const Instruction& instruction) {
    const s32* operands = instruction.operands;
    u64* d = warp[operands[0]];
    const u64 *a = warp[operands[1]], *b = warp[operands[2]], *c = warp[operands[3]], *e = warp[operands[4]];
    const u64* active = warp.active.lanes;
#pragma GCC ivdep
    for (int lane = 0; lane < LANES; lane++) {
        const auto result =
            Formula{}(from_bits<T>(a[lane]), from_bits<T>(b[lane]), from_bits<T>(c[lane]), from_bits<T>(e[lane]));
        d[lane] = (to_bits(result) & active[lane]) | (d[lane] & ~active[lane]);
    }
}

// As in the manual, d is the destination and a, b and c are the sources. The fourth source is e.
#define LANEWISE(name, ...)                                             \
    {                                                                   \
        auto formula = [](T a, T b, T c, T e) { return __VA_ARGS__; };  \
        define(name, PER_LANE, execute_lanewise<decltype(formula), T>); \
    }

inline u64 reverse_bits(u64 x) {
    x = __builtin_bswap64(x);
    x = (x >> 4 & 0x0F0F0F0F0F0F0F0F) | (x & 0x0F0F0F0F0F0F0F0F) << 4;
    x = (x >> 2 & 0x3333333333333333) | (x & 0x3333333333333333) << 2;
    return (x >> 1 & 0x5555555555555555) | (x & 0x5555555555555555) << 1;
}

// The position of set bit number |offset|, counted from 1 at `base` in the direction of the offset's sign; or -1.
u32 find_nth_set_bit(u32 mask, u32 base, s32 offset) {
    if (offset == 0) return base < 32 && mask >> base & 1 ? base : -1;
    s64 remaining = std::abs(s64(offset));
    for (u32 position = base; position < 32; position += offset > 0 ? 1 : -1) {
        if (mask >> position & 1 && --remaining == 0) return position;
    }
    return -1;
}

// Each 4-bit selector has the index of a source byte, and its high bit replicates that byte's sign.
u32 permute_bytes(u64 source, u32 selectors) {
    u32 result = 0;
    for (int index = 0; index < 4; index++, selectors >>= 4) {
        const s8 byte = source >> 8 * (selectors & 7);
        result |= u32(u8(selectors & 8 ? byte >> 7 : byte)) << 8 * index;
    }
    return result;
}

template <class T>
T extract_bit_field(T value, u32 start, u32 length) {
    constexpr u32 BITS = 8 * sizeof(T);
    if (length == 0) return 0;
    if (start >= BITS) return value < 0 ? -1 : 0;
    const u32 stop = std::min(start + length, BITS);
    return T(u64(value) << (BITS - stop)) >> (BITS - stop + start);
}

template <class T>
s32 find_highest_non_sign_bit(T value) {
    return 63 - std::countl_zero(u64(value < 0 ? T(~value) : value));
}

// The low bits of these results depend only on the operands' low bits, so one version serves every integer type.
void define_any_width() {
    using T = u64;
    LANEWISE("mov", a) LANEWISE("selp", c & 1 ? a : b) LANEWISE("neg", -a) LANEWISE("not", ~a)
    LANEWISE("add", a + b) LANEWISE("sub", a - b) LANEWISE("mul.lo", a * b) LANEWISE("mad.lo", a * b + c)
    LANEWISE("and", a & b) LANEWISE("or", a | b) LANEWISE("xor", a ^ b)
    LANEWISE("shl", u32(b) < 64 ? a << (b & 63) : 0)
    LANEWISE("bfi", u8(c) < 64 ? b ^ ((b ^ a << u8(c)) & ((u8(e) < 64 ? 1ull << u8(e) : 0) - 1) << u8(c)) : b)
    LANEWISE("join.16", u16(a) | b << 16) LANEWISE("join.32", u32(a) | b << 32)
    LANEWISE("shf.l.wrap.u32", (b << 32 | u32(a)) << (c & 31) >> 32)
    LANEWISE("shf.r.wrap.u32", (b << 32 | u32(a)) >> (c & 31))
    LANEWISE("popc.u32", std::popcount(u32(a))) LANEWISE("popc.u64", std::popcount(a))
    LANEWISE("clz.u32", std::countl_zero(u32(a))) LANEWISE("clz.u64", std::countl_zero(a))
    LANEWISE("brev.u32", reverse_bits(a) >> 32) LANEWISE("brev.u64", reverse_bits(a))
    LANEWISE("fns.u32", find_nth_set_bit(a, b, c)) LANEWISE("prmt.u32", permute_bytes(b << 32 | u32(a), c))
}

template <class T>
void define_comparisons(const std::string& type) {
    LANEWISE("setp.eq." + type, a == b) LANEWISE("setp.ne." + type, a < b || a > b)
    LANEWISE("setp.lt." + type, a < b) LANEWISE("setp.le." + type, a <= b)
    LANEWISE("setp.gt." + type, a > b) LANEWISE("setp.ge." + type, a >= b)
}

template <class T, class From>
T truncate_to_integer(From x) {
    using limits = std::numeric_limits<T>;
    if (x != x) return sizeof(From) == 8 || sizeof(T) == 8 ? T(u64(1) << (8 * sizeof(T) - 1)) : 0;
    return x <= f64(limits::min()) ? limits::min() : x >= f64(limits::max()) ? limits::max() : T(x);
}

template <class T>
void define_conversions(const std::string& type) {
    LANEWISE("extend." + type, a) LANEWISE("cvt.f32." + type, f32(a)) LANEWISE("cvt.f64." + type, f64(a))
}

template <class Narrow>
void define_wide_multiply_add(const std::string& type) {
    using T = u64;  // c has the width of the result
    LANEWISE("mad.wide." + type, u64(Narrow(a)) * u64(Narrow(b)) + c)
}

template <class T, class Wide>
void define_integer(const std::string& type) {
    constexpr u32 BITS = 8 * sizeof(T);
    constexpr bool SIGNED = std::is_signed_v<T>;
    define_comparisons<T>(type);
    define_conversions<T>(type);
    LANEWISE("min." + type, std::min(a, b)) LANEWISE("max." + type, std::max(a, b))
    LANEWISE("abs." + type, a < 0 ? -u64(a) : u64(a))
    LANEWISE("shr." + type, T(u32(b) < BITS ? a >> (b & (BITS - 1)) : a < 0 ? -1 : 0))
    LANEWISE("mul.wide." + type, u64(a) * u64(b)) LANEWISE("mul.hi." + type, T(Wide(a) * Wide(b) >> BITS))
    LANEWISE("div." + type, T(b == 0 ? -1 : SIGNED && b == T(-1) ? -u64(a) : a / b))
    LANEWISE("rem." + type, T(b == 0 ? -1 : SIGNED && b == T(-1) ? 0 : a % b))
    define_wide_multiply_add<T>(type);
    LANEWISE("bfe." + type, extract_bit_field(a, u8(b), u8(c)))
    LANEWISE("bfind." + type, find_highest_non_sign_bit(a))
    LANEWISE("bfind.shiftamt." + type,
             find_highest_non_sign_bit(a) < 0 ? -1 : s32(BITS - 1 - find_highest_non_sign_bit(a)))
}

template <class T>
void define_float(const std::string& type) {
    define_comparisons<T>(type);
    define_conversions<T>(type);
    LANEWISE("setp.equ." + type, !(a < b || a > b)) LANEWISE("setp.neu." + type, a != b)
    LANEWISE("setp.ltu." + type, !(a >= b)) LANEWISE("setp.leu." + type, !(a > b))
    LANEWISE("setp.gtu." + type, !(a <= b)) LANEWISE("setp.geu." + type, !(a < b))
    LANEWISE("setp.nan." + type, a != a || b != b) LANEWISE("setp.num." + type, a == a && b == b)
    LANEWISE("add." + type, a + b) LANEWISE("sub." + type, a - b) LANEWISE("mul." + type, a * b)
    LANEWISE("div." + type, a / b) LANEWISE("fma." + type, std::fma(a, b, c)) LANEWISE("sqrt." + type, std::sqrt(a))
    LANEWISE("rcp." + type, 1 / a) LANEWISE("neg." + type, -a) LANEWISE("abs." + type, std::abs(a))
    LANEWISE("copysign." + type, std::copysign(b, a))
    LANEWISE("min." + type, a < b || b != b ? a : b) LANEWISE("max." + type, a > b || b != b ? a : b)
    LANEWISE("cvt.rzi.s32." + type, truncate_to_integer<s32>(a))
    LANEWISE("cvt.rzi.s64." + type, truncate_to_integer<s64>(a))
    LANEWISE("cvt.rzi.u32." + type, truncate_to_integer<u32>(a))
    LANEWISE("cvt.rzi.u64." + type, truncate_to_integer<u64>(a))
    LANEWISE("cvt.rzi." + type + "." + type, std::trunc(a)) LANEWISE("cvt.rmi." + type + "." + type, std::floor(a))
    LANEWISE("cvt.rpi." + type + "." + type, std::ceil(a)) LANEWISE("cvt.f16." + type, f16(a))
    LANEWISE("cvt.rni." + type + "." + type, std::nearbyint(a))
    LANEWISE("cvt.rni.s32." + type, truncate_to_integer<s32>(std::nearbyint(a)))
    LANEWISE("cvt.rni.s64." + type, truncate_to_integer<s64>(std::nearbyint(a)))
    LANEWISE("cvt.rmi.s32." + type, truncate_to_integer<s32>(std::floor(a)))
    LANEWISE("cvt.rmi.s64." + type, truncate_to_integer<s64>(std::floor(a)))
    LANEWISE("rsqrt." + type, 1 / std::sqrt(a))
}

}  // namespace

void define_arithmetic() {
    define_any_width();
    define_conversions<s8>("s8"), define_conversions<u8>("u8"), define_conversions<f16>("f16");
    define_integer<s16, s64>("s16"), define_integer<s32, s64>("s32"), define_integer<s64, __int128>("s64");
    define_integer<u16, u64>("u16"), define_integer<u32, u64>("u32"), define_integer<u64, unsigned __int128>("u64");
    define_float<f32>("f32"), define_float<f64>("f64");
}
