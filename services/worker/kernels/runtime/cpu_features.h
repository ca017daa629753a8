// What the CPU that runs this process can do, and what is faster on it.
#pragma once

// The name of the fastest build that this CPU runs.
inline const char* best_instruction_set() {
#if defined(__x86_64__)
    bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // every such CPU has F16C too
    if (!has_avx2) return "portable";
    bool has_avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
    return has_avx512 ? "avx512" : "avx2";
#elif defined(__aarch64__)
    return "neon";
#else
    return "portable";
#endif
}

// Bf16In12Bits is used only where it was measured to be faster: with AVX-512 on Zen 5, which is the first of AMD's
// cores with VP2INTERSECT. On Zen 4, one sequence decoded a fifth slower with it than on AVX2 with plain bf16.
inline bool prefers_bf16_in_12_bits() {
#if defined(__AVX512F__)
    return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512vp2intersect");
#else
    return false;
#endif
}
