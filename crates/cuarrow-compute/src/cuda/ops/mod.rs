//! The operations on a GPU. Each operation that has kernels of its own has a folder, with the kernels beside their
//! launcher.

pub(super) mod aggregate;
pub(super) mod concat;
pub(super) mod count;
pub(super) mod distinct;
pub(super) mod join;
pub(super) mod partition;
pub(super) mod reduce;
pub(super) mod scan;
pub(super) mod select;
pub(super) mod sort;
pub(super) mod top_k;
pub(super) mod validate;

pub(super) fn kernels() -> Vec<&'static crate::Kernel> {
    [
        concat::kernels,
        count::kernels,
        distinct::kernels,
        join::kernels,
        partition::kernels,
        reduce::kernels,
        scan::kernels,
        sort::kernels,
        top_k::kernels,
        validate::kernels,
    ]
    .map(|kernels| kernels())
    .concat()
}
