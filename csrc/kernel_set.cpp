// Compiled once for each instruction set, with OUTRIDER_ISA_HEADER and OUTRIDER_SET naming its header and its table.
#include OUTRIDER_ISA_HEADER

#include "attention.h"
#include "experts.h"
#include "recurrent.h"
#include "rowwise.h"
#include "sampling.h"

namespace outrider {
namespace {

// Several streams a thread, each prefetched, reach more of the bandwidth than one does.
void stream(const StreamArgs& args) {
    constexpr Int kStreams = 4;
    const Int length = args.num_bytes / args.num_threads / kStreams / 64 * 64;
    parallel_for(args.num_threads, args.num_threads, [&](Int thread) {
        const char* data = args.data + thread * kStreams * length;
        I checksum = {};
        for (Int i = 0; i < length; i += 64) {
            OUTRIDER_UNROLL
            for (Int s = 0; s < kStreams; ++s) {
                prefetch(data + s * length + i + 2048);
                checksum ^= read<I>(data + s * length + i);
            }
        }
        args.checksums[thread] = fold(checksum, [](I a, I b) { return a ^ b; })[0];
    });
}

template <class Args, void (*Function)(const Args&)>
constexpr Kernel entry(const char* name) {
    return {name, sizeof(Args) / sizeof(Int), [](const void* words) { Function(read<Args>(words)); }};
}

template <class ForBFloat>
constexpr Kernel kKernels[] = {
    entry<LinearArgs, linear<ForBFloat>>("linear"),
    entry<RopeAndStoreArgs, rope_and_store>("rope_and_store"),
    entry<AttendArgs, attend>("attend"),
    entry<ExpertsArgs, experts<ForBFloat>>("experts"),
    entry<MapArgs, map>("map"),
    entry<AlongArgs, along>("along"),
    entry<ConvolveArgs, convolve>("convolve"),
    entry<ScanArgs, scan>("scan"),
    entry<NormArgs, norm>("norm"),
    entry<StoreArgs, store_rows>("store"),
    entry<RopeAnglesArgs, rope_angles>("rope_angles"),
    entry<MoveSlotsArgs, move_slots>("move_slots"),
    entry<SampleArgs, sample>("sample"),
    entry<TopTokensArgs, top_tokens>("top_tokens"),
    entry<PackArgs, pack>("pack"),
    entry<RepackArgs, repack>("repack"),
    entry<DecodeRowsArgs, decode_rows>("decode_rows"),
    entry<DescribeArgs, describe<ForBFloat>>("describe"),
    entry<StreamArgs, stream>("stream"),
};

}  // namespace

constexpr std::size_t kNumKernels = sizeof kKernels<BFloatKernel> / sizeof(Kernel);

extern const KernelSet OUTRIDER_SET = {kKernels<BFloatKernel>, kNumKernels};
#ifdef OUTRIDER_PAIRS_SET
extern const KernelSet OUTRIDER_PAIRS_SET = {kKernels<OnVectors<BFloatProduct>>, kNumKernels};
#endif

}  // namespace outrider
