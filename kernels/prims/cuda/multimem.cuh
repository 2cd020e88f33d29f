/* The multimem instructions, which came with sm_90 and, with sums in float32, CUDA 12.2. Without
 * them these do nothing, and so fail the data check that precedes every use. */
#pragma once

#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1202
#define MSCC_MULTIMEM(...) asm volatile(__VA_ARGS__ : "memory")
#else
#define MSCC_MULTIMEM(...) ((void)0)
#endif

MSCC_FN mscc_vector mscc_multimem_sum(const char *multicast, uint64_t offset, int dtype) {
    mscc_vector sum = {};
#define MSCC_SUM_AS(type)                                          \
    MSCC_MULTIMEM("multimem.ld_reduce.relaxed.sys.global.add" type \
                  " {%0, %1, %2, %3}, [%4];" : "=r"(sum.word[0]),  \
                  "=r"(sum.word[1]), "=r"(sum.word[2]),            \
                  "=r"(sum.word[3]) : "l"(multicast + offset))
    if (dtype == MSCC_FLOAT16) MSCC_SUM_AS(".acc::f32.v4.f16x2");
    if (dtype == MSCC_BFLOAT16) MSCC_SUM_AS(".acc::f32.v4.bf16x2");
    if (dtype == MSCC_FLOAT32) MSCC_SUM_AS(".v4.f32");
#undef MSCC_SUM_AS
    return sum;
}

MSCC_FN void mscc_multimem_store(char *multicast, uint64_t offset, mscc_vector vector) {
    MSCC_MULTIMEM(
        "multimem.st.relaxed.sys.global.v4.f32 [%0], {%1, %2, %3, %4};" : : "l"(multicast + offset),
        "r"(vector.word[0]), "r"(vector.word[1]), "r"(vector.word[2]), "r"(vector.word[3]));
}

/* A vector is atomic only element by element, and its widest has four bytes. */
MSCC_FN void mscc_multimem_store_packet(char *multicast, uint64_t offset, mscc_packet packet) {
    MSCC_MULTIMEM("multimem.st.relaxed.sys.global.b64 [%0], %1;" : : "l"(multicast + offset),
                  "l"(packet));
}

/* A multicast address and a rank's own are aliases, between which other fences order nothing. */
MSCC_FN void mscc_multimem_fence() {
    MSCC_MULTIMEM("fence.proxy.alias;" : :);
}

#undef MSCC_MULTIMEM
