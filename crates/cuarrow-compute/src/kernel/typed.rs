//! [`TypedKernel`], whose parameters are checked by both the Rust and the C++ compiler.

use std::fmt;
use std::marker::PhantomData;

use cuarrow_memory::ExecContext;

use super::{Declarations, Kernel, Launch, Param, Params};

/// A kernel that takes one struct from [`kernel_params!`](crate::kernel_params). Rust refuses any other argument, and
/// C++ refuses any other signature.
///
/// ```
/// use cuarrow_compute::{Out, TypedKernel, kernel_params};
/// use cuarrow_memory::{BufferMut, Device, ExecContext};
///
/// kernel_params! {
///     struct Iota<'a> {
///         values: Out<'a, u8>,
///         rows: usize,
///     }
///     const FIRST: i32 = 10;
/// }
///
/// let iota = TypedKernel::<Iota>::from_source(
///     "iota",
///     r#"extern "C" __global__ void iota(Iota p) {
///       for (i64 row = first_row(); row < p.rows; row += row_step()) p.values[row] = FIRST + row;
///     }"#,
/// );
/// let ctx = ExecContext::new(&Device::detect())?;
/// let mut values = BufferMut::zeroed(3, &ctx, ctx.temp())?;
/// // SAFETY: the kernel writes three values.
/// unsafe { iota.launch(&ctx, &Iota { values: (&mut values).into(), rows: 3 }).run_over(3) }?;
/// assert_eq!(values.freeze().to_host(&ctx)?, [10, 11, 12]);
/// # Ok::<(), cuarrow_memory::Error>(())
/// ```
pub struct TypedKernel<P>(Kernel, PhantomData<fn(P)>);

impl<P: Params> TypedKernel<P> {
    /// `source` must define the function `name`. It is compiled after `cuarrow.cuh`, `using namespace cuarrow`, and
    /// the declarations of `P` and its constants.
    pub fn from_source(name: &str, source: &str) -> Self {
        Self::with_declarations(Declarations::default(), name, source)
    }

    /// As [`Self::from_source`], with `declarations` placed before those of `P`.
    pub(crate) fn with_declarations(mut declarations: Declarations, name: &str, source: &str) -> Self {
        let (params, bytes) = (P::Borrowing::declare(&mut declarations), 8 * P::Borrowing::WORDS);
        let source = format!(
            "{}#line 1 \"{name}.cu\"\n{source}\n\
             #line 1 \"{params}\"\nstatic_assert(sizeof({params}) == {bytes}, \"{params} has another size in Rust\");\n",
            declarations.into_source()
        );
        let check = format!(
            "static_assert(cuarrow::IS_SAME<decltype({name}), void({params})>, \"{name} must take one {params}\");\n"
        );
        Self(Kernel::with_check(name, source, check), PhantomData)
    }

    /// Starts a launch on the context's stream, with its arguments complete.
    pub fn launch<'a>(&'a self, ctx: &'a ExecContext, params: &'a P::Borrowing<'_>) -> Launch<'a> {
        self.0.launch(ctx).arg(params)
    }

    /// The same kernel without its type, to [compile](Kernel::compile) it.
    pub fn kernel(&self) -> &Kernel {
        &self.0
    }
}

impl<P> Clone for TypedKernel<P> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

impl<P> fmt::Debug for TypedKernel<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
