//! The names of types, as pyarrow spells them.
//!
//! pyarrow hashes a type by its name, so types that are equal to pyarrow's need the same names.

use cuarrow::arrow::datatypes::{DataType, Field, IntervalUnit, TimeUnit, UnionMode};
use cuarrow::column::parts::child_fields;

use super::equality::extension_of_values;

/// What the item of a list is called. Its name does not count when types are compared.
#[derive(Clone, Copy)]
pub enum ItemNames {
    Actual,
    /// Always "item", so that equal types get one name.
    Standard,
}

/// The name of a field's type.
pub fn type_name(field: &Field, items: ItemNames) -> String {
    match (field.extension_type_name(), field.data_type()) {
        (Some(name), _) => format!("extension<{name}>"),
        (None, DataType::Dictionary(keys, values)) => {
            let values = extension_of_values(field)
                .map_or_else(|| storage_name(values, items), |name| format!("extension<{name}>"));
            dictionary_name(keys, &values, field.dict_is_ordered() == Some(true))
        }
        (None, data_type) => storage_name(data_type, items),
    }
}

fn dictionary_name(keys: &DataType, values: &str, is_ordered: bool) -> String {
    let keys = storage_name(keys, ItemNames::Actual);
    format!("dictionary<values={values}, indices={keys}, ordered={}>", u8::from(is_ordered))
}

/// As `name: type`.
fn named(name: &str, field: &Field, items: ItemNames) -> String {
    format!("{name}: {}{}", type_name(field, items), if field.is_nullable() { "" } else { " not null" })
}

fn storage_name(data_type: &DataType, items: ItemNames) -> String {
    use DataType::*;
    let member = |field: &Field| named(field.name(), field, items);
    let item = |field: &Field| match items {
        ItemNames::Actual => member(field),
        ItemNames::Standard => named("item", field, items),
    };
    let list = |parts: Vec<String>| parts.join(", ");
    match data_type {
        Boolean => "bool".into(),
        Float16 => "halffloat".into(),
        Float32 => "float".into(),
        Float64 => "double".into(),
        Utf8 => "string".into(),
        LargeUtf8 => "large_string".into(),
        Utf8View => "string_view".into(),
        LargeBinary => "large_binary".into(),
        BinaryView => "binary_view".into(),
        FixedSizeBinary(width) => format!("fixed_size_binary[{width}]"),
        Date32 => "date32[day]".into(),
        Date64 => "date64[ms]".into(),
        Time32(unit) => format!("time32[{}]", unit_name(unit)),
        Time64(unit) => format!("time64[{}]", unit_name(unit)),
        Duration(unit) => format!("duration[{}]", unit_name(unit)),
        Timestamp(unit, None) => format!("timestamp[{}]", unit_name(unit)),
        Timestamp(unit, Some(zone)) => format!("timestamp[{}, tz={zone}]", unit_name(unit)),
        Interval(IntervalUnit::YearMonth) => "month_interval".into(),
        Interval(IntervalUnit::DayTime) => "day_time_interval".into(),
        Interval(IntervalUnit::MonthDayNano) => "month_day_nano_interval".into(),
        List(field) => format!("list<{}>", item(field)),
        LargeList(field) => format!("large_list<{}>", item(field)),
        ListView(field) => format!("list_view<{}>", item(field)),
        LargeListView(field) => format!("large_list_view<{}>", item(field)),
        FixedSizeList(field, size) => format!("fixed_size_list<{}>[{size}]", item(field)),
        Struct(fields) => format!("struct<{}>", list(fields.iter().map(|field| member(field)).collect())),
        Map(entries, is_sorted) => {
            let pair = child_fields(entries.data_type()).into_iter().map(|field| type_name(field, items));
            format!("map<{}>", list(pair.chain(is_sorted.then(|| "keys_sorted".into())).collect()))
        }
        Union(fields, mode) => {
            let members = fields.iter().map(|(id, field)| format!("{}={id}", member(field))).collect();
            format!("{}_union<{}>", if *mode == UnionMode::Dense { "dense" } else { "sparse" }, list(members))
        }
        Dictionary(keys, values) => dictionary_name(keys, &storage_name(values, items), false),
        RunEndEncoded(ends, values) => {
            let [ends, values] = [ends, values].map(|part| type_name(part, items));
            format!("run_end_encoded<run_ends: {ends}, values: {values}>")
        }
        // arrow-rs spells null, binary, the integers and the decimals as pyarrow does, apart from capitals.
        other => other.to_string().to_lowercase(),
    }
}

fn unit_name(unit: &TimeUnit) -> &'static str {
    match unit {
        TimeUnit::Second => "s",
        TimeUnit::Millisecond => "ms",
        TimeUnit::Microsecond => "us",
        TimeUnit::Nanosecond => "ns",
    }
}
