#include "dispatch.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace outrider {

extern const KernelSet set_amx, set_avx512_bf16, set_avx512_vnni, set_avx512_bw, set_avx_vnni, set_avx2, set_neon,
    set_portable;

namespace {

#ifdef OUTRIDER_HAS_amx
bool has_amx() {
#ifdef __linux__
    unsigned a, b, c, d;
    constexpr unsigned kBf16TileInt8 = 1u << 22 | 1u << 24 | 1u << 25;
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || (d & kBf16TileInt8) != kBf16TileInt8) return false;
    constexpr long kRequestPermission = 0x1023, kTileData = 18;  // Linux makes each process ask for the tile registers
    return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
    return false;
#endif
}
#endif

#ifdef OUTRIDER_HAS_neon
bool has_dot_product() {
#if defined(__linux__)
    return getauxval(AT_HWCAP) & (1 << 20);  // HWCAP_ASIMDDP
#elif defined(__APPLE__)
    return true;  // every Apple silicon Mac has it
#else
    return false;
#endif
}
#endif

}  // namespace

std::vector<std::pair<std::string, const KernelSet*>> supported_sets() {
    std::vector<std::pair<std::string, const KernelSet*>> sets;
#if defined(__x86_64__)
    unsigned a, b, c, d;
    const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
    const bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
    const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
    constexpr unsigned kAvxVnni = 1u << 4, kBf16 = 1u << 5;
    const unsigned newer = __get_cpuid_count(7, 1, &a, &b, &c, &d) ? a : 0;
#endif
#ifdef OUTRIDER_HAS_amx
    if (vnni && has_amx()) sets.emplace_back("amx", &set_amx);
#endif
#ifdef OUTRIDER_HAS_avx512_bf16
    if (vnni && newer & kBf16) sets.emplace_back("avx512-bf16", &set_avx512_bf16);
#endif
#ifdef OUTRIDER_HAS_avx512_vnni
    if (vnni) sets.emplace_back("avx512-vnni", &set_avx512_vnni);
#endif
#ifdef OUTRIDER_HAS_avx512_bw
    if (avx512) sets.emplace_back("avx512-bw", &set_avx512_bw);
#endif
#ifdef OUTRIDER_HAS_avx_vnni
    if (avx2 && newer & kAvxVnni) sets.emplace_back("avx-vnni", &set_avx_vnni);
#endif
#ifdef OUTRIDER_HAS_avx2
    if (avx2) sets.emplace_back("avx2", &set_avx2);
#endif
#ifdef OUTRIDER_HAS_neon
    if (has_dot_product()) sets.emplace_back("neon", &set_neon);
#endif
    sets.emplace_back("portable", &set_portable);
    return sets;
}

}  // namespace outrider
