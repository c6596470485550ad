// Paged attention for prompts and trees.
//
// Row i of a sequence lies at offset i after the committed tokens, but a tree node's position is set by its depth.
// Scores are computed by offset and then moved to their positions. The softmax and the weighted sum run in position
// order from there, so a node gets the bits that plain decoding would give it, and never touches a sibling's value.
//
// Attention dominates the prefill of a long prompt, and most of its time goes to the two products, in float32.
#pragma once

#include "kv_cache.h"

namespace outrider {
namespace {

constexpr int kPageVectors = kPageSize / kLanes;
constexpr Int kPagesAhead = 4;  // Eight pages, or more unrolling, are no faster on Zen 3.
constexpr int kExpVectors = 4;

// Up to kTileRows queries of one sequence that share a KV head. `Cold` says that the head's pages are not yet in
// the processor's caches.
template <class T, bool Cold>
class AttentionTile {
  public:
    AttentionTile(const AttendArgs& args, Int sequence, Int kv_head, Int first_query, Int size)
        : args_(args), head_(args.cache, kv_head), size_(size) {
        const Int first_row = args.row_starts[sequence], group = args.num_heads / args.cache.num_kv_heads;
        pages_ = args.pages + args.page_starts[sequence];
        const Int first_node = args.node_starts[sequence], num_nodes = args.node_starts[sequence + 1] - first_node;
        const Int num_earlier = num_nodes - (args.row_starts[sequence + 1] - first_row);
        positions_ = args.positions + first_node;
        parents_ = args.parents + first_node;
        committed_ = positions_[0];
        for (Int j = 0; j < size; ++j) {
            Query& query = queries_[j];
            const Int row = (first_query + j) / group;
            query.row = args.both_ways ? num_nodes - 1 : num_earlier + row;
            query.end = positions_[query.row] + 1;
            query.begin = args.window ? positions_[num_earlier + row] + 1 - args.window : 0;
            query.begin = min(max<Int>(query.begin, args.floors[sequence]), query.end - 1);
            begin_ = j ? min(begin_, query.begin) : query.begin;
            const Int head = kv_head * group + (first_query + j) % group, column = head * args.cache.head_dim;
            query.sink = args.sinks ? args.sinks[head] : -kInfinity;
            query.vector = args.queries + (first_row + row) * args.row_stride + column;
            query.out = args.out + (first_row + row) * args.num_heads * args.cache.head_dim + column;
        }
        num_rows_ = queries_[size - 1].row + 1;
        end_page_ = ceil_div(committed_ + num_rows_, kPageSize);
        stride_ = (end_page_ | 1) * kPageSize;  // odd, so that rows do not share cache sets
        scores_ = static_cast<float*>(scratch(1, size * (stride_ + num_rows_) * sizeof(float)));
    }

    void run() {
        with_constant<kTileRows>(size_, [&](auto rows) { score<decltype(rows)::value>(); });
        Int shared = queries_[0].end;
        for (Int j = 0; j < size_; ++j) {
            move_scores_to_positions(j);
            softmax(j);
            shared = min(shared, queries_[j].in_place);
        }
        shared = max(shared, begin_);

        F sums[kTileRows * kMaxHeadDim / kLanes];
        const Int vectors = head_.width / kLanes;
        std::memset(sums, 0, size_ * vectors * sizeof(F));
        with_constant<kTileRows>(size_,
                                 [&](auto rows) { weigh_range<decltype(rows)::value>(0, begin_, shared, sums); });
        for (Int j = 0; j < size_; ++j) {
            const Query& query = queries_[j];
            F* own = sums + j * vectors;
            weigh_range<1>(j, shared, query.in_place, own);
            for (Int position = max(query.in_place, query.begin); position < query.end; ++position) {
                const T* values = value(path(j)[position - committed_]);
                const Span span = {values, values, 1};
                weigh<1>(scores_ + j * stride_ + position, &span, 1, own);
            }
            for (Int i = 0; i < vectors; ++i)
                store_some(query.out + i * kLanes, args_.cache.head_dim - i * kLanes, own[i] / query.total);
        }
    }

  private:
    struct Query {
        const float* vector;
        float* out;
        Int row, begin, end;  // it sees the positions begin..end-1, on the path to this node
        Int in_place;         // positions before this one lie at their own offset
        float sink, total;
    };

    struct Span {  // values within one page
        const T *values, *ahead;
        Int count;
    };

    const T* value(Int offset) const {
        return head_.values(pages_[offset / kPageSize]) + offset % kPageSize * head_.width;
    }
    std::int32_t* path(Int j) const {
        return reinterpret_cast<std::int32_t*>(scores_ + size_ * stride_) + j * num_rows_;
    }

    // Memory is read in one order: the keys page by page, the values likewise, then the next head's keys.
    const T* ahead_of(Int page, bool in_values) const {
        const Int first = begin_ / kPageSize;
        page += kPagesAhead;
        if (page < end_page_) return in_values ? head_.values(pages_[page]) : head_.keys(pages_[page]);
        page = pages_[min(page - end_page_ + first, end_page_ - 1)];
        return in_values ? head_.keys(page) + args_.cache.head_stride : head_.values(page);
    }

    template <int Rows>
    void score() {
        const Int head_dim = args_.cache.head_dim;
        const float scale = args_.scale;
        float scaled[Rows][kMaxHeadDim];
        for (int j = 0; j < Rows; ++j) {
            for (Int i = 0; i < head_dim; ++i) scaled[j][i] = queries_[j].vector[i] * scale;
        }
        const Int end = end_page_ * kPageVectors;
        for (Int first = begin_ / kLanes; first < end; first += kTileCols) {
            const T *keys[kTileCols], *ahead[kTileCols];
            Int vectors[kTileCols];
            OUTRIDER_UNROLL
            for (int col = 0; col < kTileCols; ++col) {
                const Int vector = vectors[col] = min(first + col, end - 1);  // the last tile repeats its last vector
                keys[col] = head_.keys(pages_[vector / kPageVectors]) + vector % kPageVectors * kLanes;
                ahead[col] = ahead_of(vector / kPageVectors, false) + vector % kPageVectors * kLanes * head_.width;
            }
            F acc[Rows][kTileCols] = {};
            OUTRIDER_UNROLL_TWICE
            for (Int i = 0; i < head_dim; ++i) {
                F k[kTileCols];
                OUTRIDER_UNROLL
                for (int col = 0; col < kTileCols; ++col) k[col] = load(keys[col] + i * kPageSize);
                if (Cold && i * kLanes * sizeof(T) % 64 == 0) {
                    OUTRIDER_UNROLL
                    for (int col = 0; col < kTileCols; ++col) prefetch(ahead[col] + i * kLanes);
                }
                OUTRIDER_UNROLL
                for (int j = 0; j < Rows; ++j) {
                    OUTRIDER_UNROLL
                    for (int col = 0; col < kTileCols; ++col)
                        acc[j][col] = fma(k[col], splat(scaled[j][i]), acc[j][col]);
                }
            }
            OUTRIDER_UNROLL
            for (int j = 0; j < Rows; ++j) {
                OUTRIDER_UNROLL
                for (int col = 0; col < kTileCols; ++col)
                    store(scores_ + j * stride_ + vectors[col] * kLanes, acc[j][col]);
            }
        }
    }

    void move_scores_to_positions(Int j) {
        Query& query = queries_[j];
        Int row = query.row;
        // Parents come first, so a row whose depth equals its number has every earlier row as an ancestor.
        for (; positions_[row] != committed_ + row; row = parents_[row])
            path(j)[positions_[row] - committed_] = committed_ + row;
        query.in_place = positions_[row] + 1;
        float* scores = scores_ + j * stride_;
        for (Int position = max(query.in_place, query.begin); position < query.end; ++position)
            scores[position] = scores[path(j)[position - committed_]];
    }

    void softmax(Int j) {
        Query& query = queries_[j];
        float* scores = scores_ + j * stride_;
        const Int first = begin_ / kLanes * kLanes, last = round_up(query.end, kLanes);
        if (const float cap = args_.cap) {
            for (Int i = first; i < last; i += kLanes)
                store(scores + i, cap - 2 * cap / (1 + exp(load(scores + i) * (2 / cap))));
        }
        for (Int i = first; i < query.begin; ++i) scores[i] = -kInfinity;
        for (Int i = query.end; i < last; ++i) scores[i] = -kInfinity;
        F largest = splat(query.sink), total = {};
        for (Int i = first; i < last; i += kLanes) largest = max(largest, load(scores + i));
        const float shift = max_lanes(largest);
        const auto exponentiate = [&](auto count, float* at) {
            constexpr int kCount = decltype(count)::value;
            F weights[kCount];
            OUTRIDER_UNROLL
            for (int v = 0; v < kCount; ++v) weights[v] = load(at + v * kLanes) - shift;
            exp_each(weights);
            OUTRIDER_UNROLL
            for (int v = 0; v < kCount; ++v) {
                store(at + v * kLanes, weights[v]);
                total += weights[v];
            }
        };
        Int i = first;
        for (; i + kExpVectors * kLanes <= last; i += kExpVectors * kLanes)
            exponentiate(Constant<kExpVectors>{}, scores + i);
        for (; i < last; i += kLanes) exponentiate(Constant<1>{}, scores + i);
        query.total = sum_lanes(total) + (args_.sinks ? exp(splat(query.sink - shift))[0] : 0);
    }

    // Sums stay in registers for as many pages as are being prefetched meanwhile.
    template <int Rows>
    void weigh_range(Int j, Int from, Int to, F* sums) const {
        while (from < to) {
            const float* weights = scores_ + j * stride_ + from;
            Span spans[kPagesAhead];
            Int num_spans = 0;
            for (; from < to && num_spans < kPagesAhead; from += spans[num_spans++].count) {
                spans[num_spans] = {value(from), Cold ? ahead_of(from / kPageSize, true) : nullptr,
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
        const Int width = head_.width, vectors = width / kLanes, stride = stride_;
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
    const Int size_;
    const std::int32_t *pages_, *positions_, *parents_;
    Int committed_, num_rows_, begin_ = 0, end_page_, stride_;
    float* scores_;
    Query queries_[kTileRows];
};

template <class T>
void attend_as(const AttendArgs& args) {
    const Int num_kv_heads = args.cache.num_kv_heads, group = args.num_heads / num_kv_heads;
    // A thread keeps a head to itself, and in its caches, unless that would leave other threads idle.
    const Int tiles_per_item = num_kv_heads * args.num_sequences >= 8 * args.num_threads ? 16 : 1;
    const auto tiles_of = [&](Int s) {
        return ceil_div((args.row_starts[s + 1] - args.row_starts[s]) * group, kTileRows);
    };
    Int items_per_head = 0;
    for (Int s = 0; s < args.num_sequences; ++s) items_per_head += ceil_div(tiles_of(s), tiles_per_item);

    WorkShares items(num_kv_heads * items_per_head, args.num_threads);
    parallel(args.num_threads, [&](const Worker& worker) {
        Int warm = -1;
        items.run(worker, [&](Int item) {
            const Int kv_head = item / items_per_head;
            Int s = 0, part = item % items_per_head;
            for (; part >= ceil_div(tiles_of(s), tiles_per_item); ++s) part -= ceil_div(tiles_of(s), tiles_per_item);
            const Int num_tiles = tiles_of(s), num_queries = (args.row_starts[s + 1] - args.row_starts[s]) * group;
            for (Int tile = part * tiles_per_item; tile < min(num_tiles, (part + 1) * tiles_per_item); ++tile) {
                const Int first = num_queries * tile / num_tiles, size = num_queries * (tile + 1) / num_tiles - first;
                if (warm == s * num_kv_heads + kv_head) {
                    AttentionTile<T, false>(args, s, kv_head, first, size).run();
                } else {
                    AttentionTile<T, true>(args, s, kv_head, first, size).run();
                }
                warm = s * num_kv_heads + kv_head;
            }
        });
    });
}

void attend(const AttendArgs& args) { args.cache.type == kFloat32 ? attend_as<float>(args) : attend_as<Half>(args); }

}  // namespace
}  // namespace outrider
