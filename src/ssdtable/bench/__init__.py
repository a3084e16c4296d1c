"""Workloads and measurements, for `ssdtable bench` and the project's benchmarks."""
