// The CUDA kernels built for the CPU, so that they can be tested without a GPU: see team.h.
#include "kernels/cuda/gradients.cu"
#include "kernels/cuda/pool.cu"
#include "kernels/cuda/staging.cu"
#include "kernels/cuda/update.cu"

std::string ssdtable::cuda::problem(int) { return ""; }
