#include "bindings/common.h"

NB_MODULE(_core, m) {
  // A forked child and a daemon thread leave objects alive on purpose.
  nanobind::set_leak_warnings(false);
  ssdtable::translate_errors();
  ssdtable::bind_store(m);
  ssdtable::bind_cache(m);
  ssdtable::bind_kernels(m);
}
