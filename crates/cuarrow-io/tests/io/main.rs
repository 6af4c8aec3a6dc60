//! Tests of `cuarrow-io` that need Rust. Those against pyarrow, pandas, Polars and DuckDB are in `python/tests`.

mod files;
#[path = "../../../cuarrow-column/tests/column/heap.rs"]
mod heap;

fn main() -> std::process::ExitCode {
    cuarrow_harness::main([files::tests()])
}
