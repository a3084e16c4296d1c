#include "bindings/common.h"
#include "common/exit.h"

NB_MODULE(_core, m) {
  // A forked child and a daemon thread leave objects alive on purpose.
  nanobind::set_leak_warnings(false);
  ssdtable::translate_errors();
  m.def("skip_exit_handlers", &ssdtable::skip_exit_handlers);
  ssdtable::bind_store(m);
  ssdtable::bind_formats(m);
  ssdtable::bind_cache(m);
  ssdtable::bind_kernels(m);
}
