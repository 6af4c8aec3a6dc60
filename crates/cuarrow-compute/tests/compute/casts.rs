//! `cast` and `try_cast` between numbers and booleans.

use arrow_buffer::i256;
use arrow_cast::cast;
use arrow_select::nullif::nullif;

use crate::expressions::{check, edge_values, run};
use crate::support::*;

device_tests![integers_fit_or_fail, floats_and_booleans_fit_or_fail, a_fraction_is_dropped_only_when_asked];

/// A cast keeps the value, except that a float may round to a narrower one and anything may be a boolean.
fn fits(before: &Cell, after: &Cell, to: &DataType) -> bool {
    let is_same = |integer: &i256, float: f64| float.fract() == 0.0 && float as i128 == integer.as_i128();
    match (before, after) {
        _ if to == &DataType::Boolean => true,
        (Cell::Integer(integer), float @ Cell::Float(_))
        | (float @ Cell::Float(_), Cell::Integer(integer)) => is_same(integer, float.float().unwrap()),
        (Cell::Float(_), Cell::Float(_)) => {
            before.float().unwrap().is_infinite() == after.float().unwrap().is_infinite()
        }
        _ => before == after,
    }
}

fn check_casts(rig: &Rig, values: ArrayRef) {
    use DataType::*;
    // A narrow and a wide integer of each sign stand for the others.
    for to in [Boolean, Int8, UInt16, Int32, Int64, UInt64, Float16, Float32, Float64] {
        let lossy = cast(&values, &to).unwrap();
        let misfits: BooleanArray = cells(&values)
            .iter()
            .zip(&cells(&lossy))
            .map(|(before, after)| Some(!fits(before, after, &to)))
            .collect();
        let (expected, strict) = (nullif(&lossy, &misfits).unwrap(), col("c0").cast(to.clone()));
        check(rig, &col("c0").try_cast(to.clone()), std::slice::from_ref(&values), &expected);
        check(rig, &strict, &[nullif(&values, &misfits).unwrap()], &expected);
        if let Some(row) = misfits.values().set_indices().next() {
            let words = format!("in row {row} does not fit {to}");
            assert_fails(run(rig, &strict, std::slice::from_ref(&values)), ErrorKind::Arithmetic, &words);
        }
    }
}

fn integers_fit_or_fail(device: &Device) {
    use DataType::*;
    let rig = Rig::new(device);
    [UInt8, Int16, UInt32, Int64, UInt64].iter().for_each(|from| check_casts(&rig, edge_values(from)));
    let days = cast(&edge_values(&Int32), &Date32).unwrap();
    check(&rig, &col("c0").cast(Int32), &[days], &edge_values(&Int32));
}

fn floats_and_booleans_fit_or_fail(device: &Device) {
    use DataType::*;
    let rig = Rig::new(device);
    [Float16, Float32, Float64].iter().for_each(|from| check_casts(&rig, edge_values(from)));
    check_casts(&rig, Arc::new(BooleanArray::from(vec![Some(true), None, Some(false)])));
}

fn a_fraction_is_dropped_only_when_asked(device: &Device) {
    let rig = Rig::new(device);
    let column: [ArrayRef; 1] = [Arc::new(Float32Array::from(vec![2.0, -1.9, 127.9]))];
    check(&rig, &col("c0").trunc().cast(DataType::Int8), &column, &Int8Array::from(vec![2, -1, 127]));
    let cast = run(&rig, &col("c0").cast(DataType::Int8), &column);
    assert_fails(cast, ErrorKind::Arithmetic, "the Float32 in row 1 does not fit Int8");
}
