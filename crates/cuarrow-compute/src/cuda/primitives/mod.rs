//! The parts that operations on a GPU are built from.

pub(super) mod builtin;
pub(super) mod draft;
pub(super) mod faults;
pub(super) mod gather;
pub(super) mod hash_table;
pub(super) mod key;
pub(super) mod prefix_sums;
pub(super) mod radix;
pub(super) mod selection;

pub(super) fn kernels() -> Vec<&'static crate::Kernel> {
    [gather::kernels(), radix::kernels(), selection::kernels(), prefix_sums::kernels()].concat()
}
