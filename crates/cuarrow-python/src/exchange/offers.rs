//! What `cuarrow._processes` pickles in place of a batch.

use cuarrow::Result;
use cuarrow::ipc::Offer;
use pyo3::prelude::*;

use crate::array::Array;
use crate::batch::RecordBatch;
use crate::error::Raises;
use crate::place::context_and_output;
use crate::waiting::detached;

/// An offer's process, its id, and the two halves of its device's UUID. Python converts one integer of 128 bits slowly.
type Parts = (u64, u64, u64, u64);

fn from_parts((process, id, low, high): Parts) -> Offer {
    Offer { process, id, device: (u128::from(high) << 64 | u128::from(low)).to_le_bytes() }
}

/// Keeps the GIL unless there is a copy to wait for. Getting it back from a busy thread would take far longer than the offer.
fn offering<T: Send>(
    py: Python<'_>,
    batch: &RecordBatch,
    work: impl FnOnce() -> Result<T> + Send,
) -> Raises<T> {
    if Offer::would_copy(&batch.0) { detached(py, work) } else { Ok(work()?) }
}

#[pyfunction]
pub fn offer(py: Python<'_>, batch: &RecordBatch) -> Raises<Parts> {
    let Offer { process, id, device } =
        offering(py, batch, || Offer::new(&batch.0, |device| context_and_output(Some(device), None, None)))?;
    let device = u128::from_le_bytes(device);
    Ok((process, id, device as u64, (device >> 64) as u64))
}

/// Adds an array to an offered batch as its last column. Returns false if the array needs an offer of its own.
#[pyfunction]
pub fn add_to_offer(py: Python<'_>, offer: Parts, array: &Array) -> Raises<bool> {
    let column = RecordBatch::_from_array(array)?;
    offering(py, &column, || {
        from_parts(offer).add_columns(&column.0, |device| context_and_output(Some(device), None, None))
    })
}

#[pyfunction]
pub fn take_offer(py: Python<'_>, offer: Parts) -> Raises<RecordBatch> {
    detached(py, || from_parts(offer).take(|| context_and_output(None, None, None))).map(RecordBatch)
}

/// Takes an offered batch as the list of its columns.
#[pyfunction]
pub fn take_offered_arrays(py: Python<'_>, offer: Parts) -> Raises<Vec<Array>> {
    let RecordBatch(batch) = take_offer(py, offer)?;
    let columns = batch.columns().iter().zip(batch.schema_ref().fields());
    Ok(columns.map(|(column, field)| Array::new(column.clone(), field)).collect())
}

#[pyfunction]
pub fn withdraw_offer(py: Python<'_>, offer: Parts) -> bool {
    py.detach(|| from_parts(offer).withdraw())
}

#[pyfunction]
pub fn still_waiting(mut offers: Vec<Parts>) -> Vec<Parts> {
    offers.retain(|&offer| from_parts(offer).is_waiting());
    offers
}

#[pyfunction]
pub fn are_offers_leaving(py: Python<'_>) -> bool {
    py.detach(Offer::are_any_being_sent)
}
