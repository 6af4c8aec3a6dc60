//! Putting Python's resources under one meter, for the pytest plugin. Until the plugin starts it, resources are left as they are.

use std::sync::atomic::{AtomicBool, Ordering};

use cuarrow::memory::Resource;
use cuarrow::memory::diagnostics::{Meter, describe_leaks};
use cuarrow_base::{Mutex, PerProcess};
use pyo3::prelude::*;

use crate::lines;
use crate::reports::Usage;

static IS_ON: AtomicBool = AtomicBool::new(false);
static METER: PerProcess<Meter> = PerProcess::new();
/// Each default resource, and what Python uses in its place.
static DEFAULTS: PerProcess<Mutex<Vec<(Resource, Resource)>>> = PerProcess::new();

#[pyfunction]
pub fn start_meter() {
    if !IS_ON.swap(true, Ordering::Relaxed) {
        std::mem::forget(lines::Recorder::start());
    }
    METER.get().start();
}

#[pyfunction]
pub fn stop_meter() {
    METER.get().stop();
}

/// The figures of the allocations between the last start and stop.
#[pyfunction]
pub fn read_meter() -> Usage {
    METER.get().usage().into()
}

/// Where those allocations that are still live were made.
#[pyfunction]
pub fn describe_metered_leaks() -> String {
    describe_leaks(&METER.get().live())
}

pub fn metered(resource: &Resource) -> Resource {
    if IS_ON.load(Ordering::Relaxed) {
        METER.get().over(resource, lines::of_the_call)
    } else {
        resource.clone()
    }
}

/// As [`metered`], giving the same each time, since resources are compared by identity.
pub fn metered_default(resource: &Resource) -> Resource {
    if !IS_ON.load(Ordering::Relaxed) {
        return resource.clone();
    }
    let mut defaults = DEFAULTS.get().lock();
    let place = defaults.iter().position(|(known, _)| known == resource).unwrap_or_else(|| {
        defaults.push((resource.clone(), metered(resource)));
        defaults.len() - 1
    });
    defaults[place].1.clone()
}

/// Has [`metered_default`] give this resource as it is. Python made it, so it is over metered resources already.
pub fn keep_as_default(resource: &Resource) {
    DEFAULTS.get().lock().insert(0, (resource.clone(), resource.clone()));
}
