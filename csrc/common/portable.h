// Marks arithmetic that every kernel backend shares.
//
// Such functions are always inlined. Sources are compiled for several instruction sets, and the
// linker would be free to hand an out-of-line AVX-512 copy to a machine that cannot run it.
#pragma once

#define SSDTABLE_INLINE inline __attribute__((always_inline))

#ifdef __CUDACC__
#define SSDTABLE_PORTABLE __host__ __device__ __forceinline__
#else
#define SSDTABLE_PORTABLE SSDTABLE_INLINE
#endif
