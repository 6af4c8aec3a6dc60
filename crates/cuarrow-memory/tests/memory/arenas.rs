//! Arenas and their placement policies.

use std::alloc::Layout;
use std::ops::Range;
use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};

use crate::support::*;

device_tests![
    every_policy_places_disjoint_blocks_and_gets_all_its_space_back: host,
    each_policy_chooses_as_it_says,
    a_policy_of_ones_own_is_used,
    the_range_goes_back_in_stream_order,
    lent_memory_is_divided_and_its_owner_let_go,
    one_stream_makes_no_driver_call,
];

fn every_policy_places_disjoint_blocks_and_gets_all_its_space_back(_: &Device) {
    const RANGE: Range<usize> = GIB + 256..GIB + 6 * MIB;
    let steps = prop::collection::vec((1..6000_usize, 0..8_u32, 0..20_usize), 1..200);
    let config = ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        cases: 48,
        failure_persistence: None,
        ..Default::default()
    };
    let outcome = TestRunner::new(config).run(&steps, |steps| {
        let policies: [(Box<dyn Placement>, bool); 3] = [
            (Box::<Segregated>::default(), true),
            (Box::<BestFit>::default(), true),
            (Box::<Bump>::default(), false),
        ];
        for (mut policy, finds_any_hole) in policies {
            policy.start(RANGE);
            let mut live: [Option<(usize, Layout, usize)>; 20] = [None; 20];
            for &(units, shift, slot) in &steps {
                live[slot].take().inspect(|&(address, layout, token)| policy.free(address, layout, token));
                let layout = Layout::from_size_align(units * 256, 256 << shift).unwrap();
                let is_free = |start: usize| {
                    let end = start + layout.size();
                    RANGE.start <= start
                        && end <= RANGE.end
                        && live
                            .iter()
                            .flatten()
                            .all(|(at, other, _)| end <= *at || at + other.size() <= start)
                };
                let Some((address, token)) = policy.place(layout) else {
                    let mut starts =
                        live.iter().flatten().map(|(at, other, _)| at + other.size()).chain([RANGE.start]);
                    prop_assert!(
                        !finds_any_hole
                            || !starts.any(|start| is_free(start.next_multiple_of(layout.align()))),
                        "{policy:?}"
                    );
                    continue;
                };
                prop_assert!(address.is_multiple_of(layout.align()) && is_free(address), "{policy:?}");
                live[slot] = Some((address, layout, token));
            }
            live.into_iter()
                .flatten()
                .for_each(|(address, layout, token)| policy.free(address, layout, token));
            prop_assert_eq!(
                policy.place(Layout::from_size_align(RANGE.len(), 256).unwrap()).map(|placed| placed.0),
                Some(RANGE.start)
            );
        }
        Ok(())
    });
    outcome.unwrap();
}

fn each_policy_chooses_as_it_says(device: &Device) {
    let [ctx] = contexts(device);
    // Leaves holes of 3 KiB at 0 and of 2 KiB at 4, frees the last block, at 7, and asks for 2 KiB.
    let choice = |arena: Result<Arena>| {
        let arena = arena.unwrap();
        let [first, _kept, hole, _also_kept, last] =
            [3, 1, 2, 1, 1].map(|size| filled(0, size * KIB, &ctx, &arena));
        let start = first.address();
        drop((first, hole, last));
        (filled(0, 2 * KIB, &ctx, &arena).address() - start) / KIB
    };
    assert_eq!(choice(Arena::new(ctx.temp(), 4 * MIB)), 4);
    assert_eq!(choice(Arena::with_placement(ctx.temp(), 4 * MIB, BestFit::default())), 4);
    assert_eq!(choice(Arena::with_placement(ctx.temp(), 4 * MIB, Bump::default())), 7);
    assert_fails(
        untouched(1, &ctx, &Arena::new(ctx.temp(), 0).unwrap()),
        ErrorKind::OutOfMemory,
        "limit 0 B",
    );
    assert_fails(Arena::new(ctx.temp(), usize::MAX), ErrorKind::OutOfMemory, "asked for");
}

fn a_policy_of_ones_own_is_used(device: &Device) {
    #[derive(Debug, Default)]
    struct Downwards(Range<usize>);
    // SAFETY: each block is cut, aligned, from the top of what has never been handed out.
    unsafe impl Placement for Downwards {
        fn start(&mut self, range: Range<usize>) {
            self.0 = range;
        }
        fn place(&mut self, layout: Layout) -> Option<(usize, usize)> {
            let address = self.0.end.checked_sub(layout.size())? / layout.align() * layout.align();
            self.0.end = Some(address).filter(|&address| address >= self.0.start)?;
            Some((address, 0))
        }
        fn free(&mut self, _: usize, _: Layout, _: usize) {}
        fn largest_free(&self) -> usize {
            self.0.len()
        }
    }
    let [ctx] = contexts(device);
    let arena = Arena::with_placement(ctx.temp(), 4000, Downwards::default()).unwrap();
    let [high, low] = [1, 2].map(|byte| filled(byte, 1000, &ctx, &arena));
    assert_eq!(high.address() - low.address(), KIB);
    drop(low);
    let figures =
        "(limit 4 KiB, 1 KiB live in 1 buffer, 0 B leased to other processes, largest free block 2 KiB)";
    assert_fails(untouched(3 * KIB, &ctx, &arena), ErrorKind::OutOfMemory, figures);
    assert_holds(&high, 1, &ctx);
}

fn the_range_goes_back_in_stream_order(device: &Device) {
    let ([a, b], pool) = (contexts(device), limited(device, 2 * MIB));
    for out in
        [Resource::from(Arena::new(&pool, 2 * MIB).unwrap()), FixedSize::new(&pool, MIB, 2).unwrap().into()]
    {
        let (mut block, stall) = (untouched(MIB, &a, &out).unwrap(), Stall::new(a.stream()).unwrap());
        block.fill(1, &a).unwrap();
        drop((block, out));
        let twos = filled(2, MIB, &b, &pool);
        assert_blocked(&b);
        drop(stall);
        assert_holds(&twos, 2, &a);
    }
}

fn lent_memory_is_divided_and_its_owner_let_go(device: &Device) {
    let [ctx] = contexts(device);
    let mut memory = BufferMut::zeroed(4 * KIB, &ctx, ctx.temp()).unwrap();
    let (start, kind) = (memory.ptr_mut(ctx.stream()).unwrap().address(), ctx.temp().kind());
    ctx.synchronize().unwrap();
    let owner = Arc::new(memory);
    // SAFETY: the owner holds the memory, which is idle, and only one arena at a time uses it.
    let lend = |range| unsafe { Arena::from_raw(device, kind, range, owner.clone(), Segregated::default()) };
    assert_fails(lend(start + 1..start + 511), ErrorKind::InvalidArgument, "no aligned block");
    let all = filled(9, 4 * KIB - 512, &ctx, &lend(start + 1..start + 4 * KIB - 1).unwrap());
    assert_eq!((all.address(), Arc::strong_count(&owner)), (start + 256, 2));
    assert_holds(&all, 9, &ctx);
    drop(all);
    eventually("the owner is dropped", || Arc::strong_count(&owner) == 1);
}

fn one_stream_makes_no_driver_call(device: &Device) {
    let [ctx] = contexts(device);
    let arena = Arena::new(ctx.temp(), MIB).unwrap();
    ExecContext::synchronize_all(device).unwrap();
    drop(untouched(KIB, &ctx, &arena));
    let calls = diagnostics::queue_calls();
    (1..1000).for_each(|len| drop(untouched(len * 100, &ctx, &arena).unwrap()));
    assert_eq!(diagnostics::queue_calls(), calls);
}
