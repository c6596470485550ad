// Paged attention for prompts and trees.
//
// Row i of a sequence lies at offset i after the committed tokens, but a tree node's position is set by its depth.
// Scores are computed by offset and then moved to their positions. The softmax and the weighted sum run in position
// order from there, so a node gets the bits that plain decoding would give it, and never touches a sibling's value.
//
// The context is cut into blocks at fixed positions. Each block has a softmax of its own, and the results are joined in
// order. So scores stay in the first-level cache, and threads can share one head's context without changing a bit.
#pragma once

#include <type_traits>

#include "kv_cache.h"

namespace outrider {
namespace {

constexpr int kPageVectors = kPageSize / kLanes;
constexpr Int kContextBlock = 1024;
constexpr int kExpVectors = 4;

// A query's attention over some positions. In memory, its weighted sum of values follows it.
struct alignas(sizeof(F)) Partial {
    float largest, total;  // the greatest score, and the sum of exp(score - largest)
    bool is_empty;

    F* sums() { return reinterpret_cast<F*>(this + 1); }
    Partial* at(Int index, Int width) {
        return reinterpret_cast<Partial*>(reinterpret_cast<char*>(this) + index * bytes(width));
    }
    static Int bytes(Int width) { return sizeof(Partial) + width * sizeof(float); }

    void join(Partial& later, Int width) {
        if (later.is_empty) return;
        if (is_empty) return void(std::memcpy(this, &later, bytes(width)));
        const float both = max(largest, later.largest);
        const F own = exp(splat(largest - both)), other = exp(splat(later.largest - both));
        for (Int i = 0; i < width / kLanes; ++i) sums()[i] = fma(later.sums()[i], other, sums()[i] * own);
        largest = both, total = total * own[0] + later.total * other[0];
    }
};

// Up to kTileRows queries of one sequence that share a KV head, over one block of the context. `Cold` says that the
// block's pages are not yet in the processor's caches.
template <class T, bool Cold>
class AttentionTile {
    static constexpr bool kIsInt8 = CacheHead<T>::kIsInt8;
    static constexpr Int kPagesAhead = kIsInt8 ? 8 : 4;  // More pages, or more unrolling, are no faster on Zen 3.

  public:
    static Int scratch_bytes(Int num_nodes) { return kTileRows * (kContextBlock + 2 * num_nodes + 2 * kPageSize) * 4; }

    AttentionTile(const AttendArgs& args, Int sequence, Int kv_head, Int first_query, Int size, Int block, void* memory)
        : args_(args), head_(args.cache, kv_head), size_(size), low_(block * kContextBlock) {
        const Int first_row = args.row_starts[sequence], group = args.num_heads / args.cache.num_kv_heads;
        pages_ = args.pages + args.page_starts[sequence];
        const Int first_node = args.node_starts[sequence], num_nodes = args.node_starts[sequence + 1] - first_node;
        const Int num_earlier = num_nodes - (args.row_starts[sequence + 1] - first_row), high = low_ + kContextBlock;
        const std::int32_t *positions = args.positions + first_node, *parents = args.parents + first_node;
        committed_ = positions[0], num_nodes_ = num_nodes, begin_ = high;
        paths_ = static_cast<std::int32_t*>(memory);
        Int end_offset = 0, row = first_query / group, member = first_query % group;
        for (Int j = 0; j < size; ++j, row += ++member == group, member %= group) {
            Query& query = queries_[j];
            Int node = args.both_ways ? num_nodes - 1 : num_earlier + row;
            const Int end = positions[node] + 1;
            const Int begin = args.window ? positions[num_earlier + row] + 1 - args.window : 0;
            query.begin = min(max(min(max<Int>(begin, args.floors[sequence]), end - 1), low_), high);
            query.end = max(min(end, high), query.begin);
            // Parents come first, so a node whose depth equals its number has every earlier node as an ancestor.
            for (; positions[node] != committed_ + node; node = parents[node])
                path(j)[positions[node] - committed_] = committed_ + node;
            query.in_place = min<Int>(positions[node] + 1, query.end);
            query.vector =
                args.queries + (first_row + row) * args.row_stride + (kv_head * group + member) * args.cache.head_dim;
            if (query.begin == query.end) continue;
            begin_ = min(begin_, query.begin);
            end_offset =
                max<Int>(end_offset, query.in_place == query.end ? query.end : offset_of(j, query.end - 1) + 1);
        }
        end_page_ = ceil_div(end_offset, kPageSize);
        stride_ = ((end_page_ - low_ / kPageSize) | 1) * kPageSize;  // odd, so that rows do not share cache sets
        scores_ = reinterpret_cast<float*>(paths_ + round_up(size * num_nodes, 16));
    }

    // Fills one result for each query.
    void run(Partial* results) {
        const Int width = head_.width;
        Int shared = low_ + kContextBlock;
        for (Int j = 0; j < size_; ++j) {
            std::memset(results->at(j, width), 0, Partial::bytes(width));
            results->at(j, width)->is_empty = queries_[j].begin == queries_[j].end;
            shared = min(shared, results->at(j, width)->is_empty ? 0 : queries_[j].in_place);
        }
        if (!end_page_) return;
        with_constant<kTileRows>(size_, [&](auto rows) { score<decltype(rows)::value>(); });
        for (Int j = 0; j < size_; ++j) {
            if (!results->at(j, width)->is_empty) softmax(j, *results->at(j, width));
        }
        shared = max(shared, begin_);
        with_constant<kTileRows>(
            size_, [&](auto rows) { weigh_range<decltype(rows)::value>(0, begin_, shared, results->sums()); });
        for (Int j = 0; j < size_; ++j) {
            const Query& query = queries_[j];
            if (results->at(j, width)->is_empty) continue;
            F* own = results->at(j, width)->sums();
            weigh_range<1>(j, shared, query.in_place, own);
            for (Int position = max(query.in_place, query.begin); position < query.end; ++position) {
                const T* values = head_.value(slot(offset_of(j, position)));
                const Span span = {values, values, 1};
                weigh<1>(score_at(j, position), &span, 1, own);
            }
        }
    }

  private:
    struct Query {
        const float* vector;
        Int begin, end;  // of the block, it sees the positions begin..end-1, on the path to its node
        Int in_place;    // positions before this one lie at their own offset
    };

    struct Span {  // values within one page
        const T *values, *ahead;
        Int count;
    };

    Int slot(Int offset) const { return pages_[offset / kPageSize] * kPageSize + offset % kPageSize; }
    std::int32_t* path(Int j) const { return paths_ + j * num_nodes_; }
    Int offset_of(Int j, Int position) const { return path(j)[position - committed_]; }
    float* score_at(Int j, Int offset) const { return scores_ + j * stride_ + (offset - low_); }

    // Memory is read in one order: a block's keys page by page, its values likewise, then the next block's keys or
    // else the next head's.
    const T* ahead_of(Int page, bool in_values) const {
        const Int first = begin_ / kPageSize;
        page += kPagesAhead;
        if (page < end_page_) return in_values ? head_.values(pages_[page]) : head_.keys(pages_[page]);
        if (!in_values) return head_.values(pages_[min(page - end_page_ + first, end_page_ - 1)]);
        if (page * kPageSize < committed_) return head_.keys(pages_[page]);
        const Int start = args_.window ? first : 0;
        return head_.keys(pages_[min(page - end_page_ + start, end_page_ - 1)]) + args_.cache.head_stride;
    }

    template <int Rows>
    void score() {
        const Int head_dim = args_.cache.head_dim;
        const float scale = args_.scale;
        alignas(64) std::conditional_t<kIsInt8, char, float> scaled[Rows][kMaxHeadDim];
        ActivationScale steps[kMaxHeadDim / kGroup][Rows];
        for (int j = 0; j < Rows; ++j) {
            if constexpr (kIsInt8) {
                for (Int i = 0; i < head_dim; i += kGroup) {
                    ActivationScale& step = steps[i / kGroup][j];
                    step = quantize_activations<kInt8>(load_group(queries_[j].vector, i, head_dim), scaled[j] + i);
                    step.step *= scale;
                }
            } else {
                for (Int i = 0; i < head_dim; i += kLanes)
                    store(scaled[j] + i, load_some(queries_[j].vector + i, head_dim - i) * scale);
            }
        }
        const Int end = end_page_ * kPageVectors;
        for (Int first = begin_ / kLanes; first < end; first += kTileCols) {
            Keys keys;
            OUTRIDER_UNROLL
            for (int col = 0; col < kTileCols; ++col) {
                const Int vector = min(first + col, end - 1),
                          lane = vector % kPageVectors * kLanes;  // the last repeats
                keys.slots[col] = pages_[vector / kPageVectors] * kPageSize + lane;
                keys.data[col] = head_.keys(pages_[vector / kPageVectors]) + lane * head_.kRun;
                keys.ahead[col] = Cold ? ahead_of(vector / kPageVectors, false) + lane * head_.width : nullptr;
                keys.scores[col] = score_at(0, vector * kLanes);
            }
            if constexpr (kIsInt8) integer_scores<Rows>(keys, scaled, steps);
            else float_scores<Rows>(keys, scaled);
        }
    }

    struct Keys {  // kTileCols vectors of slots
        const T *data[kTileCols], *ahead[kTileCols];
        Int slots[kTileCols];
        float* scores[kTileCols];
    };

    template <int Rows>
    OUTRIDER_INLINE void float_scores(const Keys& keys, const float (*queries)[kMaxHeadDim]) const {
        const Int head_dim = args_.cache.head_dim, stride = stride_;
        F acc[Rows][kTileCols] = {};
        OUTRIDER_UNROLL_TWICE
        for (Int i = 0; i < head_dim; ++i) {
            F k[kTileCols];
            OUTRIDER_UNROLL
            for (int col = 0; col < kTileCols; ++col) k[col] = load(keys.data[col] + i * kPageSize);
            if (Cold && i * kLanes * sizeof(T) % 64 == 0) {
                OUTRIDER_UNROLL
                for (int col = 0; col < kTileCols; ++col) prefetch(keys.ahead[col] + i * kLanes);
            }
            OUTRIDER_UNROLL
            for (int j = 0; j < Rows; ++j) {
                OUTRIDER_UNROLL
                for (int col = 0; col < kTileCols; ++col) acc[j][col] = fma(k[col], splat(queries[j][i]), acc[j][col]);
            }
        }
        OUTRIDER_UNROLL
        for (int j = 0; j < Rows; ++j) {
            OUTRIDER_UNROLL
            for (int col = 0; col < kTileCols; ++col) store(keys.scores[col] + j * stride, acc[j][col]);
        }
    }

    template <int Rows>
    OUTRIDER_INLINE void integer_scores(const Keys& keys, const char (*queries)[kMaxHeadDim],
                                        const ActivationScale (*steps)[Rows]) const {
        const Int stride = stride_;
        for (Int group = 0; group < head_.width / kGroup; ++group) {
            I acc[Rows][kTileCols];
            OUTRIDER_UNROLL
            for (int j = 0; j < Rows; ++j) {
                OUTRIDER_UNROLL
                for (int col = 0; col < kTileCols; ++col) acc[j][col] = splat(steps[group][j].start);
            }
            OUTRIDER_NO_UNROLL
            for (Int i = group * kGroup; i < (group + 1) * kGroup; i += 4) {
                I k[kTileCols];
                OUTRIDER_UNROLL
                for (int col = 0; col < kTileCols; ++col) {
                    k[col] = (I)(read<U>(keys.data[col] + i * kPageSize) ^ (kWeightOffset ? 0 : 0x80808080));
                    if (Cold && i * kLanes % 64 == 0) prefetch(keys.ahead[col] + i * kLanes);
                }
                OUTRIDER_UNROLL
                for (int j = 0; j < Rows; ++j) {
                    const I four = splat(read<std::int32_t>(queries[j] + i));
                    OUTRIDER_UNROLL
                    for (int col = 0; col < kTileCols; ++col) acc[j][col] = dot(acc[j][col], k[col], four);
                }
            }
            // The scores of a vector that repeats are read before any is written, so that they are added only once.
            F key_scales[kTileCols];
            OUTRIDER_UNROLL
            for (int col = 0; col < kTileCols; ++col) {
                key_scales[col] = load(head_.key_scales(keys.slots[col]) + group * kPageSize);
                if constexpr (Cold) {
                    prefetch(keys.ahead[col] + (kPageSize - keys.slots[col] % kPageSize) * head_.width + group * 64);
                    if (!group) prefetch(head_.value_scale(keys.slots[col]));
                }
            }
            OUTRIDER_UNROLL
            for (int j = 0; j < Rows; ++j) {
                F scores[kTileCols];
                OUTRIDER_UNROLL
                for (int col = 0; col < kTileCols; ++col) {
                    const F earlier = group ? load(keys.scores[col] + j * stride) : F{};
                    scores[col] =
                        fma(to_float(finish_dot(acc[j][col])) * key_scales[col], splat(steps[group][j].step), earlier);
                }
                OUTRIDER_UNROLL
                for (int col = 0; col < kTileCols; ++col) store(keys.scores[col] + j * stride, scores[col]);
            }
        }
    }

    // Leaves each position's weight in place of its score. In int8, that includes the scale of its value.
    void softmax(Int j, Partial& result) const {
        const Query& query = queries_[j];
        const Int moved = max(query.in_place, query.begin), first = begin_ / kLanes * kLanes;
        const Int count = round_up(query.end, kLanes) - first;
        for (Int position = moved; position < query.end; ++position)
            *score_at(j, position) = *score_at(j, offset_of(j, position));
        float* scores = score_at(j, first);
        if (const float cap = args_.cap) {
            for (Int i = 0; i < count; i += kLanes)
                store(scores + i, cap - 2 * cap / (1 + exp(load(scores + i) * (2 / cap))));
        }
        for (Int i = 0; i < query.begin - first; ++i) scores[i] = -kInfinity;
        for (Int i = query.end - first; i < count; ++i) scores[i] = -kInfinity;
        F largest[kExpVectors], total = {};
        for (F& each : largest) each = splat(-kInfinity);
        Int i = 0;
        for (; i + kExpVectors * kLanes <= count; i += kExpVectors * kLanes) {
            OUTRIDER_UNROLL
            for (int v = 0; v < kExpVectors; ++v) largest[v] = max(largest[v], load(scores + i + v * kLanes));
        }
        for (; i < count; i += kLanes) largest[0] = max(largest[0], load(scores + i));
        const float shift = max_lanes(max(max(largest[0], largest[1]), max(largest[2], largest[3])));
        const Int whole = kIsInt8 ? query.in_place / kLanes * kLanes - first : 0;  // scaled a vector at a time
        const auto exponentiate = [&](auto vectors, Int at) __attribute__((always_inline)) {
            constexpr int kCount = decltype(vectors)::value;
            F weights[kCount];
            OUTRIDER_UNROLL
            for (int v = 0; v < kCount; ++v) weights[v] = load(scores + at + v * kLanes) - shift;
            exp_each(weights);
            OUTRIDER_UNROLL
            for (int v = 0; v < kCount; ++v, at += kLanes) {
                total += weights[v];
                store(scores + at, at < whole ? weights[v] * load(head_.value_scale(slot(first + at))) : weights[v]);
            }
        };
        for (i = 0; i + kExpVectors * kLanes <= count; i += kExpVectors * kLanes)
            exponentiate(Constant<kExpVectors>{}, i);
        for (; i < count; i += kLanes) exponentiate(Constant<1>{}, i);
        for (Int position = max(first + whole, query.begin); kIsInt8 && position < query.end; ++position)
            *score_at(j, position) *= *head_.value_scale(slot(position < moved ? position : offset_of(j, position)));
        result.largest = shift, result.total = sum_lanes(total);
    }

    // Sums stay in registers for as many pages as are being prefetched meanwhile.
    template <int Rows>
    void weigh_range(Int j, Int from, Int to, F* sums) const {
        while (from < to) {
            const float* weights = score_at(j, from);
            Span spans[kPagesAhead];
            Int num_spans = 0;
            for (; from < to && num_spans < kPagesAhead; from += spans[num_spans++].count) {
                spans[num_spans] = {head_.value(slot(from)), Cold ? ahead_of(from / kPageSize, true) : nullptr,
                                    min(to - from, kPageSize - from % kPageSize)};
            }
            weigh<Rows>(weights, spans, num_spans, sums);
        }
    }

    template <int Rows>
    OUTRIDER_INLINE void weigh(const float* weights, const Span* spans, Int num_spans, F* sums) const {
        const Int vectors = head_.width / kLanes;
        Int i = 0;
        for (; i + kTileCols <= vectors; i += kTileCols)
            weigh_columns<Rows, kTileCols>(weights, spans, num_spans, i * kLanes, sums + i);
        for (; i < vectors; ++i) weigh_columns<Rows, 1>(weights, spans, num_spans, i * kLanes, sums + i);
    }

    template <int Rows, int Cols>
    OUTRIDER_INLINE void weigh_columns(const float* weights, const Span* spans, Int num_spans, Int column,
                                       F* sums) const {
        const Int width = head_.width, vectors = Partial::bytes(width) / sizeof(F), stride = stride_;
        F acc[Rows][Cols];
        OUTRIDER_UNROLL
        for (int j = 0; j < Rows; ++j) {
            OUTRIDER_UNROLL
            for (int col = 0; col < Cols; ++col) acc[j][col] = sums[j * vectors + col];
        }
        for (const Span* span = spans; span < spans + num_spans; ++span) {
            const T* values = span->values + column;
            const Int ahead = Cold ? span->ahead - span->values : 0;
            OUTRIDER_UNROLL_TWICE
            for (const float* end = weights + span->count; weights < end; ++weights, values += width) {
                if constexpr (Cold) {
                    OUTRIDER_UNROLL
                    for (unsigned line = 0; line < Cols * kLanes; line += 64 / sizeof(T))
                        prefetch(values + ahead + line);
                }
                F v[Cols];
                OUTRIDER_UNROLL
                for (int col = 0; col < Cols; ++col) v[col] = load(values + col * kLanes);
                OUTRIDER_UNROLL
                for (int j = 0; j < Rows; ++j) {
                    OUTRIDER_UNROLL
                    for (int col = 0; col < Cols; ++col)
                        acc[j][col] = fma(v[col], splat(weights[j * stride]), acc[j][col]);
                }
            }
        }
        OUTRIDER_UNROLL
        for (int j = 0; j < Rows; ++j) {
            OUTRIDER_UNROLL
            for (int col = 0; col < Cols; ++col) sums[j * vectors + col] = acc[j][col];
        }
    }

    const AttendArgs& args_;
    const CacheHead<T> head_;
    const Int size_, low_;
    const std::int32_t* pages_;
    Int committed_, num_nodes_, begin_, end_page_, stride_;
    std::int32_t* paths_;  // for each query, the offsets of the positions that do not lie in place
    float* scores_;
    Query queries_[kTileRows];
};

// Some tiles of the queries of one sequence and KV head.
template <class T>
struct AttentionItem {
    const AttendArgs& args;
    Int kv_head, sequence = 0, num_queries, num_tiles, first_tile, end_tile, num_nodes, num_blocks, width;

    static Int queries_of(const AttendArgs& args, Int s) {
        return (args.row_starts[s + 1] - args.row_starts[s]) * (args.num_heads / args.cache.num_kv_heads);
    }
    static Int blocks_of(const AttendArgs& args, Int s) {
        const Int first = args.node_starts[s], count = args.node_starts[s + 1] - first;
        return count ? ceil_div(args.positions[first] + count, kContextBlock) : 0;
    }

    AttentionItem(const AttendArgs& args, Int kv_head, Int part, Int tiles_per_item) : args(args), kv_head(kv_head) {
        for (;; part -= ceil_div(num_tiles, tiles_per_item), ++sequence) {
            num_tiles = ceil_div(num_queries = queries_of(args, sequence), kTileRows);
            if (part < ceil_div(num_tiles, tiles_per_item)) break;
        }
        first_tile = part * tiles_per_item, end_tile = min(num_tiles, first_tile + tiles_per_item);
        num_nodes = args.node_starts[sequence + 1] - args.node_starts[sequence];
        num_blocks = blocks_of(args, sequence), width = CacheHead<T>(args.cache, 0).width;
    }

    Int first_query(Int tile) const { return num_queries * tile / num_tiles; }
    Int size() const { return first_query(end_tile) - first_query(first_tile); }
    Int tile_bytes() const { return round_up(AttentionTile<T, true>::scratch_bytes(num_nodes), 64) + 64; }

    void attend(Int tile, Int block, bool is_warm, void* memory, Partial* results) const {
        const Int first = first_query(tile), size = first_query(tile + 1) - first;
        if (is_warm) AttentionTile<T, false>(args, sequence, kv_head, first, size, block, memory).run(results);
        else AttentionTile<T, true>(args, sequence, kv_head, first, size, block, memory).run(results);
    }

    // Each block is read from memory once for all the tiles.
    void run(bool is_warm) const {
        char* memory = static_cast<char*>(scratch(1, tile_bytes() + (size() + kTileRows) * Partial::bytes(width)));
        Partial *results = reinterpret_cast<Partial*>(memory + tile_bytes()), *later = results->at(size(), width);
        for (Int block = 0; block < num_blocks; ++block) {
            for (Int tile = first_tile; tile < end_tile; ++tile) {
                Partial* own = results->at(first_query(tile) - first_query(first_tile), width);
                attend(tile, block, (is_warm && num_blocks == 1) || tile > first_tile, memory, block ? later : own);
                for (Int j = 0; block && j < first_query(tile + 1) - first_query(tile); ++j)
                    own->at(j, width)->join(*later->at(j, width), width);
            }
        }
        finish(results);
    }

    void finish(Partial* results) const {
        const Int group = args.num_heads / args.cache.num_kv_heads, head_dim = args.cache.head_dim;
        for (Int j = 0, query = first_query(first_tile), count = size(); j < count; ++j, ++query) {
            Partial& result = *results->at(j, width);
            const Int head = kv_head * group + query % group;
            float* out = args.out + ((args.row_starts[sequence] + query / group) * args.num_heads + head) * head_dim;
            const float total = result.total + (args.sinks ? exp(splat(args.sinks[head] - result.largest))[0] : 0);
            for (Int i = 0; i < head_dim; i += kLanes)
                store_some(out + i, head_dim - i, result.sums()[i / kLanes] / total);
        }
    }
};

template <class T>
void attend_as(const AttendArgs& args) {
    using Item = AttentionItem<T>;
    const Int num_kv_heads = args.cache.num_kv_heads;
    Int tiles_per_head = 0, items_per_head = 0, most_blocks = 0;
    for (Int s = 0; s < args.num_sequences; ++s) tiles_per_head += ceil_div(Item::queries_of(args, s), kTileRows);
    // A thread keeps a head to itself, and in its caches, unless that would leave other threads idle.
    const Int tiles_per_item = min<Int>(max<Int>(num_kv_heads * tiles_per_head / (8 * args.num_threads), 1), 16);
    for (Int s = 0; s < args.num_sequences; ++s) {
        items_per_head += ceil_div(Item::queries_of(args, s), kTileRows * tiles_per_item);
        most_blocks = max(most_blocks, Item::blocks_of(args, s));
    }
    const Int num_items = num_kv_heads * items_per_head;
    const auto item_at = [&](Int i) { return Item(args, i / items_per_head, i % items_per_head, tiles_per_item); };
    if (most_blocks < 2 || args.num_threads < 2 || num_items >= 4 * args.num_threads) {
        WorkShares items(num_items, args.num_threads);
        return parallel(args.num_threads, [&](const Worker& worker) {
            Int warm = -1;
            items.run(worker, [&](Int index) {
                const Item item = item_at(index);
                item.run(warm == item.sequence * num_kv_heads + item.kv_head);
                warm = item.sequence * num_kv_heads + item.kv_head;
            });
        });
    }
    // There are too few tiles for the threads, so each block of each tile is an item.
    const Int width = CacheHead<T>(args.cache, 0).width;
    auto* all = static_cast<Partial*>(scratch(0, num_items * most_blocks * kTileRows * Partial::bytes(width)));
    WorkShares blocks(num_items * most_blocks, args.num_threads);
    parallel(args.num_threads, [&](const Worker& worker) {
        blocks.run(worker, [&](Int index) {
            const Item item = item_at(index / most_blocks);
            if (index % most_blocks >= item.num_blocks) return;
            void* memory = scratch(1, item.tile_bytes());
            item.attend(item.first_tile, index % most_blocks, false, memory, all->at(index * kTileRows, width));
        });
        wait_for_all(worker);
        for_share(worker, num_items, [&](Int index) {
            const Item item = item_at(index);
            Partial* results = all->at(index * most_blocks * kTileRows, width);
            for (Int block = 1; block < item.num_blocks; ++block) {
                for (Int j = 0; j < item.size(); ++j)
                    results->at(j, width)->join(*results->at(block * kTileRows + j, width), width);
            }
            item.finish(results);
        });
    });
}

void attend(const AttendArgs& args) {
    with_element(args.cache, [&](auto element) { attend_as<decltype(element)>(args); });
}

}  // namespace
}  // namespace outrider
