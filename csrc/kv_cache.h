// Writing the paged KV cache: RoPE on the way in, and moving accepted rows into place.
#pragma once

#include "quantize.h"
#include "threads.h"

namespace outrider {
namespace {

// One head of one layer.
//
// In int8 the width is a multiple of kGroup, and each half of a page ends with [width / kGroup, slot] float32 scales.
// Keys are quantised as weights are, in rotated groups, and lie as [width / 4, slot, 4] bytes with an offset of 128, so
// that scores take the integer product. A value has one scale, the first of its slot.
template <class T>
struct CacheHead {
    static constexpr bool kIsInt8 = sizeof(T) == 1;
    static constexpr Int kRun = kIsInt8 ? 4 : 1;  // elements of a key that lie together

    T* data;
    Int width, page_stride, value_offset;

    CacheHead(const CacheLayer& cache, Int head)
        : data(static_cast<T*>(cache.data) + head * cache.head_stride),
          width(round_up(cache.head_dim, kIsInt8 ? kGroup : 16)),
          page_stride(cache.page_stride),
          value_offset(cache.value_offset) {}
    T* keys(Int page) const { return data + page * page_stride; }
    T* values(Int page) const { return keys(page) + value_offset; }
    T* key(Int slot) const { return keys(slot / kPageSize) + slot % kPageSize * kRun; }
    T* value(Int slot) const { return values(slot / kPageSize) + slot % kPageSize * width; }
    float* key_scales(Int slot) const { return scales(keys(slot / kPageSize)) + slot % kPageSize; }
    float* value_scale(Int slot) const { return scales(values(slot / kPageSize)) + slot % kPageSize; }
    float* scales(T* half) const { return reinterpret_cast<float*>(half + kPageSize * width); }

    void put(Int slot, const float* new_key, const float* new_value, Int size) const {
        T narrowed[kMaxHeadDim];
        if constexpr (kIsInt8) {
            for (Int i = 0; i < size; i += kGroup) {
                const BFloat step =
                    quantize_weights(load_group(new_key, i, size), reinterpret_cast<char*>(narrowed + i));
                write(key_scales(slot) + i / kGroup * kPageSize, std::uint32_t(step.bits) << 16);
            }
            for (Int i = 0; i < width && !kWeightOffset; ++i) narrowed[i] ^= -128;
            F largest = {}, broken = {};
            for (Int i = 0; i < size; i += kLanes) {
                const F v = load_some(new_value + i, size - i);
                largest = max(largest, abs(v)), broken += v * 0;
            }
            const float step = max(max_lanes(largest) * (1.f / 127), 1e-15f), inverse = 1 / step;
            *value_scale(slot) = step + sum_lanes(broken);
            for (Int i = 0; i < width; i += kLanes) {
                const F v = i < size ? load_some(new_value + i, size - i) : F{};
                write(value(slot) + i, low_bytes(round_to_int(v * inverse)));
            }
        } else {
            for (Int i = 0; i < size; i += kLanes) {
                store(narrowed + i, load_some(new_key + i, size - i));
                store(value(slot) + i, load_some(new_value + i, size - i));
            }
        }
        T* column = key(slot);
        for (Int i = 0; i < (kIsInt8 ? width : size); i += kRun)
            std::memcpy(column + i * kPageSize, narrowed + i, kRun * sizeof(T));
    }

    void move(Int from, Int to) const {
        const T* source = key(from);
        T* target = key(to);
        for (Int i = 0; i < width; i += kRun)
            std::memmove(target + i * kPageSize, source + i * kPageSize, kRun * sizeof(T));
        std::memmove(value(to), value(from), width * sizeof(T));
        if constexpr (kIsInt8) {
            for (Int i = 0; i < width / kGroup * kPageSize; i += kPageSize) key_scales(to)[i] = key_scales(from)[i];
            *value_scale(to) = *value_scale(from);
        }
    }

    void prefetch_slot(Int slot) const {
        for (Int i = 0; i < kPageSize * width; i += 64 / sizeof(T)) prefetch<2>(keys(slot / kPageSize) + i);
        for (Int i = 0; i < width; i += 64 / sizeof(T)) prefetch<2>(value(slot) + i);
    }
};

// Calls `body` with a value of the cache's element type.
template <class Body>
OUTRIDER_INLINE void with_element(const CacheLayer& cache, Body body) {
    if (cache.type == kFloat32) return body(float{});
    if (cache.type == kInt8) return body(std::int8_t{});
    body(Half{});
}

void rope_angles(const RopeAnglesArgs& args) {
    const float factor = args.factor;
    for (Int row = 0; row < args.num_rows; ++row) {
        float* out = args.out + row * 2 * args.num_frequencies;
        for (Int i = 0; i < args.num_frequencies; ++i) {
            const float angle = args.positions[row] * args.frequencies[i];
            out[i] = __builtin_cosf(angle) * factor;
            out[args.num_frequencies + i] = __builtin_sinf(angle) * factor;
        }
    }
}

inline void norm_and_rotate(float* x, Int size, const float* gain, float eps, const float* angles) {
    if (gain) {
        const float inverse = inverse_rms(x, size, eps);
        for (Int i = 0; i < size; ++i) x[i] = x[i] * inverse * gain[i];
    }
    const Int half = size / 2;
    for (Int i = 0; i < half; i += kLanes) {
        const Int count = half - i;
        const F a = load_some(x + i, count), b = load_some(x + half + i, count);
        const F cosine = load_some(angles + i, count), sine = load_some(angles + half + i, count);
        store_some(x + i, count, a * cosine - b * sine);
        store_some(x + half + i, count, b * cosine + a * sine);
    }
}

template <class T>
void rope_and_store_as(const RopeAndStoreArgs& args) {
    const Int size = args.cache.head_dim, num_kv_heads = args.cache.num_kv_heads;
    const Int group = args.num_heads / num_kv_heads;
    parallel_for(args.num_rows * args.num_heads > 24 ? args.num_threads : 1, num_kv_heads, [&](Int kv_head) {
        const CacheHead<T> head(args.cache, kv_head);
        if (kv_head + 1 < num_kv_heads) CacheHead<T>(args.cache, kv_head + 1).prefetch_slot(args.slots[0]);
        for (Int row = 0; row < args.num_rows; ++row) {
            float* queries = args.qkv + row * (args.num_heads + 2 * num_kv_heads) * size;
            float* key = queries + (args.num_heads + kv_head) * size;
            const float* value = key + num_kv_heads * size;
            const float* angles = args.angles + row * size;
            for (Int h = kv_head * group; h < (kv_head + 1) * group; ++h)
                norm_and_rotate(queries + h * size, size, args.query_gain, args.eps, angles);
            norm_and_rotate(key, size, args.key_gain, args.eps, angles);
            head.put(args.slots[row], key, value, size);
        }
    });
}

template <class T>
void store_rows_as(const StoreArgs& args) {
    const Int size = args.cache.head_dim, num_kv_heads = args.cache.num_kv_heads;
    parallel_for(args.num_rows * num_kv_heads > 24 ? args.num_threads : 1, num_kv_heads, [&](Int kv_head) {
        const CacheHead<T> head(args.cache, kv_head);
        if (kv_head + 1 < num_kv_heads) CacheHead<T>(args.cache, kv_head + 1).prefetch_slot(args.slots[0]);
        for (Int row = 0; row < args.num_rows; ++row) {
            head.put(args.slots[row], args.keys + row * args.key_stride + kv_head * size,
                     args.values + row * args.value_stride + kv_head * size, size);
        }
    });
}

template <class T>
void move_slots_as(const MoveSlotsArgs& args) {
    parallel_for(args.num_threads, args.cache.num_kv_heads, [&](Int index) {
        const CacheHead<T> head(args.cache, index);
        if (index + 1 < args.cache.num_kv_heads) CacheHead<T>(args.cache, index + 1).prefetch_slot(args.moves[0]);
        for (Int move = 0; move < args.num_moves; ++move) head.move(args.moves[2 * move], args.moves[2 * move + 1]);
    });
}

void rope_and_store(const RopeAndStoreArgs& args) {
    with_element(args.cache, [&](auto element) { rope_and_store_as<decltype(element)>(args); });
}

void store_rows(const StoreArgs& args) {
    with_element(args.cache, [&](auto element) { store_rows_as<decltype(element)>(args); });
}

void move_slots(const MoveSlotsArgs& args) {
    with_element(args.cache, [&](auto element) { move_slots_as<decltype(element)>(args); });
}

}  // namespace
}  // namespace outrider
