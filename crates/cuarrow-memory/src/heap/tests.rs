//! The heap against a model: a set of the address ranges in use.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const START: usize = 1 << 40;

fn heap(len: usize) -> Heap {
    let mut heap = Heap::new(true);
    heap.add_span(START..START + len, None, Owner::NOBODY);
    heap
}

fn request(len: usize) -> Request {
    Request { len, align: ALIGNMENT }
}

/// Log-uniform sizes up to 8 MiB, some of them with a larger alignment.
fn requests() -> impl Strategy<Value = Request> {
    (0..15_u32, any::<usize>(), prop_oneof![4 => Just(8), 1 => 9..22]).prop_map(|(power, bits, align)| {
        Request { len: ((1 << power) + bits % (1 << power)) * ALIGNMENT, align: 1 << align }
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, failure_persistence: None, ..Default::default() })]

    #[test]
    fn blocks_never_overlap_and_a_request_fails_only_if_no_hole_fits(
        steps in prop::collection::vec((requests(), 0..48_usize), 1..400),
    ) {
        const LEN: usize = 24 * MIB;
        let (mut heap, mut slots, mut used) = (heap(LEN), BTreeMap::new(), BTreeMap::new());
        for (request, slot) in steps {
            if let Some(Block { id, address, .. }) = slots.remove(&slot) {
                prop_assert_eq!(Some(address + heap.free(id, Owner::NOBODY)), used.remove(&address));
            }
            let holes = [START].into_iter().chain(used.values().copied()).zip(used.keys().copied().chain([START + LEN]));
            let holes: Vec<(usize, usize)> = holes.collect();
            let block = heap.allocate(Owner::NOBODY, request).or_else(|| {
                heap.merge_free_blocks(READY, Owner::NOBODY);
                heap.search(READY, request, usize::MAX).map(|(id, _)| heap.allocate_from(id, request))
            });
            let Some(block) = block else {
                prop_assert!(holes.iter().all(|(start, end)| start.next_multiple_of(request.align) + request.len > *end));
                prop_assert_eq!(heap.largest_free(), holes.iter().map(|(start, end)| end - start).max().unwrap());
                continue;
            };
            let (start, end) = (block.address, block.address + request.len);
            prop_assert!(start.is_multiple_of(request.align) && holes.iter().any(|hole| hole.0 <= start && end <= hole.1));
            used.insert(start, end);
            slots.insert(slot, block);
        }
        slots.values().for_each(|block| _ = heap.free(block.id, Owner::NOBODY));
        heap.merge_free_blocks(READY, Owner::NOBODY);
        prop_assert_eq!(heap.remove_empty_units(ReleaseUnit::Span, |_| true), Vec::from_iter(iter::once(START..START + LEN)));
        prop_assert_eq!(heap.unused_ids.len(), heap.nodes.len());
    }
}

#[test]
fn classes_are_ordered_and_the_one_above_always_fits() {
    let lens = (1..5000).chain((12..56).flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 1]));
    for len in lens.map(|units: usize| units * ALIGNMENT) {
        assert!((0..=1).contains(&(class_of(len + ALIGNMENT) - class_of(len))), "{len}");
        assert!(
            class_of(len - ALIGNMENT) < first_class_that_fits(len)
                && first_class_that_fits(len) >= class_of(len),
            "{len}"
        );
    }
    assert!(heap(MIB).allocate(Owner::NOBODY, request(1 << 63)).is_none());
}

#[test]
fn small_blocks_gather_in_slabs() {
    let mut heap = heap(100 * MIB);
    let addresses =
        [256, 10 * MIB, 256].map(|len| heap.allocate(Owner::NOBODY, request(len)).unwrap().address - START);
    assert_eq!(addresses, [0, SLAB_SIZE, 256]);
}

#[test]
fn growth_takes_the_fewest_chunks_beside_free_space() {
    let (mut heap, chunk) = (Heap::new(false), 32 * MIB);
    let chunks = |from: usize, to: usize| START + from * chunk..START + to * chunk;
    heap.add_gap(chunks(0, 10), None);
    heap.fill_gap(chunks(0, 4), Owner::NOBODY);
    let [low, middle, high] =
        [20, 80, 28].map(|len| heap.allocate(Owner::NOBODY, request(len * MIB)).unwrap());
    heap.free(middle.id, Owner::NOBODY);
    assert_eq!(heap.remove_empty_units(ReleaseUnit::Chunk(chunk), |_| true), [chunks(2, 3), chunks(1, 2)]);
    // The gap has 12 MiB free on its left, and 4 MiB on its right.
    assert_eq!(heap.best_gap(READY, request(44 * MIB), chunk), Some(chunks(1, 2)));
    assert_eq!(heap.best_gap(READY, request(80 * MIB), chunk), Some(chunks(1, 3)));
    assert_eq!(heap.best_gap(READY, request(81 * MIB), chunk), Some(chunks(4, 7)));
    assert_eq!(heap.best_gap(READY, request(7 * chunk), chunk), None);
    for block in [low, high] {
        heap.free(block.id, Owner::NOBODY);
    }
    assert_eq!(heap.remove_empty_units(ReleaseUnit::Chunk(chunk), |_| true).len(), 2);
    assert_eq!(heap.best_gap(READY, request(10 * chunk), chunk), Some(chunks(0, 10)));
}
