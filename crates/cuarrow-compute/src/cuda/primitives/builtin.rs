//! Declaring the built-in kernels.
//!
//! Each built-in kernel is a `__device__` function that takes its parameters by reference. This module adds its
//! `__global__` entry point, so that it is compiled without the other kernels in its file.

use crate::kernel::column::Column;
use crate::kernel::{Declarations, Param, Params, THREADS, TypedKernel};

/// The declarations that come before the source of every built-in kernel.
pub(crate) fn prelude() -> Declarations {
    let mut declarations = Declarations::with_loads();
    declarations.add("THREADS", &format!("constexpr int THREADS = {THREADS};\n"));
    declarations.add("KERNEL", "#define KERNEL __device__ __forceinline__ void\n");
    declarations.add("block.cuh", include_str!("block.cuh"));
    declarations.add("numbers.cuh", include_str!("numbers.cuh"));
    Column::declare(&mut declarations);
    declarations
}

/// The kernel that calls `function`, which may be a template with its arguments. `bounds` are its launch bounds.
pub(crate) fn entry<P: Params>(
    mut declarations: Declarations,
    source: &str,
    function: &str,
    bounds: &str,
) -> TypedKernel<P> {
    let name = format!("cuarrow_{}", function.split('<').next().unwrap_or(function));
    let params = P::Borrowing::declare(&mut declarations);
    let entry = format!(
        "extern \"C\" __global__ __launch_bounds__({bounds}) void {name}(const __grid_constant__ {params} p) {{ {function}(p); }}"
    );
    TypedKernel::with_declarations(declarations, &name, &format!("{source}{entry}"))
}

/// The text of some files, with their names for the compiler's messages.
macro_rules! source {
    ($($file:literal),+) => { concat!($("#line 1 \"", $file, "\"\n", include_str!($file),)+) };
}

/// Declares the kernels in some files, each as `STATIC: Params = "function";`, and a function `kernels` that lists
/// them. A block has at most [`THREADS`] threads, unless `with` gives other launch bounds.
macro_rules! builtins {
    (
        in $($file:literal),+;
        $($kernel:ident: $params:ident = $function:literal $(with $bounds:literal)?;)+
    ) => {
        fn builtin<P: $crate::Params>(function: &str, bounds: &[&str]) -> $crate::TypedKernel<P> {
            use $crate::cuda::primitives::builtin::{entry, prelude, source};
            let mut declarations = prelude();
            $(<$params as $crate::Param>::declare(&mut declarations);)+
            entry(declarations, source!($($file),+), function, bounds[0])
        }

        $(static $kernel: std::sync::LazyLock<$crate::TypedKernel<$params>> =
            std::sync::LazyLock::new(|| builtin($function, &[$($bounds,)? "THREADS"]));)+

        pub(in $crate::cuda) fn kernels() -> Vec<&'static $crate::Kernel> {
            vec![$($kernel.kernel()),+]
        }
    };
}

pub(crate) use {builtins, source};
