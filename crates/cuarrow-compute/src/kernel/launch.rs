//! One launch of a kernel, which borrows the buffers that it uses.

use std::ffi::c_void;

use cuarrow_memory::cuda::{GpuProperties, Grid};
use cuarrow_memory::{Buffer, BufferMut, Error, ExecContext, Result, Stream};
use smallvec::SmallVec;

use super::{Kernel, Loaded, Out, Param};
use crate::errors::{invalid, unsupported};

pub(crate) const THREADS: u32 = 256;
/// Enough blocks to keep a multiprocessor full several times over, which evens out the end of a loop.
const BLOCKS_PER_MULTIPROCESSOR: u32 = 32;

/// A kernel's arguments, in order, from [`Kernel::launch`].
///
/// Adding a buffer orders the stream after the buffer's writers. The buffer stays borrowed until the kernel is
/// queued, and its memory is then kept until the kernel has finished. Values are copied when the kernel is queued.
#[derive(Debug)]
#[must_use = "nothing happens until a launch is run"]
pub struct Launch<'a> {
    kernel: &'a Kernel,
    arguments: Arguments<'a>,
    shared_bytes: u32,
}

/// The arguments of a [`Launch`] so far. The launch owns this, and lends it to each [`Param`] to append its value. If
/// a parameter cannot be added, as when a buffer is on another device, running the launch gives the error.
#[derive(Debug)]
pub struct Arguments<'a> {
    ctx: &'a ExecContext,
    words: PackedArguments,
    /// The first error in adding an argument. Running the launch returns it.
    error: Option<Error>,
}

/// The words of all arguments, and the word at which each argument starts.
#[derive(Debug, Default)]
pub(super) struct PackedArguments {
    words: SmallVec<[u64; 32]>,
    starts: SmallVec<[usize; 16]>,
}

impl PackedArguments {
    pub(super) fn count(&self) -> usize {
        self.starts.len()
    }

    pub(super) fn pointers(&mut self) -> SmallVec<[*mut c_void; 16]> {
        let words = self.words.as_mut_ptr();
        self.starts.iter().map(|&start| words.wrapping_add(start).cast()).collect()
    }
}

impl Arguments<'_> {
    pub(crate) fn word(&mut self, word: u64) {
        self.words.words.push(word);
    }

    pub(super) fn zeros(&mut self, count: usize) {
        self.words.words.resize(self.words.words.len() + count, 0);
    }

    /// Appends the address of a buffer. `order` orders the stream after the buffer's other users, and returns the
    /// address. The launch must borrow that buffer.
    pub(super) fn pointer(&mut self, order: impl FnOnce(&Stream) -> Result<usize>) {
        let address = self.try_step(|ctx| order(ctx.stream()));
        self.word(address.unwrap_or(0) as u64);
    }

    /// Runs a step that the current argument needs. If the step fails, this keeps the error for the launch to return.
    pub(super) fn try_step<T>(&mut self, step: impl FnOnce(&ExecContext) -> Result<T>) -> Option<T> {
        let place = self.words.count();
        step(self.ctx)
            .map_err(|error| _ = self.error.get_or_insert(error.context(format!("argument {place}"))))
            .ok()
    }
}

/// The words of a C++ array of these parameters. This orders the context's stream for their buffers, which the caller
/// must keep alive until it has queued the kernel that reads the array.
pub(super) fn pack_array<P: Param>(
    items: impl ExactSizeIterator<Item = P>,
    ctx: &ExecContext,
) -> Result<Vec<u64>> {
    let mut arguments = Arguments { ctx, words: PackedArguments::default(), error: None };
    arguments.words.words.reserve_exact(items.len() * P::WORDS);
    items.for_each(|item| item.write(&mut arguments));
    arguments.error.map_or(Ok(arguments.words.words.into_vec()), Err)
}

/// Something that can be passed to a kernel.
///
/// | in Rust | in CUDA |
/// | --- | --- |
/// | a number or a `bool` | the type of that size; `usize` is `u64` |
/// | `&Buffer`, `&BufferMut` | `const T*` |
/// | `&mut BufferMut` | `T*` |
/// | an `Option` of a buffer | the same, or null |
/// | [`Values`](crate::Values), [`Strings`](crate::Strings), [`Lists`](crate::Lists) | the struct of that name |
/// | a reference to a struct from [`kernel_params!`](crate::kernel_params) | a struct with the same fields |
pub trait Argument<'a>: sealed::Argument<'a> {}

impl<'a, T: sealed::Argument<'a>> Argument<'a> for T {}

pub(super) mod sealed {
    pub trait Argument<'a> {
        fn add_to(self, arguments: &mut super::Arguments<'a>);
    }
}

impl<'a> Launch<'a> {
    pub(super) fn new(kernel: &'a Kernel, ctx: &'a ExecContext) -> Self {
        Self {
            kernel,
            arguments: Arguments { ctx, words: PackedArguments::default(), error: None },
            shared_bytes: 0,
        }
    }

    /// Adds the next argument.
    pub fn arg(mut self, argument: impl Argument<'a>) -> Self {
        let words = &mut self.arguments.words;
        words.starts.push(words.words.len());
        argument.add_to(&mut self.arguments);
        self
    }

    /// Gives each block up to 48 KiB of dynamic shared memory.
    pub fn shared_memory(mut self, bytes: u32) -> Self {
        self.shared_bytes = bytes;
        self
    }

    /// Queues the kernel with a grid that suits a loop over `rows` by `first_row()` and `row_step()`: blocks of
    /// 256 threads, and perhaps fewer threads than rows. The host device has one thread. With no rows,
    /// nothing is queued.
    ///
    /// # Safety
    ///
    /// As [`run`](Self::run).
    pub unsafe fn run_over(self, rows: usize) -> Result<()> {
        let grid = |gpu: Option<&GpuProperties>| match gpu {
            Some(gpu) => {
                let max_blocks = gpu.multiprocessors * BLOCKS_PER_MULTIPROCESSOR;
                (rows.div_ceil(THREADS as usize).min(max_blocks as usize) as u32, THREADS)
            }
            None => (u32::from(rows > 0), 1),
        };
        // SAFETY: the caller's promise.
        unsafe { self.queue(grid) }
    }

    /// Queues `blocks` blocks of `threads` threads. With no blocks, nothing is queued.
    ///
    /// # Safety
    ///
    /// The arguments match the kernel's parameters in number and type. The kernel has no data race, stays within
    /// the buffers that it was given, and writes only to those passed as `&mut BufferMut`.
    pub unsafe fn run(self, blocks: u32, threads: u32) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.queue(|_| (blocks, threads)) }
    }

    /// As [`run`](Self::run), for a number of blocks that depends on the data. Fails if a grid cannot have that many.
    pub(crate) unsafe fn run_blocks(self, blocks: usize, threads: u32) -> Result<()> {
        let too_many = |_| unsupported("the input is too large for one launch");
        // SAFETY: the caller's promise.
        unsafe { self.run(i32::try_from(blocks).map_err(too_many)? as u32, threads) }
    }

    /// Queues the kernel. `shape` gives the number of blocks and threads for a GPU, or for the host if it gets
    /// `None`.
    unsafe fn queue(self, shape: impl FnOnce(Option<&GpuProperties>) -> (u32, u32)) -> Result<()> {
        let Self { kernel, arguments: Arguments { ctx, mut words, error }, shared_bytes } = self;
        // SAFETY: the caller vouches for the kernel.
        let loaded = error.map_or_else(|| unsafe { kernel.load(ctx.device()) }, Err);
        let queued = loaded.and_then(|loaded| {
            let (blocks, threads) = shape(if let Loaded::Cuda(_, gpu) = &loaded { Some(gpu) } else { None });
            if blocks == 0 {
                return Ok(());
            } else if !(1..=1024).contains(&threads) {
                return Err(invalid(format!("a block has 1 to 1,024 threads, not {threads}")));
            }
            let grid = Grid { blocks, threads, shared_bytes };
            // SAFETY: the buffers have ordered the stream and are still borrowed, and the caller vouches for the
            // kernel and its arguments.
            unsafe {
                match loaded {
                    Loaded::Cuda(function, _) => function.launch(ctx.stream(), grid, &mut words.pointers()),
                    Loaded::Host(function) => function.launch(ctx.stream(), grid, words),
                }
            }
        });
        queued.map_err(|error| kernel.with_kernel_name(error))
    }
}

impl<'a, T: Param> sealed::Argument<'a> for &'a T {
    fn add_to(self, arguments: &mut Arguments<'a>) {
        self.write(arguments);
    }
}

macro_rules! passed_by_value {
    ($($param:ty),+) => {$(
        impl<'a> sealed::Argument<'a> for $param {
            fn add_to(self, arguments: &mut Arguments<'a>) {
                self.write(arguments);
            }
        }
    )+};
}

passed_by_value!(bool, i8, i16, i32, i64, u8, u16, u32, u64, usize, f32, f64);
passed_by_value!(Option<&'a Buffer>, Option<&'a BufferMut>);

impl<'a> sealed::Argument<'a> for Option<&'a mut BufferMut> {
    fn add_to(self, arguments: &mut Arguments<'a>) {
        Out::<u8>::from(self).write(arguments);
    }
}

impl<'a> sealed::Argument<'a> for &'a mut BufferMut {
    fn add_to(self, arguments: &mut Arguments<'a>) {
        Some(self).add_to(arguments);
    }
}
