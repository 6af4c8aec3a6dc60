//! Support for testing code that uses cuarrow. Most programs reach it as `cuarrow::testing`.

mod conformance;
mod contract;
mod generate;
#[cfg(feature = "__harness")]
#[doc(hidden)]
pub mod harness;
mod stall;

pub use conformance::assert_resource_conforms;
pub use contract::{
    ContractReport, HoldsBuffers, Violation, assert_resource_contract, check_resource_contract,
};
pub use generate::{Generator, data_types};
pub use stall::Stall;

/// What the other cuarrow crates need of this one. It may change in any release.
#[doc(hidden)]
pub mod __private {
    pub use crate::conformance::find_broken_promise;
    pub use crate::contract::{Caller, check_for};
}
