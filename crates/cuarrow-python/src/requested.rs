//! The `requested_schema` of Arrow's PyCapsule interface.

use cuarrow::arrow::datatypes::{DataType, Field};
use pyo3::prelude::*;

use crate::capsules::read_field;
use crate::error::{Raises, invalid};
use crate::interpreter::{Any, call_in};

/// Whether data of this type would need a cast. Fails if no cast could give what is requested.
pub fn differs(own: &Field, requested: Option<Any<'_, '_>>) -> Raises<bool> {
    let Some(wanted) = requested.map(read_field).transpose()? else { return Ok(false) };
    if let (DataType::Struct(own), DataType::Struct(wanted)) = (own.data_type(), wanted.data_type())
        && own.len() != wanted.len()
    {
        let (own, wanted) = (own.len(), wanted.len());
        return Err(
            invalid(format!("the requested schema has {wanted} fields, but the data has {own}")).into()
        );
    }
    fn parts(field: &Field) -> (&DataType, Option<&str>, Option<&str>, Option<bool>) {
        (
            field.data_type(),
            field.extension_type_name(),
            field.extension_type_metadata(),
            field.dict_is_ordered(),
        )
    }
    Ok(parts(own) != parts(&wanted))
}

/// `data` as the requested type, or `None` if it is to be exported as it is. Device data gives an object of its own class,
/// and host data gives one of pyarrow's.
pub fn cast<'py>(
    data: Any<'_, 'py>,
    own: &Field,
    requested: Option<Any<'_, 'py>>,
) -> Raises<Option<Bound<'py, PyAny>>> {
    if !differs(own, requested)? {
        return Ok(None);
    }
    let cast = call_in(data.py(), ("cuarrow._convert", "as_requested"), (data, requested))?;
    Ok((!cast.is_none()).then_some(cast))
}

/// As [`cast`], for device data: the object to export in its place, which may be itself.
pub fn cast_on_device<'py, T: pyo3::PyTypeCheck>(
    data: &Bound<'py, T>,
    own: &Field,
    requested: Option<Any<'_, 'py>>,
) -> Raises<Bound<'py, T>> {
    match cast(data.as_any(), own, requested)? {
        Some(cast) => Ok(cast.cast_into().map_err(PyErr::from)?),
        None => Ok(data.clone()),
    }
}
