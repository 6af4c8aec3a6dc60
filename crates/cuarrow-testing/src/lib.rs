//! Support for testing code that uses cuarrow. Most programs reach it as `cuarrow::testing`.

mod conformance;
mod contract;
mod generate;
mod stall;

pub use conformance::{assert_resource_conforms, find_broken_promise};
pub use contract::{
    Caller, ContractReport, Violation, assert_resource_contract, check_resource_contract,
    check_resource_contract_for,
};
pub use cuarrow_column::HoldsBuffers;
pub use generate::{Generator, data_types};
pub use stall::Stall;
