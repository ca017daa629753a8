// What the CPU that runs this process can do.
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

// Zen 3 is of the same family, and has no AVX-512.
inline bool is_zen4() {
#if defined(__x86_64__)
    return __builtin_cpu_is("amdfam19h") && __builtin_cpu_supports("avx512vl");
#else
    return false;
#endif
}
