"""ssdtable beside its peers. `make bench` runs these, and rewrites docs/performance.md."""
