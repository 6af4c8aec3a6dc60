//! [`HoldsBuffers`]: listing the buffers that a value keeps alive.

use cuarrow_memory::Buffer;

use crate::array::DeviceArray;
use crate::batch::DeviceRecordBatch;

/// A value whose buffers can be listed. The resource-contract check needs this of an operation's result.
///
/// The trait is implemented for buffers, arrays and batches; for numbers and strings, which have no buffers; and for
/// vectors, arrays, options and tuples of all these types.
pub trait HoldsBuffers {
    /// Calls `visit` on every buffer that the value keeps alive.
    fn for_each_buffer(&self, visit: &mut dyn FnMut(&Buffer));
}

impl HoldsBuffers for Buffer {
    fn for_each_buffer(&self, visit: &mut dyn FnMut(&Buffer)) {
        visit(self);
    }
}

impl HoldsBuffers for DeviceArray {
    fn for_each_buffer(&self, visit: &mut dyn FnMut(&Buffer)) {
        self.validity().into_iter().chain(self.buffers()).for_each(&mut *visit);
        self.children().for_each_buffer(visit);
    }
}

impl HoldsBuffers for DeviceRecordBatch {
    fn for_each_buffer(&self, visit: &mut dyn FnMut(&Buffer)) {
        self.columns().for_each_buffer(visit);
    }
}

impl<T: HoldsBuffers> HoldsBuffers for [T] {
    fn for_each_buffer(&self, visit: &mut dyn FnMut(&Buffer)) {
        self.iter().for_each(|item| item.for_each_buffer(visit));
    }
}

impl<T: HoldsBuffers, const N: usize> HoldsBuffers for [T; N] {
    fn for_each_buffer(&self, visit: &mut dyn FnMut(&Buffer)) {
        self.as_slice().for_each_buffer(visit);
    }
}

impl<T: HoldsBuffers> HoldsBuffers for Vec<T> {
    fn for_each_buffer(&self, visit: &mut dyn FnMut(&Buffer)) {
        self.as_slice().for_each_buffer(visit);
    }
}

impl<T: HoldsBuffers> HoldsBuffers for Option<T> {
    fn for_each_buffer(&self, visit: &mut dyn FnMut(&Buffer)) {
        self.as_slice().for_each_buffer(visit);
    }
}

macro_rules! tuples {
    ($(($($index:tt $name:ident),+))+) => {$(
        impl<$($name: HoldsBuffers),+> HoldsBuffers for ($($name,)+) {
            fn for_each_buffer(&self, visit: &mut dyn FnMut(&Buffer)) {
                $(self.$index.for_each_buffer(visit);)+
            }
        }
    )+};
}

tuples!((0 A, 1 B) (0 A, 1 B, 2 C) (0 A, 1 B, 2 C, 3 D));

macro_rules! on_the_host {
    ($($name:ty),+) => {$(
        impl HoldsBuffers for $name {
            fn for_each_buffer(&self, _: &mut dyn FnMut(&Buffer)) {}
        }
    )+};
}

on_the_host!((), bool, i8, i16, i32, i64, i128, u8, u16, u32, u64, usize, f32, f64, String);
