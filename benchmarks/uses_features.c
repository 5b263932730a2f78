/* Finds the CPU's features once, as a runtime's dispatcher does, and then keeps using each. */
#include <stdio.h>
#include <unistd.h>

#define FEATURES(X)                                                                                \
    X("sse4.2", "crc32 %eax, %eax")                                                                \
    X("aes", "aesenc %xmm0, %xmm0")                                                                \
    X("avx", "vxorps %ymm0, %ymm0, %ymm0")                                                         \
    X("avx2", "vpaddd %ymm0, %ymm0, %ymm0")                                                        \
    X("fma", "vfmadd132ps %xmm0, %xmm0, %xmm0")                                                    \
    X("bmi2", "pdep %eax, %eax, %eax")                                                             \
    X("adx", "adcx %eax, %eax")                                                                    \
    X("sha", "sha1msg1 %xmm0, %xmm0")                                                              \
    X("sse4a", "extrq %xmm0, %xmm0")

/* The compiler's own start-up code has asked the CPU. The function clobbers only scratch registers. */
#define USE(feature, instruction)                                                                  \
    if (__builtin_cpu_supports(feature))                                                           \
        __asm__ volatile(instruction);

static __attribute__((noinline)) void use_features(void) { FEATURES(USE) }

int main(void) {
    for (;; usleep(100000)) {
        use_features();
        dprintf(STDOUT_FILENO, "tick\n");
    }
}
