// The target's own top tokens, kept from every verified row and keyed by the last 1 to 4 tokens.
#pragma once

#include <cstdlib>
#include <memory>
#include <new>

#include "text.h"

namespace outrider::lookup {

constexpr int kTop = 8;  // tokens recycled from a row

class Recycled {
  public:
    static constexpr int kOrders = 4;

    struct Entry {
        std::uint64_t key;
        std::uint32_t writer;  // the request that wrote last
        float weight;          // about how many rows were averaged
        Token tokens[kTop];
        std::uint16_t shares[kTop];

        float prob(int rank) const { return shares[rank] * (1.f / 0xFFFF); }
    };

    Recycled() : entries_(static_cast<Entry*>(std::calloc(kEntries, sizeof(Entry))), std::free) {
        if (!entries_) throw std::bad_alloc();
    }

    const Entry* find(Context context, int order, std::uint64_t salt) const {
        const std::uint64_t key = key_of(context, order, salt);
        const Entry& entry = entries_[key % kEntries];
        return entry.key == key ? &entry : nullptr;
    }

    // Averages a row into the entries of its contexts. A context that shares a place with another replaces it.
    void add(Context context, std::uint64_t salt, std::uint32_t writer, const Guess* top, int count, float weight) {
        for (int order = 1; order <= kOrders; ++order) {
            const std::uint64_t key = key_of(context, order, salt);
            Entry& entry = entries_[key % kEntries];
            if (entry.key != key) entry = {key, writer, 0, {}, {}};
            const float old = std::min(entry.weight, entry.writer == writer ? kMemory : kMemory / 4);
            const float share = weight / (old + weight);
            Guess merged[2 * kTop];
            int size = 0;
            for (; size < kTop && entry.shares[size]; ++size)
                merged[size] = {entry.tokens[size], entry.prob(size) * (1 - share)};
            for (const Guess* guess = top; guess < top + count; ++guess) {
                Guess* same = std::find_if(merged, merged + size, [&](Guess g) { return g.token == guess->token; });
                if (same == merged + size) merged[size++] = {guess->token, 0};
                same->prob += guess->prob * share;
            }
            std::sort(merged, merged + size, [](Guess a, Guess b) { return a.prob > b.prob; });
            entry = {key, writer, old + weight, {}, {}};
            for (int rank = 0; rank < std::min(size, kTop); ++rank) {
                entry.tokens[rank] = merged[rank].token;
                entry.shares[rank] = static_cast<std::uint16_t>(std::min(merged[rank].prob, 1.f) * 0xFFFF);
            }
        }
    }

  private:
    static constexpr std::size_t kEntries = 1 << 19;  // 32 MB, of which only the pages in use are ever touched
    static constexpr float kMemory = 12;

    static std::uint64_t key_of(Context context, int order, std::uint64_t salt) {
        return context.hash(order, salt) | 1ull << 63;
    }

    std::unique_ptr<Entry[], void (*)(void*)> entries_;
};

}  // namespace outrider::lookup
