// Recurrent layers on prompts and trees: the short convolution, and the scan of the gated delta rule and of Mamba-2.
//
// Every node is advanced from its parent's state with the arithmetic of plain decoding, since the chunked matrix forms
// round differently. The state is cut into tiles that fit the first-level cache, and each tile goes through all of a
// sequence's steps before the next is read. So memory sees one read and one write of the state, whatever the tree.
#pragma once

#include "threads.h"

namespace outrider {
namespace {

constexpr Int kStateVectors = kStateColumns / kLanes;
constexpr Int kConvChannels = 256;  // in a tile

// One tile of one sequence's state, with the buffers that its steps name.
class StateTile {
  public:
    StateTile(const RecurrentPlan& plan, Int sequence, Int offset, Int size, Int extra = 0)
        : plan_(plan), sequence_(plan.sequences[sequence]), offset_(plan.state_offset + offset), size_(size) {
        spare_ = static_cast<float*>(scratch(1, (sequence_.num_buffers * size + extra + 1) * sizeof(float)));
    }

    const RecurrentStep* begin() const { return plan_.steps + sequence_.first_step; }
    const RecurrentStep* end() const { return plan_.steps + sequence_.end_step; }
    float* buffer(Int number) const { return number ? spare_ + (number - 1) * size_ : in_slot(sequence_.slot); }
    float* extra() const { return spare_ + sequence_.num_buffers * size_; }
    float* log(const RecurrentStep& step) const {
        return step.log_row < 0 ? nullptr : plan_.log + step.log_row * plan_.log_stride + plan_.log_offset;
    }
    void save(const RecurrentStep& step) const {
        if (step.saved_slot >= 0) std::memcpy(in_slot(step.saved_slot), buffer(0), size_ * sizeof(float));
    }

  private:
    float* in_slot(Int slot) const { return plan_.states + slot * plan_.state_stride + offset_; }

    const RecurrentPlan& plan_;
    const RecurrentSequence sequence_;
    const Int offset_, size_;
    float* spare_;
};

// A tile holds the last `width - 1` inputs of its channels, oldest first. The log holds a row's input.
void convolve(const ConvolveArgs& args) {
    const Int num_tiles = ceil_div(args.num_channels, kConvChannels), past = args.width - 1;
    parallel_for(args.num_threads, args.plan.num_sequences * num_tiles, [&](Int item) {
        const Int first = item % num_tiles * kConvChannels, count = min(kConvChannels, args.num_channels - first);
        const StateTile tile(args.plan, item / num_tiles, first * past, count * past);
        for (const RecurrentStep& step : tile) {
            float* log = tile.log(step);
            const float* x = (step.row < 0 ? log : args.x + step.row * args.row_stride) + first;
            const float* state = tile.buffer(step.source);
            if (step.row >= 0) {
                for (Int i = 0; i < count; i += kLanes) {
                    F sum = args.bias ? load_some(args.bias + first + i, count - i) : F{};
                    for (Int tap = 0; tap <= past; ++tap) {
                        sum = fma(load_some((tap < past ? state + tap * count : x) + i, count - i),
                                  load_some(args.weights + tap * args.num_channels + first + i, count - i), sum);
                    }
                    store_some(args.out + step.row * args.num_channels + first + i, count - i, sum);
                }
                if (log) std::memcpy(log + first, x, count * sizeof(float));
            }
            if (step.target < 0 || !past) continue;
            float* next = tile.buffer(step.target);
            std::memmove(next, state + count, (past - 1) * count * sizeof(float));
            std::memcpy(next + (past - 1) * count, x, count * sizeof(float));
            tile.save(step);
        }
    });
}

// The products of two vectors with a tile. `Cold` says that it comes from memory, as will the next.
template <bool WithKey, bool Cold>
OUTRIDER_INLINE void read_state(const float* state, Int size, const float* query, const float* key,
                                F (&by_query)[kStateVectors], F (&by_key)[kStateVectors]) {
    for (Int i = 0; i < size; ++i, state += kStateColumns) {
        if constexpr (Cold) {
            prefetch<2>(state + size * kStateColumns);
            prefetch<2>(state + size * kStateColumns + 16);
        }
        OUTRIDER_UNROLL
        for (Int v = 0; v < kStateVectors; ++v) {
            const F held = load(state + v * kLanes);
            by_query[v] = fma(held, splat(query[i]), by_query[v]);
            if constexpr (WithKey) by_key[v] = fma(held, splat(key[i]), by_key[v]);
        }
    }
}

// A tile is [key_width, kStateColumns] of one head's state, whose columns do not mix. A step adds the outer product of
// its key and its *update* to the decayed state. Its output follows from the parent's state, so a leaf's own state is
// never formed. The log holds a row's keys, updates and decays, which is all that repeating the step takes.
inline void scan_tile(const ScanArgs& args, Int sequence, Int head, Int column) {
    const Int size = args.key_width, padded = round_up(size, kLanes), group = args.num_heads / args.num_key_heads;
    const Int tile_size = size * kStateColumns, count = args.value_width - column;
    const Int offset = (head * ceil_div(args.value_width, kStateColumns) + column / kStateColumns) * tile_size;
    const StateTile tile(args.plan, sequence, offset, tile_size, 3 * padded);
    float *decays = tile.extra(), *decayed_query = decays + padded, *decayed_key = decayed_query + padded;
    const Int key_at = head / group * size, value_at = head * args.value_width + column;
    const Int logged_updates = args.num_key_heads * size;
    const Int logged_decay = logged_updates + args.num_heads * args.value_width + head * args.decay_width;
    bool cold = true;
    for (const RecurrentStep& step : tile) {
        float* log = tile.log(step);
        const bool is_new = step.row >= 0;
        const float* key = (is_new ? args.keys + step.row * args.key_stride : log) + key_at;
        const float* decay =
            is_new ? args.decays + (step.row * args.num_heads + head) * args.decay_width : log + logged_decay;
        for (Int i = 0; i < size; i += kLanes)
            store(decays + i, args.decay_width == 1 ? splat(*decay) : load_some(decay + i, size - i));
        const float* state = tile.buffer(step.source);
        F update[kStateVectors];
        if (is_new) {
            const float* query = args.queries + step.row * args.query_stride + key_at;
            F overlap = {}, by_query[kStateVectors] = {}, by_key[kStateVectors] = {};
            for (Int i = 0; i < size; i += kLanes) {
                const F q = load_some(query + i, size - i), k = load_some(key + i, size - i);
                overlap = fma(q, k, overlap);
                store(decayed_query + i, q * load(decays + i));
                store(decayed_key + i, k * load(decays + i));
            }
            const auto read_with = [&](auto with_key, auto from_memory) __attribute__((always_inline)) {
                read_state<decltype(with_key)::value, decltype(from_memory)::value>(state, size, decayed_query,
                                                                                    decayed_key, by_query, by_key);
            };
            if (args.delta_rule)
                cold ? read_with(Constant<1>{}, Constant<1>{}) : read_with(Constant<1>{}, Constant<0>{});
            else cold ? read_with(Constant<0>{}, Constant<1>{}) : read_with(Constant<0>{}, Constant<0>{});
            cold = false;
            const float rate = args.rates[step.row * args.num_heads + head], own = sum_lanes(overlap);
            const float* value = args.values + step.row * args.value_stride + value_at;
            float* out = args.out + step.row * args.num_heads * args.value_width + value_at;
            OUTRIDER_UNROLL
            for (Int v = 0; v < kStateVectors; ++v) {
                const Int at = v * kLanes;
                update[v] = (load_some(value + at, count - at) - by_key[v]) * rate;
                store_some(out + at, count - at, fma(update[v], splat(own), by_query[v]));
                if (log) store_some(log + logged_updates + value_at + at, count - at, update[v]);
            }
            if (log && !column) std::memcpy(log + logged_decay, decay, args.decay_width * sizeof(float));
            if (log && !column && head % group == 0) std::memcpy(log + key_at, key, size * sizeof(float));
        } else {
            OUTRIDER_UNROLL
            for (Int v = 0; v < kStateVectors; ++v)
                update[v] = load_some(log + logged_updates + value_at + v * kLanes, count - v * kLanes);
        }
        if (step.target < 0) continue;
        float* next = tile.buffer(step.target);
        for (Int i = 0; i < size; ++i, state += kStateColumns, next += kStateColumns) {
            const F kept = splat(decays[i]), k = splat(key[i]);
            OUTRIDER_UNROLL
            for (Int v = 0; v < kStateVectors; ++v)
                store(next + v * kLanes, fma(update[v], k, load(state + v * kLanes) * kept));
        }
        tile.save(step);
    }
}

void scan(const ScanArgs& args) {
    const Int num_tiles = ceil_div(args.value_width, kStateColumns), per_sequence = args.num_heads * num_tiles;
    WorkShares items(args.plan.num_sequences * per_sequence, args.num_threads);
    parallel(args.num_threads, [&](const Worker& worker) {
        items.run(worker, [&](Int item) {
            scan_tile(args, item / per_sequence, item % per_sequence / num_tiles, item % num_tiles * kStateColumns);
        });
    });
}

}  // namespace
}  // namespace outrider
