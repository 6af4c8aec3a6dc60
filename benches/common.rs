//! What every benchmark uses: the device to run on, and the way to give a result.

use cuarrow::prelude::*;

/// The device that `CUARROW_DEVICE` names. Without that variable, a GPU if there is one.
pub fn device() -> cuarrow::Result<Device> {
    std::env::var("CUARROW_DEVICE").as_deref().unwrap_or("auto").parse()
}

/// Prints one result as a line of JSON.
pub fn report(benchmark: &str, case: &str, who: &str, value: f64, unit: &str) {
    let result =
        serde_json::json!({ "benchmark": benchmark, "case": case, "who": who, "value": value, "unit": unit });
    println!("{result}");
}
