//! Typed views of columns, for use as kernel arguments. `cuarrow.cuh` has the C++ struct of each.

use std::marker::PhantomData;

use arrow_schema::{DataType, IntervalUnit};
use cuarrow_column::DeviceArray;
use cuarrow_memory::{Error, ErrorKind, Result};

use super::launch::sealed::Argument;
use super::{Arguments, Declarations, Param};
use crate::validate;

/// A type that a [`Values`] can hold: an integer, `f32`, `f64` or `bool`.
pub trait Element: sealed::Element {}

/// The type of an array's offsets: `i32`, or `i64` for the large types.
pub trait Offset: sealed::Element {}

mod sealed {
    pub trait Element: Copy {
        const NAME: &str;
    }
}

macro_rules! elements {
    ($($name:ident),+) => {$(
        impl Element for $name {}
        impl sealed::Element for $name {
            const NAME: &str = stringify!($name);
        }
    )+};
}

elements!(bool, i8, i16, i32, i64, u8, u16, u32, u64, f32, f64);
impl Offset for i32 {}
impl Offset for i64 {}

/// The name of the number type in which a type's values are stored. Rust and `cuarrow.cuh` use the same names.
pub(crate) fn element_of(data_type: &DataType) -> Option<&'static str> {
    use DataType::*;
    Some(match data_type {
        Boolean => "bool",
        Int8 => "i8",
        Int16 => "i16",
        Int32 | Date32 | Time32(_) | Decimal32(..) | Interval(IntervalUnit::YearMonth) => "i32",
        Int64 | Date64 | Time64(_) | Decimal64(..) | Timestamp(..) | Duration(_) => "i64",
        UInt8 => "u8",
        UInt16 => "u16",
        UInt32 => "u32",
        UInt64 => "u64",
        Float32 => "f32",
        Float64 => "f64",
        _ => return None,
    })
}

fn check<T: sealed::Element>(array: &DeviceArray, found: Option<&str>, view: &str) -> Result<()> {
    if found == Some(T::NAME) {
        return Ok(());
    }
    Err(Error::new(
        ErrorKind::InvalidArgument,
        format!("{} cannot be viewed as {view}<{}>", array.data_type(), T::NAME),
    ))
}

/// Writes the fields of `Rows` in `cuarrow.cuh`, and then the addresses of the array's first `buffers` buffers.
fn write_view(array: &DeviceArray, buffers: usize, arguments: &mut Arguments) {
    array.validity().filter(|_| array.known_null_count() != Some(0)).write(arguments);
    array.offset().write(arguments);
    array.len().write(arguments);
    array.buffers()[..buffers].iter().for_each(|buffer| buffer.write(arguments));
}

macro_rules! views {
    ($($view:ident<$bound:ident> with $buffers:literal buffers, $check:expr;)+) => {$(
        impl<T: $bound> Param for $view<'_, T> {
            const WORDS: usize = 3 + $buffers;

            fn declare(_: &mut Declarations) -> String {
                format!("{}<{}>", stringify!($view), T::NAME)
            }

            fn write(&self, arguments: &mut Arguments) {
                arguments.try_step(|ctx| $check(self.0, ctx));
                write_view(self.0, $buffers, arguments);
            }
        }

        impl<'a, T: $bound> Argument<'a> for $view<'a, T> {
            fn add_to(self, arguments: &mut Arguments<'a>) {
                self.write(arguments);
            }
        }
    )+};
}

views! {
    Values<Element> with 1 buffers, |_, _| Ok(());
    Lists<Offset> with 1 buffers, validate;
    Strings<Offset> with 2 buffers, validate;
}

/// A column of numbers or booleans. Dates, times and the narrow decimals are viewed as their integers.
///
/// A kernel takes it as `cuarrow::Values<T>`, which has `len`, `is_valid(row)` and `[row]`.
#[derive(Clone, Copy, Debug)]
pub struct Values<'a, T>(&'a DeviceArray, PhantomData<T>);

impl<'a, T: Element> Values<'a, T> {
    /// Fails unless the array's values are stored as `T`.
    pub fn try_new(array: &'a DeviceArray) -> Result<Self> {
        check::<T>(array, element_of(array.data_type()), "Values").map(|()| Self(array, PhantomData))
    }
}

/// A column of lists, without their items: pass a view of its child beside it.
///
/// A kernel takes it as `cuarrow::Lists<O>`, whose `range(row)` is always within the child: a launch
/// first [validates](validate) the array.
#[derive(Clone, Copy, Debug)]
pub struct Lists<'a, O>(&'a DeviceArray, PhantomData<O>);

impl<'a, O: Offset> Lists<'a, O> {
    /// Fails unless the array is a list with offsets of type `O`.
    pub fn try_new(array: &'a DeviceArray) -> Result<Self> {
        let found = match array.data_type() {
            DataType::List(_) => Some("i32"),
            DataType::LargeList(_) => Some("i64"),
            _ => None,
        };
        check::<O>(array, found, "Lists").map(|()| Self(array, PhantomData))
    }
}

/// A column of text or binary, with offsets.
///
/// A kernel takes it as `cuarrow::Strings<O>`, whose `[row]` has `data` and `len` and is always within the buffer:
/// a launch first [validates](validate) the array.
#[derive(Clone, Copy, Debug)]
pub struct Strings<'a, O>(&'a DeviceArray, PhantomData<O>);

impl<'a, O: Offset> Strings<'a, O> {
    /// Fails unless the array is text or binary with offsets of type `O`.
    pub fn try_new(array: &'a DeviceArray) -> Result<Self> {
        let found = match array.data_type() {
            DataType::Utf8 | DataType::Binary => Some("i32"),
            DataType::LargeUtf8 | DataType::LargeBinary => Some("i64"),
            _ => None,
        };
        check::<O>(array, found, "Strings").map(|()| Self(array, PhantomData))
    }
}
