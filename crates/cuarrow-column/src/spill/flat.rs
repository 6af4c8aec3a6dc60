//! Columns taken apart into shapes and a list of buffers, so that the store can count who else holds each buffer.

use std::ops::Range;
use std::sync::Arc;

use arrow_schema::DataType;
use cuarrow_memory::{Buffer, ExecContext, Result};

use crate::array::{DeviceArray, mark_checked, whole_if_unchecked};
use crate::structure::Parts;
use crate::transfer::{Destination, Plan, PlanOptions, PlannedBuffer, Purpose, TransferError};

/// An array without its bytes. Its buffers are positions in a list.
///
/// Batches often share a dictionary's values, so the values are stored separately. An empty array of their type stands
/// in for them here.
#[derive(Clone)]
pub(super) struct Shape {
    data_type: DataType,
    offset: usize,
    len: usize,
    null_count: Option<usize>,
    is_checked: bool,
    validity: Option<usize>,
    buffers: Range<usize>,
    children: Vec<Shape>,
}

impl Shape {
    /// Adds the array's buffers to `buffers`, and the values of its dictionaries to `dictionaries`.
    fn of(array: &DeviceArray, buffers: &mut Vec<Buffer>, dictionaries: &mut Vec<DeviceArray>) -> Self {
        let first = buffers.len();
        buffers.extend(array.own_buffers().cloned());
        let (validity, positions) =
            (array.validity().map(|_| first), buffers.len() - array.buffers().len()..buffers.len());
        let children = if let DataType::Dictionary(..) = array.data_type() {
            dictionaries.extend_from_slice(array.children());
            array.children().iter().map(|values| Self::stand_in(values, buffers)).collect()
        } else {
            array.children().iter().map(|child| Self::of(child, buffers, dictionaries)).collect()
        };
        Self {
            data_type: array.data_type().clone(),
            offset: array.offset(),
            len: array.len(),
            null_count: array.known_null_count(),
            is_checked: whole_if_unchecked(array).is_none(),
            validity,
            buffers: positions,
            children,
        }
    }

    /// The shape of an empty array that has the type of `values`.
    fn stand_in(values: &DeviceArray, buffers: &mut Vec<Buffer>) -> Self {
        let first = buffers.len();
        // Only views have more than two buffers, and they may have any number.
        buffers.extend(values.buffers().iter().take(2).map(|buffer| Buffer::empty(buffer.device())));
        Self {
            data_type: values.data_type().clone(),
            offset: 0,
            len: 0,
            null_count: None,
            is_checked: false,
            validity: None,
            buffers: first..buffers.len(),
            children: values.children().iter().map(|child| Self::stand_in(child, buffers)).collect(),
        }
    }

    /// Whether the array has fixed-width values, in buffers that hold exactly its rows. Such a column has nothing to
    /// trim.
    fn is_trimmed(&self, buffers: &[Buffer]) -> bool {
        let Some(width) = self.data_type.primitive_width() else { return false };
        self.offset == 0
            && buffers[self.buffers.clone()].iter().all(|values| values.len() == self.len * width)
            && self.validity.is_none_or(|bits| buffers[bits].len() == self.len.div_ceil(8))
    }

    fn is_dictionary(&self) -> bool {
        matches!(self.data_type, DataType::Dictionary(..))
    }

    /// Adds the positions of the array's buffers and its children's, apart from the buffers of stand-ins.
    pub(super) fn list_buffers(&self, positions: &mut Vec<usize>) {
        positions.extend(self.validity.into_iter().chain(self.buffers.clone()));
        if !self.is_dictionary() {
            self.children.iter().for_each(|child| child.list_buffers(positions));
        }
    }

    fn with_children(&self, buffers: &[Buffer], children: Vec<DeviceArray>) -> Result<DeviceArray> {
        Parts {
            data_type: self.data_type.clone(),
            offset: self.offset,
            len: self.len,
            null_count: self.null_count,
            validity: self.validity.map(|bits| buffers[bits].clone()),
            buffers: buffers[self.buffers.clone()].into(),
            children,
        }
        .build()
    }

    fn with_stand_ins(&self, buffers: &[Buffer]) -> Result<DeviceArray> {
        let children = self.children.iter().map(|child| child.with_stand_ins(buffers));
        self.with_children(buffers, children.collect::<Result<_>>()?)
    }

    /// # Safety
    ///
    /// As [`FlatColumns::column`], and `buffers` have the bytes that this shape was made for.
    #[allow(unsafe_code)]
    unsafe fn build(
        &self,
        buffers: &[Buffer],
        dictionaries: &mut impl Iterator<Item = DeviceArray>,
    ) -> Result<DeviceArray> {
        let children = if self.is_dictionary() {
            dictionaries.take(1).collect()
        } else {
            // SAFETY: the caller's promise.
            let build = |child: &Self| unsafe { child.build(buffers, dictionaries) };
            self.children.iter().map(build).collect::<Result<_>>()?
        };
        let array = self.with_children(buffers, children)?;
        if self.is_checked {
            // SAFETY: the array has the values of one that had been validated. Each offset has moved with what it
            // points to.
            unsafe { mark_checked(&array) };
        }
        Ok(array)
    }
}

/// Some columns on the device, without their dictionaries' values.
pub(super) struct FlatColumns {
    pub(super) columns: Arc<[Shape]>,
    pub(super) buffers: Vec<Buffer>,
    /// Whether the buffers are known to hold no more than the rows need.
    pub(super) is_trimmed: bool,
}

impl FlatColumns {
    /// Takes columns apart. Also returns the values of each column's dictionaries.
    pub(super) fn of(arrays: &[DeviceArray]) -> (Self, Vec<Vec<DeviceArray>>) {
        let (mut buffers, mut dictionaries) = (Vec::new(), vec![Vec::new(); arrays.len()]);
        let columns = arrays
            .iter()
            .zip(&mut dictionaries)
            .map(|(array, values)| Shape::of(array, &mut buffers, values));
        let columns: Arc<[Shape]> = columns.collect();
        let is_trimmed = columns.iter().all(|column| column.is_trimmed(&buffers));
        (Self { columns, buffers, is_trimmed }, dictionaries)
    }

    /// Puts a column together again.
    ///
    /// # Safety
    ///
    /// `dictionaries` are equal to the values that [`Self::of`] returned for this column.
    #[allow(unsafe_code)]
    pub(super) unsafe fn column(&self, index: usize, dictionaries: Vec<DeviceArray>) -> Result<DeviceArray> {
        // SAFETY: the caller's promise. The buffers are the originals, or copies that have come back intact.
        unsafe { self.columns[index].build(&self.buffers, &mut dictionaries.into_iter()) }
    }

    /// The bytes that the rows need, and the shapes of the arrays that those bytes make. The call allocates no device
    /// memory.
    pub(super) fn trim(&self, ctx: &ExecContext) -> Result<(Arc<[Shape]>, Vec<PlannedBuffer>)> {
        let arrays = self.columns.iter().map(|column| column.with_stand_ins(&self.buffers));
        let arrays = arrays.collect::<Result<Vec<_>>>()?;
        let options = PlanOptions {
            purpose: Purpose::Copy,
            destination: Destination::Pageable(ctx),
            known: &[],
            may_stay: &|_, _| None,
        };
        let plan = Plan::of(&arrays, options).map_err(TransferError::into_error)?;
        let shapes = plan.assemble(|_, node, children| {
            Ok(Shape {
                data_type: node.data_type.clone(),
                offset: 0,
                len: node.len,
                null_count: node.null_count,
                is_checked: false,
                validity: node.validity,
                buffers: node.buffers.clone(),
                children,
            })
        });
        let shapes = shapes.map_err(TransferError::into_error)?.0.into_iter().zip(self.columns.iter());
        Ok((
            shapes.map(|(shape, whole)| Shape { is_checked: whole.is_checked, ..shape }).collect(),
            plan.buffers,
        ))
    }

    /// As [`Self::trim`], but with every buffer whole.
    pub(super) fn untrimmed(&self) -> (Arc<[Shape]>, Vec<PlannedBuffer>) {
        (self.columns.clone(), self.buffers.iter().cloned().map(PlannedBuffer::Original).collect())
    }
}
