//! Every resource and adaptor joins the conformance suite.

use cuarrow_testing::assert_resource_conforms;

use crate::support::*;

macro_rules! conform {
    (|$device:ident, $pool:ident| $($name:ident: $make:expr,)*) => {
        device_tests![$($name),*];
        $(fn $name($device: &Device) {
            let $pool = || limited($device, 64 * MIB);
            let _ = $pool;
            assert_resource_conforms(|| $make.into());
        })*
    };
}

conform! { |device, pool|
    growing_pool: pool(),
    pool_with_no_room_to_spare: limited(device, 6 * MIB),
    pool_with_no_virtual_memory: Pool::builder(device).without_virtual_memory().limit(64 * MIB).build().unwrap(),
    direct: Direct::new(device),
    driver_pool: DriverPool::new(device).unwrap(),
    managed: Managed::new(device),
    managed_prefetching: Managed::prefetching(device),
    pinned_pool: PinnedPool::new(device),
    fixed_size: FixedSize::new(&pool(), 64 * KIB, 8).unwrap(),
    by_size: BySize::new(&[(KIB, &FixedSize::new(&pool(), KIB, 64).unwrap()), (8 * KIB, &Direct::new(device))], &pool()).unwrap(),
    arena: Arena::new(&pool(), 32 * MIB).unwrap(),
    arena_best_fit: Arena::with_placement(&Managed::new(device), 32 * MIB, BestFit::default()).unwrap(),
    arena_bump: Arena::with_placement(&Direct::new(device), 32 * MIB, Bump::default()).unwrap(),
    statistics: Statistics::new(&pool()),
    tracking: Tracking::new(&pool()),
    limit: Limit::new(&pool(), 32 * MIB),
    retry: Retry::new(&pool(), |_| false),
    logging: Logging::new(&pool(), std::io::sink()),
    fail_nth: FailNth::new(&pool(), 1_000_000),
    poison: Poison::new(&pool()),
}
