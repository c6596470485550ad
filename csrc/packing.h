// The layout of packed weights, and the kernel that writes it.
//
// A matrix is a list of panels of kPanel outputs. A panel is a list of blocks of kGroup inputs, and a block a list of
// steps that hold four bytes for each output: one float32, two 16-bit floats, four int8, or eight int4 of which the
// first four are the low nibbles. A block of integers ends with a bfloat16 scale for each output. A matmul therefore
// reads memory in one straight line.
#pragma once

#include "block_types.h"
#include "quantize.h"

namespace outrider {
namespace {

constexpr Int steps_in_block(Int type) {
    return kGroup / (type == kFloat32 ? 1 : type == kInt8 ? 4 : type == kInt4 ? 8 : 2);
}
constexpr Int scales_offset(Int type) { return steps_in_block(type) * kStepBytes; }
constexpr Int block_bytes(Int type) {
    if (type >= kQ8_0) return stored_block_bytes(format_of(type));
    return scales_offset(type) + (type == kInt8 || type == kInt4 ? 2 * kPanel : 0);
}

// Neighbouring bfloat16 inputs share a lane, where a shift or a mask widens either. float16 has an instruction.
template <class T, int Unit>
OUTRIDER_INLINE void pack_floats(const Group& group, char* block, Int column) {
    T values[kGroup];
    for (int i = 0; i < kGroupVectors; ++i) store(values + i * kLanes, group.v[i]);
    scatter<Unit>(values, sizeof values, block, column);
}

OUTRIDER_INLINE void pack_group(const Group& group, Int type, char* block, Int column) {
    if (type == kFloat32) return pack_floats<float, 4>(group, block, column);
    if (type == kBFloat16) return pack_floats<BFloat, 4>(group, block, column);
    if (type == kFloat16) return pack_floats<Half, 2>(group, block, column);
    char values[kGroup];
    char* scale = block + scales_offset(type) + 2 * column;
    if (type == kInt8) {
        write(scale, quantize_weights(group, values));
        return scatter<4>(values, kGroup, block, column);
    }
    write(scale, quantize_weights_to_int4(group, values));
    std::uint32_t steps[kGroup / 8];
    for (int i = 0; i < kGroup / 8; ++i)
        steps[i] = read<std::uint32_t>(values + 8 * i) | read<std::uint32_t>(values + 8 * i + 4) << 4;
    scatter<4>(steps, sizeof steps, block, column);
}

template <class Source>
void pack_from(const PackArgs& args) {
    constexpr Int kRows = 8;
    const Int num_groups = ceil_div(args.num_inputs, kGroup), bytes = block_bytes(args.type);
    const auto* source = static_cast<const Source*>(args.source);
    WorkShares shares(ceil_div(args.num_outputs, kPanel), args.num_threads);
    const auto pack_panel = [&](Int item) {
        const Int end = min(args.num_outputs, (item + 1) * kPanel);
        for (Int first = item * kPanel; first < end; first += kRows) {
            const Int count = min(kRows, end - first);
            Int columns[kRows];
            for (Int i = 0; i < count; ++i)
                columns[i] = args.first + (first + i) / args.run * args.period + (first + i) % args.run;
            for (Int group = 0; group < num_groups; ++group) {
                for (Int i = 0; i < count; ++i) {
                    const Source* row = source + (first + i) * args.num_inputs;
                    // The next rows are requested in one straight line, which memory serves best.
                    const Source* later = source + (first + kRows) * args.num_inputs + (group * kRows + i) * kGroup;
                    for (Int line = 0; line < kGroup; line += 64 / sizeof(Source)) prefetch<2>(later + line);
                    char* block = args.packed + (columns[i] / kPanel * num_groups + group) * bytes;
                    Group values = load_group(row, group * kGroup, args.num_inputs);
                    if (args.balance) multiply_group(values, args.balance, group * kGroup, args.num_inputs);
                    pack_group(values, args.type, block, columns[i] % kPanel);
                }
            }
        }
    };
    parallel(args.num_threads, [&](const Worker& worker) { shares.run(worker, pack_panel); });
}

void pack(const PackArgs& args) {
    if (args.source_type == kFloat32) return pack_from<float>(args);
    if (args.source_type == kBFloat16) return pack_from<BFloat>(args);
    pack_from<Half>(args);
}

}  // namespace
}  // namespace outrider
