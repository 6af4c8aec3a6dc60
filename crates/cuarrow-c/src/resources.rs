//! Memory resources.

use std::mem::MaybeUninit;
use std::ops::Deref;

use cuarrow::memory::{Direct, MemoryReport, Usage};
use cuarrow::prelude::*;

use crate::arguments::{invalid, required, write_optional, write_result};
use crate::contexts::CuarrowDevice;
use crate::status::{CuarrowStatus, catch_errors, free};

/// A source of device memory, such as a pool.
#[derive(Clone)]
pub enum CuarrowResource {
    Pool(Pool),
    Statistics(Statistics),
    Other(Resource),
}

impl Deref for CuarrowResource {
    type Target = Resource;

    fn deref(&self) -> &Resource {
        match self {
            Self::Pool(pool) => pool,
            Self::Statistics(statistics) => statistics,
            Self::Other(resource) => resource,
        }
    }
}

/// What a resource holds.
#[repr(C)]
pub struct CuarrowMemoryReport {
    /// The bytes that it has taken from the device, in use or not.
    pub reserved_bytes: usize,
    /// The bytes that are allocated and not yet freed.
    pub live_bytes: usize,
    /// The number of allocations that are not yet freed.
    pub live_count: usize,
    /// The live bytes that other processes hold.
    pub leased_bytes: usize,
    /// Room for later figures.
    pub reserved: [usize; 8],
}

/// The bytes and the allocations that have gone through a resource: those that are live now, the most that were live at once,
/// and all that there have been.
#[repr(C)]
pub struct CuarrowUsage {
    pub current_bytes: usize,
    pub peak_bytes: usize,
    pub total_bytes: usize,
    pub current_count: usize,
    pub peak_count: usize,
    pub total_count: usize,
    /// Room for later figures.
    pub reserved: [usize; 4],
}

impl From<Usage> for CuarrowUsage {
    fn from(usage: Usage) -> Self {
        let Usage { current_bytes, peak_bytes, total_bytes, current_count, peak_count, total_count, .. } =
            usage;
        Self {
            current_bytes,
            peak_bytes,
            total_bytes,
            current_count,
            peak_count,
            total_count,
            reserved: [0; 4],
        }
    }
}

/// Makes a pool, whose memory can be sent to other processes without a copy. `limit` is the most bytes that it takes, or 0 to
/// let it grow to the size of the device. You own the result: free it with `cuarrow_resource_free`.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_pool_new(
    device: Option<&CuarrowDevice>,
    limit: usize,
    result: Option<&mut MaybeUninit<Box<CuarrowResource>>>,
) -> CuarrowStatus {
    catch_errors(|| {
        let builder = Pool::builder(&required(device, "device")?.0);
        write_result(result, || {
            Ok(CuarrowResource::Pool(if limit == 0 { builder } else { builder.limit(limit) }.build()?).into())
        })
    })
}

/// Gives a pool's unused memory back to the device, and writes its size to `bytes_freed`, which may be null.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_pool_trim(
    pool: Option<&CuarrowResource>,
    bytes_freed: Option<&mut MaybeUninit<usize>>,
) -> CuarrowStatus {
    catch_errors(|| match required(pool, "pool")? {
        CuarrowResource::Pool(pool) => pool.trim().map(|freed| write_optional(bytes_freed, freed)),
        _ => Err(invalid("`pool` is not a pool")),
    })
}

/// Makes a resource that calls `cuMemAlloc` for each allocation, as CUDA IPC handles need.
/// You own the result: free it with `cuarrow_resource_free`.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_direct_new(
    device: Option<&CuarrowDevice>,
    result: Option<&mut MaybeUninit<Box<CuarrowResource>>>,
) -> CuarrowStatus {
    catch_errors(|| {
        write_result(result, || {
            Ok(CuarrowResource::Other(Direct::new(&required(device, "device")?.0).into()).into())
        })
    })
}

/// Makes a resource that counts the allocations that it passes on to `upstream`, which it keeps alive.
/// You own the result: free it with `cuarrow_resource_free`.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_statistics_new(
    upstream: Option<&CuarrowResource>,
    result: Option<&mut MaybeUninit<Box<CuarrowResource>>>,
) -> CuarrowStatus {
    catch_errors(|| {
        write_result(result, || {
            Ok(CuarrowResource::Statistics(Statistics::new(required(upstream, "upstream")?)).into())
        })
    })
}

/// Reads the counts of a resource from `cuarrow_statistics_new`.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_statistics_usage(
    statistics: Option<&CuarrowResource>,
    result: Option<&mut MaybeUninit<CuarrowUsage>>,
) -> CuarrowStatus {
    catch_errors(|| {
        let CuarrowResource::Statistics(statistics) = required(statistics, "statistics")? else {
            return Err(invalid("`statistics` is another kind of resource"));
        };
        write_result(result, || Ok(statistics.usage().into()))
    })
}

/// Reads what a resource holds. This fails for a resource made of callbacks, which keeps no count.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_resource_report(
    resource: Option<&CuarrowResource>,
    result: Option<&mut MaybeUninit<CuarrowMemoryReport>>,
) -> CuarrowStatus {
    catch_errors(|| {
        let report =
            required(resource, "resource")?.report().ok_or_else(|| invalid("`resource` keeps no count"))?;
        let MemoryReport { reserved_bytes, live_bytes, live_count, leased_bytes, .. } = report;
        write_result(result, || {
            Ok(CuarrowMemoryReport { reserved_bytes, live_bytes, live_count, leased_bytes, reserved: [0; 8] })
        })
    })
}

/// Frees a resource's handle. The resource itself lasts until all its memory has been freed.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_resource_free(resource: Option<Box<CuarrowResource>>) {
    free(resource);
}
