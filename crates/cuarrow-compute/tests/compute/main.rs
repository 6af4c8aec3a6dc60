//! Tests of `cuarrow-compute` through its public API. They compare with a plain model of rows, or with arrow-rs
//! where neither device calls it.

mod aggregates;
mod aggregator;
mod casts;
mod concat;
mod contract;
mod dictionaries;
mod distinct;
mod elementwise;
mod elementwise_source;
mod expressions;
mod functions;
mod host_compiler;
mod inputs;
mod joins;
mod kernels;
mod keyed_model;
mod keys;
mod model;
mod null_count;
mod nvrtc;
mod order;
mod promotion;
mod pruning;
mod reduce;
mod scans;
mod select;
mod several_outputs;
mod slow;
mod support;
mod top_k;
mod validate;

fn main() -> std::process::ExitCode {
    cuarrow_harness::main([
        nvrtc::tests(),
        host_compiler::tests(),
        kernels::tests(),
        elementwise::tests(),
        elementwise_source::tests(),
        null_count::tests(),
        validate::tests(),
        select::tests(),
        concat::tests(),
        expressions::tests(),
        functions::tests(),
        several_outputs::tests(),
        scans::tests(),
        casts::tests(),
        promotion::tests(),
        dictionaries::tests(),
        pruning::tests(),
        reduce::tests(),
        order::tests(),
        top_k::tests(),
        keys::tests(),
        aggregates::tests(),
        aggregator::tests(),
        joins::tests(),
        distinct::tests(),
        contract::tests(),
        slow::tests(),
    ])
}
