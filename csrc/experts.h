// One layer of a mixture of experts. Rows are grouped by expert, so that each chosen expert is read once.
//
// A *choice* is one row's use of one expert. Its result is what `linear` gives for that row and that expert's matrix.
#pragma once

#include "linear.h"

namespace outrider {
namespace {

constexpr Int kRunOfSums = 256;  // outputs of a row that one thread sums over its choices

// Up to kChunkRows choices of one expert.
struct ExpertChunk {
    Int expert, first, size;  // `first` counts in the sorted choices
};

// The choices, sorted by expert and cut into chunks, in memory that `bytes` says how to size.
struct Routing {
    static Int bytes(Int num_choices, Int num_experts) {
        return round_up(num_choices * (sizeof(ExpertChunk) + 3 * sizeof(Int)) + (num_experts + 1) * sizeof(Int), 64);
    }

    Routing(const ExpertsArgs& args, void* memory) {
        const Int num_choices = args.num_rows * args.top_k;
        chunks = static_cast<ExpertChunk*>(memory);
        sorted = reinterpret_cast<Int*>(chunks + num_choices);
        place_of = sorted + num_choices;
        chunk_at = place_of + num_choices;
        Int* starts = chunk_at + num_choices;
        const auto each_choice = [&](auto body) {
            for (Int row = 0; row < args.num_rows; ++row) {
                for (Int rank = 0; rank < args.top_k; ++rank) {
                    const Int expert = args.chosen[row * args.chosen_stride + rank] - args.first_expert;
                    body(row * args.top_k + rank, expert >= 0 && expert < args.num_experts ? expert : args.num_experts);
                }
            }
        };
        std::memset(starts, 0, (args.num_experts + 1) * sizeof(Int));
        each_choice([&](Int, Int expert) { ++starts[expert]; });
        for (Int expert = 0, first = 0; expert < args.num_experts; ++expert) {
            const Int size = starts[expert], parts = ceil_div(size, kChunkRows);
            for (Int part = 0; part < parts; ++part, ++num_chunks) {
                const Int begin = first + size * part / parts, end = first + size * (part + 1) / parts;
                chunks[num_chunks] = {expert, begin, end - begin};
                for (Int place = begin; place < end; ++place) chunk_at[place] = num_chunks;
            }
            num_touched += size > 0;
            starts[expert] = first;
            first += size;
        }
        each_choice([&](Int choice, Int expert) {
            place_of[choice] = expert < args.num_experts ? starts[expert]++ : -1;
            if (place_of[choice] >= 0) sorted[place_of[choice]] = choice;
        });
    }

    ExpertChunk* chunks;
    Int *sorted, *place_of, *chunk_at;  // place_of is -1 for an expert that is not here
    Int num_chunks = 0, num_touched = 0;
};

template <class Product>
void experts_with(const ExpertsArgs& args) {
    const Int num_choices = args.num_rows * args.top_k, num_groups = ceil_div(args.num_inputs, kGroup);
    const Int routing_bytes = Routing::bytes(num_choices, args.num_experts);
    const Int value_bytes = round_up((num_choices * num_groups + kSpareRows) * Product::kInputBytes, 64);
    const Int scale_bytes = round_up(num_choices * num_groups * sizeof(ActivationScale), 64);
    const Int result_bytes = args.shares ? num_choices * args.num_outputs * sizeof(float) : 0;
    char* memory = static_cast<char*>(scratch(0, routing_bytes + value_bytes + scale_bytes + result_bytes));
    const Routing routing(args, memory);
    char* values = memory + routing_bytes;
    auto* scales = reinterpret_cast<ActivationScale*>(values + value_bytes);
    float* results = args.shares ? reinterpret_cast<float*>(values + value_bytes + scale_bytes) : args.out;
    if (args.num_touched) *args.num_touched += routing.num_touched;

    const Int panel_outputs = args.gated ? kPanel / 2 : kPanel, num_panels = ceil_div(args.num_outputs, panel_outputs);
    const Int panel_bytes = num_groups * block_bytes(args.type);
    const auto inputs_of = [&](const ExpertChunk& chunk) {
        const Int at = chunk.first * num_groups;
        return Inputs{values + at * Product::kInputBytes, scales + at, chunk.size, num_groups, args.type};
    };
    const auto layer_of = [&](Int expert) {
        LinearArgs layer = {};
        layer.num_inputs = args.num_inputs, layer.num_outputs = args.num_outputs, layer.gated = args.gated;
        if (args.balance) layer.balance = args.balance + (args.one_input ? 0 : expert * args.num_inputs);
        if (args.bias) layer.bias = args.bias + expert * num_panels * kPanel;
        return layer;
    };
    // An input is quantised once, for the first choice that takes it. The others get a copy.
    const auto prepare = [&](Int input, Int first_choice, Int count) {
        Inputs first = {};
        Int first_row = 0;
        for (Int choice = first_choice; choice < first_choice + count; ++choice) {
            const Int place = routing.place_of[choice];
            if (place < 0) {
                std::memset(results + choice * args.num_outputs, 0, args.num_outputs * sizeof(float));
                continue;
            }
            const ExpertChunk& chunk = routing.chunks[routing.chunk_at[place]];
            const Inputs inputs = inputs_of(chunk);
            const Int row = place - chunk.first;
            if (!first.values) {
                prepare_row<Product>(layer_of(chunk.expert), args.x + input * args.num_inputs, inputs, row);
                first = inputs, first_row = row;
                continue;
            }
            for (Int group = 0; group < num_groups; ++group) {
                const Int to = group * inputs.num_rows + row, from = group * first.num_rows + first_row;
                std::memcpy(inputs.values + to * Product::kInputBytes, first.values + from * Product::kInputBytes,
                            Product::kInputBytes);
                inputs.scales[to] = first.scales[from];
            }
        }
    };

    const Int takers = args.one_input ? args.top_k : 1, spans = ceil_div(args.num_outputs, kRunOfSums);
    WorkShares items(routing.num_chunks * num_panels, args.num_threads);
    parallel(args.num_threads, [&](const Worker& worker) {
        for_share(worker, num_choices / takers, [&](Int input) { prepare(input, input * takers, takers); });
        wait_for_all(worker);

        const typename Product::Session session(Inputs{});
        F sums[(kChunkRows + kSpareRows) * kTileCols];
        items.run(worker, [&](Int item) {
            const ExpertChunk& chunk = routing.chunks[item / num_panels];
            const Int panel = item % num_panels, *choices = routing.sorted + chunk.first;
            for (Int row = 0; row < chunk.size; ++row) {
                const float* target = results + choices[row] * args.num_outputs + panel * panel_outputs;
                for (Int i = 0; i < panel_outputs; i += 16) prefetch<2>(target + i);
            }
            std::memset(sums, 0, chunk.size * kTileCols * sizeof(F));
            Product::multiply(args.packed + (chunk.expert * num_panels + panel) * panel_bytes, inputs_of(chunk), sums);
            const LinearArgs layer = layer_of(chunk.expert);
            for (Int row = 0; row < chunk.size; ++row)
                finish_panel(layer, panel, sums + row * kTileCols, results + choices[row] * args.num_outputs, 1);
        });
        if (args.shares) {
            wait_for_all(worker);
            for_share(worker, args.num_rows * spans, [&](Int item) {
                const Int row = item / spans, begin = item % spans * kRunOfSums;
                for (Int i = begin; i < min(begin + kRunOfSums, args.num_outputs); i += kLanes) {
                    const Int count = args.num_outputs - i;
                    F sum = {};
                    for (Int choice = row * args.top_k; choice < (row + 1) * args.top_k; ++choice)
                        sum = fma(load_some(results + choice * args.num_outputs + i, count), splat(args.shares[choice]),
                                  sum);
                    store_some(args.out + row * args.num_outputs + i, count, sum);
                }
            });
        }
    });
}

template <class ForBFloat>
void experts(const ExpertsArgs& args) {
    with_product<ForBFloat>(args.type, [&](auto product) { experts_with<decltype(product)>(args); });
}

}  // namespace
}  // namespace outrider
