//! [`In`] and [`Out`], the typed pointers in a kernel's parameters.

use std::cell::OnceCell;
use std::marker::PhantomData;
use std::ptr::NonNull;

use cuarrow_memory::{Buffer, BufferMut, Result, Stream};

use super::{Arguments, Declarations, Element, Param};
use crate::errors::invalid;

/// A buffer that a kernel reads as `const T*`. It is made from a reference to a buffer, or from an `Option` of
/// one, where `None` is a null pointer. The buffer must be aligned for `T`. A `bool` is a byte here, not a bit.
#[derive(Clone, Copy, Debug)]
pub struct In<'a, T>(Source<'a>, PhantomData<T>);

#[derive(Clone, Copy, Debug)]
enum Source<'a> {
    Frozen(Option<&'a Buffer>),
    Mutable(&'a BufferMut),
}

impl<'a, T> From<Option<&'a Buffer>> for In<'a, T> {
    fn from(buffer: Option<&'a Buffer>) -> Self {
        Self(Source::Frozen(buffer), PhantomData)
    }
}

impl<'a, T> From<&'a Buffer> for In<'a, T> {
    fn from(buffer: &'a Buffer) -> Self {
        Some(buffer).into()
    }
}

impl<'a, T> From<&'a BufferMut> for In<'a, T> {
    fn from(buffer: &'a BufferMut) -> Self {
        Self(Source::Mutable(buffer), PhantomData)
    }
}

impl<T: Element> Param for In<'_, T> {
    fn declare(_: &mut Declarations) -> String {
        format!("const {}*", T::NAME)
    }

    fn write(&self, arguments: &mut Arguments) {
        arguments.pointer(|stream| match self.0 {
            Source::Frozen(None) => Ok(0),
            Source::Frozen(Some(buffer)) => aligned::<T>(buffer.ptr(stream)?.address(), buffer.len()),
            Source::Mutable(buffer) => aligned::<T>(buffer.ptr(stream)?.address(), buffer.len()),
        });
    }
}

/// The address of a buffer of `len` bytes, or an error if a kernel cannot use it as a `T*`.
fn aligned<T: Element>(address: usize, len: usize) -> Result<usize> {
    match len == 0 || address.is_multiple_of(align_of::<T>()) {
        true => Ok(address),
        false => Err(invalid(format!("the buffer at {address:#x} is not aligned for {}", T::NAME))),
    }
}

/// A buffer that a kernel writes as `T*`. It is made from a `&mut BufferMut`, or from an `Option` of one, where
/// `None` is a null pointer. It may be used in several launches, which must all be on one stream.
#[derive(Debug)]
pub struct Out<'a, T> {
    buffer: Option<NonNull<BufferMut>>,
    /// The stream of the first launch that used this. A buffer records only one writing stream, so its memory could
    /// be freed while a launch on a second stream still runs.
    stream: OnceCell<Stream>,
    borrow: PhantomData<(&'a mut BufferMut, T)>,
}

impl<'a, T> From<Option<&'a mut BufferMut>> for Out<'a, T> {
    fn from(buffer: Option<&'a mut BufferMut>) -> Self {
        Self { buffer: buffer.map(NonNull::from), stream: OnceCell::new(), borrow: PhantomData }
    }
}

impl<'a, T> From<&'a mut BufferMut> for Out<'a, T> {
    fn from(buffer: &'a mut BufferMut) -> Self {
        Some(buffer).into()
    }
}

impl<T: Element> Param for Out<'_, T> {
    fn declare(_: &mut Declarations) -> String {
        format!("{}*", T::NAME)
    }

    fn write(&self, arguments: &mut Arguments) {
        match self.buffer {
            Some(mut buffer) => {
                // SAFETY: this `Out` holds the only borrow of the buffer, is not `Sync`, and uses the buffer nowhere
                // else. A `RefCell` would need no `unsafe`, but would make the lifetime invariant, and a struct could
                // then not be nested in one with a shorter borrow.
                let buffer = unsafe { buffer.as_mut() };
                arguments.pointer(|stream| {
                    if self.stream.get_or_init(|| stream.clone()) != stream {
                        return Err(invalid(
                            "this `Out` was used on another stream: make a new one from its buffer",
                        ));
                    }
                    let address = buffer.ptr_mut(stream)?.address();
                    aligned::<T>(address, buffer.len())
                });
            }
            None => arguments.word(0),
        }
    }
}
