// The ops that a Transformers model runs between its matmuls, on strided tensors.
//
// An element goes through the same instructions wherever it lies, and a sum adds its terms in an order that only their
// number decides. torch promises neither, which is why its own ops are not batch-invariant.
#pragma once

#include "threads.h"

namespace outrider {
namespace {

constexpr Int kRun = 512;                   // elements that are converted, computed and stored together
constexpr Int kParallelElements = 1 << 14;  // fewer take less time than waking the other threads

// The positions of `N` operands along some axes, visited with the last axis fastest.
template <int N>
struct Axes {
    Int rank = 0, sizes[kMaxAxes], strides[kMaxAxes][N];

    void append(Int size, const Operand* operands, Int axis) {
        if (size == 1) return;
        bool continues = rank > 0;
        for (int i = 0; i < N && continues; ++i) continues = strides[rank - 1][i] == size * operands[i].strides[axis];
        if (continues) size *= sizes[--rank];
        sizes[rank] = size;
        for (int i = 0; i < N; ++i) strides[rank][i] = operands[i].strides[axis];
        ++rank;
    }

    Int count() const {
        Int product = 1;
        for (Int axis = 0; axis < rank; ++axis) product *= sizes[axis];
        return product;
    }

    // Calls `body` with the operands' offsets at each position from `begin` to `end`.
    template <class Body>
    OUTRIDER_INLINE void visit(Int begin, Int end, Body body) const {
        Int index[kMaxAxes] = {}, offsets[N] = {};
        for (Int axis = rank - 1, rest = begin; rest; rest /= sizes[axis--]) {
            index[axis] = rest % sizes[axis];
            for (int i = 0; i < N; ++i) offsets[i] += index[axis] * strides[axis][i];
        }
        for (Int position = begin; position < end; ++position) {
            body(offsets);
            for (Int axis = rank - 1; axis >= 0; --axis) {
                const bool wraps = ++index[axis] == sizes[axis];
                for (int i = 0; i < N; ++i) offsets[i] += (wraps ? 1 - sizes[axis] : 1) * strides[axis][i];
                if (!wraps) break;
                index[axis] = 0;
            }
        }
    }
};

// Calls `body` with ranges that together cover 0..count, on several threads if `num_elements` makes that worthwhile.
template <class Body>
OUTRIDER_INLINE void in_ranges(Int count, Int num_elements, Int num_threads, Body body) {
    if (num_elements < kParallelElements || num_threads == 1) return body(0, count);
    parallel(num_threads, [&](const Worker& worker) {
        body(count * worker.index / worker.count, count * (worker.index + 1) / worker.count);
    });
}

// `count` elements as consecutive floats: in place if they already are, and else in `buffer`.
inline const float* floats_of(const Operand& x, Int offset, Int stride, Int count, float* buffer) {
    const auto convert = [&](auto* data) {
        for (Int i = 0; i < count; ++i) buffer[i] = data[offset + i * stride];
        return buffer;
    };
    if (x.type == kBool) return convert(static_cast<const std::uint8_t*>(x.data));
    if (x.type == kInt64) return convert(static_cast<const Int*>(x.data));
    const auto* data = static_cast<const float*>(x.data);
    if (data && stride) return stride == 1 ? data + offset : convert(data);
    const F value = splat(data ? data[offset] : static_cast<float>(x.value));
    for (Int i = 0; i < count; i += kLanes) store(buffer + i, value);
    return buffer;
}

OUTRIDER_INLINE F sigmoid(F x) { return 1 / (1 + exp(-x)) + (x == x ? F{} : x); }

OUTRIDER_INLINE F whole_range_exp(F x) {
    const F root = exp(x * 0.5f);
    return x < -80.f ? F{} : x == x ? root * root : x;
}

OUTRIDER_INLINE F tanh(F x) {
    const F square = x * x;  // near zero, the difference below would lose the leading digits
    const F series = fma(fma(fma(square, splat(-17.f / 315), splat(2.f / 15)), square, splat(-1.f / 3)) * square, x, x);
    return abs(x) >= 0.125f ? 1 - 2 / (1 + exp(2 * x)) : series;
}

// Formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7.
OUTRIDER_INLINE F erf(F x) {
    const F t = 1 / fma(abs(x), splat(0.3275911f), splat(1.f));
    F series = splat(1.061405429f);
    constexpr float kTerms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    for (const float term : kTerms) series = fma(series, t, splat(term));
    const F size = 1 - series * t * exp(-x * x);
    return x < 0.f ? -size : size;
}

template <class Scalar>
OUTRIDER_INLINE F each_lane(F a, F b, Scalar scalar) {
    for (int lane = 0; lane < kLanes; ++lane) a[lane] = scalar(a[lane], b[lane]);
    return a;
}

// Applies a function to `count` floats of each input. Booleans are 0 and 1.
inline void map_run(Int function, const float* const* inputs, float* out, Int count) {
    const float *first = inputs[0], *second = inputs[1], *third = inputs[2];
    const F one = splat(1.f), zero = {};
#define OUTRIDER_MAP(name, expression)                                                                              \
    case name: {                                                                                                    \
        const auto apply = [&](F a, F b, F c) __attribute__((always_inline)) { return expression; };                \
        Int i = 0;                                                                                                  \
        for (; i + kLanes <= count; i += kLanes)                                                                    \
            store(out + i, apply(load(first + i), load(second + i), load(third + i)));                              \
        if (const Int rest = count - i)                                                                             \
            store_some(out + i, rest,                                                                               \
                       apply(load_some(first + i, rest), load_some(second + i, rest), load_some(third + i, rest))); \
        return;                                                                                                     \
    }
#define OUTRIDER_MAP_LANES(name, expression) \
    OUTRIDER_MAP(name, each_lane(a, b, [](float x, float y) { return expression; }))
    switch (function) {
        OUTRIDER_MAP(kCopy, a)
        OUTRIDER_MAP(kPlus, a + b)
        OUTRIDER_MAP(kMinus, a - b)
        OUTRIDER_MAP(kTimes, a * b)
        OUTRIDER_MAP(kOver, a / b)
        OUTRIDER_MAP(kMinimum, b == b ? min(a, b) : b)
        OUTRIDER_MAP(kMaximum, b == b ? max(a, b) : b)
        OUTRIDER_MAP(kLess, a < b ? one : zero)
        OUTRIDER_MAP(kAtMost, a <= b ? one : zero)
        OUTRIDER_MAP(kEqual, a == b ? one : zero)
        OUTRIDER_MAP(kWhere, a != 0.f ? b : c)
        OUTRIDER_MAP(kAbs, abs(a))
        OUTRIDER_MAP(kExp, whole_range_exp(a))
        OUTRIDER_MAP(kSigmoid, sigmoid(a))
        OUTRIDER_MAP(kSilu, a / (1 + exp(-a)))
        OUTRIDER_MAP(kTanh, tanh(a))
        OUTRIDER_MAP(kErf, erf(a))
        OUTRIDER_MAP(kGelu, 0.5f * a * (1 + erf(a * 0.70710678f)))
        OUTRIDER_MAP(kGeluTanh, a / (1 + exp(a * fma(a * a, splat(-0.071354816f), splat(-1.5957691f)))))
        OUTRIDER_MAP_LANES(kSqrt, __builtin_sqrtf(x))
        OUTRIDER_MAP_LANES(kRsqrt, 1 / __builtin_sqrtf(x))
        OUTRIDER_MAP_LANES(kSoftplus, x > y ? x : __builtin_log1pf(__builtin_expf(x)))
        OUTRIDER_MAP_LANES(kExpm1, __builtin_expm1f(x))
        OUTRIDER_MAP_LANES(kLog, __builtin_logf(x))
        OUTRIDER_MAP_LANES(kLog1p, __builtin_log1pf(x))
        OUTRIDER_MAP_LANES(kCos, __builtin_cosf(x))
        OUTRIDER_MAP_LANES(kSin, __builtin_sinf(x))
        OUTRIDER_MAP_LANES(kPow, __builtin_powf(x, y))
    }
#undef OUTRIDER_MAP_LANES
#undef OUTRIDER_MAP
}

void map(const MapArgs& args) {
    const Operand* operands = args.operands;
    const Operand& out = operands[0];
    Int order[kMaxAxes];  // the axes, in the order in which the output lies in memory
    for (Int axis = 0; axis < kMaxAxes; ++axis) {
        Int place = axis;
        for (; place && out.strides[order[place - 1]] < out.strides[axis]; --place) order[place] = order[place - 1];
        order[place] = axis;
    }
    Axes<4> axes;
    for (const Int axis : order) axes.append(args.sizes[axis], operands, axis);
    const Int total = axes.count(), length = axes.rank ? axes.sizes[--axes.rank] : 1;
    Int steps[4] = {};
    if (length > 1) std::memcpy(steps, axes.strides[axes.rank], sizeof steps);

    const auto run_line = [&](const Int* offsets, Int begin, Int end) {
        alignas(64) float buffers[4][kRun];
        for (Int first = begin; first < end; first += kRun) {
            const Int count = min(kRun, end - first), at = offsets[0] + first * steps[0];
            const float* inputs[3];
            for (Int i = 1; i < 4; ++i) {
                inputs[i - 1] = i > args.num_inputs ? inputs[0]
                                                    : floats_of(operands[i], offsets[i] + first * steps[i], steps[i],
                                                                count, buffers[i]);
            }
            const bool direct = out.type == kFloat32 && steps[0] == 1;
            map_run(args.function, inputs, direct ? static_cast<float*>(out.data) + at : buffers[0], count);
            for (Int i = 0; i < count && !direct; ++i) {
                if (out.type == kBool) static_cast<std::uint8_t*>(out.data)[at + i * steps[0]] = buffers[0][i] != 0;
                else static_cast<float*>(out.data)[at + i * steps[0]] = buffers[0][i];
            }
        }
    };
    in_ranges(axes.rank ? axes.count() : length, total, args.num_threads, [&](Int begin, Int end) {
        constexpr Int kStart[4] = {};
        if (!axes.rank) return run_line(kStart, begin, end);
        axes.visit(begin, end, [&](const Int* offsets) { run_line(offsets, 0, length); });
    });
}

// The indices of the `count` greatest values, greatest first. A tie goes to the lower index.
inline void top_indices(const float* values, Int length, Int* out, Int stride, Int count) {
    for (Int i = 0; i < length; ++i) {
        Int place = min(i, count);
        for (; place && values[i] > values[out[(place - 1) * stride]]; --place) {
            if (place < count) out[place * stride] = out[(place - 1) * stride];
        }
        if (place < count) out[place * stride] = i;
    }
}

inline void run_along(const AlongArgs& args, const Int* offsets, float* buffer) {
    const auto &out = args.operands[0], &x = args.operands[1], &other = args.operands[2];
    constexpr Int kLast = kMaxAxes - 1;
    const Int length = args.sizes[kLast], step = out.strides[kLast];
    const float* values = floats_of(x, offsets[1], x.strides[kLast], length, buffer);
    if (args.function == kTopK)
        return top_indices(values, length, static_cast<Int*>(out.data) + offsets[0], step, args.out_length);
    float* result = static_cast<float*>(out.data) + offsets[0];
    const auto index = [&](Int i, Int limit) {
        return min(max<Int>(static_cast<const Int*>(other.data)[offsets[2] + i * other.strides[kLast]], 0), limit - 1);
    };
    if (args.function == kGather) {
        for (Int i = 0; i < args.out_length; ++i) result[i * step] = values[index(i, length)];
    } else if (args.function == kScatter) {
        for (Int i = 0; i < length; ++i) result[index(i, args.out_length) * step] = values[i];
    } else if (args.function == kGreatest) {
        *result = values[0];
        for (Int i = 1; i < length; ++i) *result = values[i] == values[i] ? max(*result, values[i]) : values[i];
    } else {
        const float* factors =
            floats_of(other, offsets[2], other.strides[kLast], length, buffer + round_up(length, kLanes));
        F sum = {};
        for (Int i = 0; i < length; i += kLanes)
            sum = fma(load_some(values + i, length - i), load_some(factors + i, length - i), sum);
        *result = sum_lanes(sum);
    }
}

void along(const AlongArgs& args) {
    Axes<3> axes;
    for (Int axis = 0; axis < kMaxAxes - 1; ++axis) axes.append(args.sizes[axis], args.operands, axis);
    const Int count = axes.count(), length = args.sizes[kMaxAxes - 1];
    in_ranges(count, count * length, args.num_threads, [&](Int begin, Int end) {
        auto* buffer = static_cast<float*>(scratch(1, 2 * round_up(length, kLanes) * sizeof(float)));
        axes.visit(begin, end, [&](const Int* offsets) { run_along(args, offsets, buffer); });
    });
}

}  // namespace
}  // namespace outrider
