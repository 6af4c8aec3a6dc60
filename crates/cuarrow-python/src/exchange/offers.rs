//! What `cuarrow._processes` pickles in place of a batch.

use cuarrow::Result;
use cuarrow::ipc::Offer;
use pyo3::prelude::*;

use crate::batch::RecordBatch;
use crate::error::Raises;
use crate::place::context_and_output;
use crate::waiting::detached;

/// An offer's process, id and device.
type Parts = (u64, u64, u128);

fn from_parts((process, id, device): Parts) -> Offer {
    Offer { process, id, device: device.to_le_bytes() }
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
    Ok((process, id, u128::from_le_bytes(device)))
}

#[pyfunction]
pub fn add_to_offer(py: Python<'_>, offer: Parts, columns: &RecordBatch) -> Raises<bool> {
    offering(py, columns, || {
        from_parts(offer).add_columns(&columns.0, |device| context_and_output(Some(device), None, None))
    })
}

#[pyfunction]
pub fn take_offer(py: Python<'_>, offer: Parts) -> Raises<RecordBatch> {
    detached(py, || from_parts(offer).take(|| context_and_output(None, None, None))).map(RecordBatch)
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
    py.detach(Offer::are_any_leaving)
}
