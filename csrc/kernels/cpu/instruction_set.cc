// Compiled once per instruction set. Nothing that it includes may define a function that the
// linker could share between those copies, so the kernels have internal linkage and use no
// standard containers.
#include "kernels/cpu/instruction_set.h"

#include "kernels/cpu/gradients.h"
#include "kernels/cpu/pool.h"
#include "kernels/cpu/quantized.h"
#include "kernels/cpu/update.h"

namespace ssdtable::cpu {

const InstructionSet SSDTABLE_KERNELS{pool_any, weight_gradients, sum_gradients, update};

}  // namespace ssdtable::cpu
