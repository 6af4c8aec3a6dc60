//! Arrow values as text, including the dates and times that arrow-rs cannot format.

use std::fmt::Write;

use cuarrow::arrow::array::{Array, AsArray, Int64Array};
use cuarrow::arrow::compute::cast;
use cuarrow::arrow::datatypes::{DataType, Field, TimeUnit};
use cuarrow::arrow::error::ArrowError;
use cuarrow::arrow::util::display::{
    ArrayFormatter, ArrayFormatterFactory, DisplayIndex, FormatOptions, FormatResult,
};

/// About 250,000 years. chrono's calendar ends a little later, and near its end adding a time zone panics.
const MAX_SECONDS: u64 = 8_000_000_000_000;

/// Formats an array's values as arrow-rs does, except that a date or a time that no calendar shows, such as DuckDB's
/// `infinity`, becomes the integer that stores it. So does a timestamp whose time zone is unknown.
pub fn formatter(array: &dyn Array) -> Result<ArrayFormatter<'_>, ArrowError> {
    let options = FormatOptions::new().with_null("null").with_formatter_factory(Some(&TimesFactory));
    TimesFactory
        .create_array_formatter(array, &options, None)?
        .map_or_else(|| ArrayFormatter::try_new(array, &options), Ok)
}

#[derive(Debug)]
struct TimesFactory;

impl ArrayFormatterFactory for TimesFactory {
    fn create_array_formatter<'a>(
        &self,
        array: &'a dyn Array,
        options: &FormatOptions<'a>,
        _: Option<&'a Field>,
    ) -> Result<Option<ArrayFormatter<'a>>, ArrowError> {
        // arrow-rs asks the factory about every kind of child but a dictionary's values.
        if let Some(dictionary) = array.as_any_dictionary_opt() {
            let keys = cast(dictionary.keys(), &DataType::Int64)?.as_primitive().clone();
            let decoded = Decoded { keys, values: formatter(dictionary.values())?, null: options.null() };
            return Ok(Some(ArrayFormatter::new(Box::new(decoded), options.safe())));
        }
        let max_ticks = match array.data_type() {
            DataType::Timestamp(TimeUnit::Second, _) => MAX_SECONDS,
            DataType::Timestamp(TimeUnit::Millisecond, _) => MAX_SECONDS * 1_000,
            DataType::Timestamp(TimeUnit::Microsecond, _) => MAX_SECONDS * 1_000_000,
            DataType::Interval(_) => return Ok(None),
            other if other.is_temporal() => u64::MAX,
            _ => return Ok(None),
        };
        let ticks = cast(array, &DataType::Int64)?.as_primitive().clone();
        let times = Times {
            usual: ArrayFormatter::try_new(array, options).ok(),
            ticks,
            max_ticks,
            null: options.null(),
        };
        Ok(Some(ArrayFormatter::new(Box::new(times), options.safe())))
    }
}

/// Formats the rows of a dictionary array.
struct Decoded<'a> {
    keys: Int64Array,
    values: ArrayFormatter<'a>,
    null: &'a str,
}

impl DisplayIndex for Decoded<'_> {
    fn write(&self, row: usize, text: &mut dyn Write) -> FormatResult {
        match self.keys.is_null(row) {
            true => Ok(text.write_str(self.null)?),
            false => Ok(self.values.value(self.keys.value(row) as usize).write(text)?),
        }
    }
}

/// Formats the rows of an array of dates, times or durations.
struct Times<'a> {
    /// `None` if the time zone is unknown.
    usual: Option<ArrayFormatter<'a>>,
    /// The integers that store the values.
    ticks: Int64Array,
    max_ticks: u64,
    null: &'a str,
}

impl DisplayIndex for Times<'_> {
    fn write(&self, row: usize, text: &mut dyn Write) -> FormatResult {
        if self.ticks.is_null(row) {
            return Ok(text.write_str(self.null)?);
        }
        let ticks = self.ticks.value(row);
        let usual = self.usual.as_ref().filter(|_| ticks.unsigned_abs() <= self.max_ticks);
        let usual = usual.and_then(|usual| usual.value(row).try_to_string().ok());
        // arrow-rs writes this for a duration that is too long.
        match usual.filter(|usual| usual != "<invalid>") {
            Some(usual) => Ok(text.write_str(&usual)?),
            None => Ok(write!(text, "{ticks}")?),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use cuarrow::arrow::array::{ArrayRef, DictionaryArray, Int8Array, StructArray, TimestampSecondArray};

    use super::*;

    #[test]
    fn a_time_beyond_the_calendar_is_an_integer_at_any_depth() {
        let seconds = TimestampSecondArray::from(vec![Some(0), Some(8_210_266_876_799), None]);
        let times: ArrayRef = Arc::new(seconds.with_timezone("Asia/Tokyo"));
        let texts = |array: &dyn Array| {
            let formatter = formatter(array).unwrap();
            Vec::from_iter((0..3).map(|row| formatter.value(row).to_string()))
        };
        let expected = ["1970-01-01T09:00:00+09:00", "8210266876799", "null"];
        assert_eq!(texts(&times), expected);
        assert_eq!(texts(&DictionaryArray::new(Int8Array::from(vec![0, 1, 2]), times.clone())), expected);
        assert_eq!(
            texts(&StructArray::try_from(vec![("at", times)]).unwrap()),
            expected.map(|text| format!("{{at: {text}}}"))
        );
    }
}
