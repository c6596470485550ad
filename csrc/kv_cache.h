// Writing the paged KV cache: RoPE on the way in, and moving accepted rows into place.
#pragma once

#include "threads.h"

namespace outrider {
namespace {

// One head of one layer.
template <class T>
struct CacheHead {
    T* data;
    Int width, page_stride, value_offset;

    CacheHead(const CacheLayer& cache, Int head)
        : data(static_cast<T*>(cache.data) + head * cache.head_stride),
          width(round_up(cache.head_dim, 16)),
          page_stride(cache.page_stride),
          value_offset(cache.value_offset) {}
    T* keys(Int page) const { return data + page * page_stride; }
    T* values(Int page) const { return keys(page) + value_offset; }
    T* key(Int slot) const { return keys(slot / kPageSize) + slot % kPageSize; }  // elements lie kPageSize apart
    T* value(Int slot) const { return values(slot / kPageSize) + slot % kPageSize * width; }

    void put(Int slot, const float* new_key, const float* new_value, Int size) const {
        T narrowed[kMaxHeadDim];
        for (Int i = 0; i < size; i += kLanes) {
            store(narrowed + i, load_some(new_key + i, size - i));
            store(value(slot) + i, load_some(new_value + i, size - i));
        }
        T* column = key(slot);
        for (Int i = 0; i < size; ++i) column[i * kPageSize] = narrowed[i];
    }

    void prefetch_slot(Int slot) const {
        for (Int i = 0; i < kPageSize * width; i += 64 / sizeof(T)) prefetch<2>(keys(slot / kPageSize) + i);
        for (Int i = 0; i < width; i += 64 / sizeof(T)) prefetch<2>(value(slot) + i);
    }
};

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
        for (Int move = 0; move < args.num_moves; ++move) {
            const Int from = args.moves[2 * move], to = args.moves[2 * move + 1];
            const T* source = head.key(from);
            T* target = head.key(to);
            for (Int i = 0; i < head.width; ++i) target[i * kPageSize] = source[i * kPageSize];
            std::memcpy(head.value(to), head.value(from), head.width * sizeof(T));
        }
    });
}

void rope_and_store(const RopeAndStoreArgs& args) {
    args.cache.type == kFloat32 ? rope_and_store_as<float>(args) : rope_and_store_as<Half>(args);
}

void store_rows(const StoreArgs& args) {
    args.cache.type == kFloat32 ? store_rows_as<float>(args) : store_rows_as<Half>(args);
}

void move_slots(const MoveSlotsArgs& args) {
    args.cache.type == kFloat32 ? move_slots_as<float>(args) : move_slots_as<Half>(args);
}

}  // namespace
}  // namespace outrider
