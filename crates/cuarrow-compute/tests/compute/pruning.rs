//! `may_match`, which rules out the parts of a table by their statistics.

use cuarrow_compute::pruning::{Bounds, may_match};

use crate::support::*;

device_tests![statistics_of_the_wrong_shape_rule_nothing_out: host];

/// The statistics of two parts, whose values are 0 to 4 and 5 to 9.
fn two_parts() -> Bounds {
    Bounds {
        min: Arc::new(Int64Array::from(vec![0, 5])),
        max: Arc::new(Int64Array::from(vec![4, 9])),
        may_be_null: vec![false; 2],
        may_be_valid: vec![true; 2],
    }
}

fn statistics_of_the_wrong_shape_rule_nothing_out(_: &Device) {
    let filter = col("x").gt(lit(6)).or(col("x").is_null());
    assert_eq!(may_match(&filter, 2, &|_| Some(two_parts())), [false, true]);
    assert_eq!(may_match(&filter, 3, &|_| Some(two_parts())), [true; 3]);

    let mistakes: [fn(&mut Bounds); 5] = [
        |bounds| bounds.min = bounds.min.slice(0, 1),
        |bounds| bounds.max = bounds.max.slice(0, 1),
        |bounds| bounds.max = Arc::new(Date32Array::from(vec![0, 0])),
        |bounds| bounds.may_be_null.truncate(1),
        |bounds| bounds.may_be_valid.push(true),
    ];
    for mistake in mistakes {
        let bounds = |_: &str| {
            let mut bounds = two_parts();
            mistake(&mut bounds);
            Some(bounds)
        };
        assert_eq!(may_match(&filter, 2, &bounds), [true, true]);
    }
}
