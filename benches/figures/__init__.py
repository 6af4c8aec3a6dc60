"""The code behind `benches/run`: it runs the benchmarks, and turns their results into tables and a chart."""
