//! An `Elementwise` operation, and a test of where its memory goes. It runs with or without a GPU:
//! `cargo run -p cuarrow --features testing --example haversine`

use cuarrow::Result;
use cuarrow::arrow::array::{AsArray, Float64Array};
use cuarrow::arrow::datatypes::{DataType, Float64Type};
use cuarrow::compute::Elementwise;
use cuarrow::prelude::*;
use cuarrow::testing::assert_resource_contract;

/// Kilometres over the Earth's surface, from two latitudes and longitudes in degrees.
fn haversine(places: &[DeviceArray; 4], ctx: &ExecContext, out: &Resource) -> Result<DeviceArray> {
    const DISTANCE: &str = "2 * 6371.0 * asin(sqrt(pow(sinpi((lat2 - lat1) / 360.0), 2.0)
        + cospi(lat1 / 180.0) * cospi(lat2 / 180.0) * pow(sinpi((lon2 - lon1) / 360.0), 2.0)))";
    let inputs = ["lat1", "lon1", "lat2", "lon2"].map(|name| (name, DataType::Float64));
    // SAFETY: the expression is floating-point arithmetic on its inputs.
    unsafe { Elementwise::new(&inputs, DISTANCE, DataType::Float64) }?.apply(&places.each_ref(), ctx, out)
}

fn main() -> Result<()> {
    let device = Device::detect();
    let ctx = ExecContext::new(&device)?;
    // From JFK to LAX, and a row of nulls.
    let column =
        |degrees| DeviceArray::from_host(&Float64Array::from(vec![Some(degrees), None]), &ctx, ctx.temp());
    let places = [column(40.6398)?, column(-73.7789)?, column(33.9425)?, column(-118.4081)?];

    let distances = haversine(&places, &ctx, ctx.temp())?.to_host(&ctx)?;
    let distances: Vec<_> =
        distances.as_primitive::<Float64Type>().iter().map(|km| km.map(f64::round)).collect();
    assert_eq!(distances, [Some(3974.0), None]);

    println!("{}", assert_resource_contract(&device, |ctx, out| haversine(&places, ctx, out)));
    Ok(())
}
