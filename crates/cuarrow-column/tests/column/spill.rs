//! The spill store: what goes where, and that it all comes back.

use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use cuarrow_column::parts::Location;
use cuarrow_column::{SpillStore, Spillable, Tier};
use cuarrow_memory::BufferMut;
use cuarrow_memory::share::Lease;
use cuarrow_testing::{Stall, assert_resource_contract};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::support::*;

device_tests![
    every_type_comes_back_from_each_tier,
    the_least_recently_used_go_to_the_host_and_then_to_the_file,
    a_batch_that_is_held_or_leased_stays,
    slices_of_one_batch_cost_their_own_rows,
    a_shared_dictionary_is_spilled_once_and_comes_back_shared,
    a_pool_with_no_room_at_all_can_spill,
    a_reservation_spills_and_takes_a_batch_of_its_own,
    batches_of_several_pages_and_many_columns_come_back,
    a_store_with_nowhere_to_spill_says_what_to_do,
    host_memory_is_reused_until_it_is_trimmed,
    a_spill_waits_for_the_writer_and_a_page_for_its_reader,
    a_spill_that_waits_holds_up_no_other_batch,
    getting_keeps_the_resource_contract,
    only_the_columns_that_are_asked_for_come_back,
    a_malformed_batch_is_spilled_as_it_is,
    another_device_is_refused: cuda,
    more_threads_spill_at_once_than_the_host_has_pages_for,
    any_order_of_calls_agrees_with_copies_on_the_host,
];

pub const MIB: usize = 1 << 20;

pub struct Fixture {
    pub ctx: ExecContext,
    pub pool: Pool,
    pub store: SpillStore,
    pub folder: tempfile::TempDir,
}

impl Fixture {
    pub fn new(device: &Device, limit: usize, host_limit: usize) -> Self {
        let (pool, folder) =
            (Pool::builder(device).limit(limit).build().unwrap(), tempfile::tempdir().unwrap());
        let store = SpillStore::builder(&pool).host_limit(host_limit).folder(folder.path()).build().unwrap();
        Self { ctx: ExecContext::new(device).unwrap(), pool, store, folder }
    }

    pub fn upload(&self, batch: &RecordBatch) -> DeviceRecordBatch {
        DeviceRecordBatch::from_host(batch, &self.ctx, &self.pool).unwrap()
    }

    pub fn put(&self, batch: &RecordBatch) -> Spillable {
        self.store.put(self.upload(batch)).unwrap()
    }

    pub fn get(&self, stored: &Spillable) -> DeviceRecordBatch {
        stored.get(&self.ctx, &self.pool).unwrap()
    }

    pub fn spill_all(&self) -> usize {
        self.store.spill(usize::MAX).unwrap()
    }

    #[track_caller]
    pub fn check(&self, stored: &Spillable, expected: &RecordBatch) {
        assert_batch(&self.get(stored).to_host(&self.ctx).unwrap(), expected);
    }
}

#[track_caller]
fn assert_batch(found: &RecordBatch, expected: &RecordBatch) {
    assert_eq!((found.schema(), found.num_rows()), (expected.schema(), expected.num_rows()));
    found.columns().iter().zip(expected.columns()).for_each(|(found, expected)| assert_same(found, expected));
}

/// One column of this size, whose values depend on the seed.
pub fn numbers(seed: usize, bytes: usize) -> RecordBatch {
    let values = UInt64Array::from_iter_values((0..bytes / 8).map(|row| (seed << 32 | row) as u64));
    RecordBatch::try_from_iter([("n", Arc::new(values) as ArrayRef)]).unwrap()
}

pub fn tiers(stored: &[Spillable]) -> Vec<Tier> {
    stored.iter().map(|stored| stored.tier().unwrap()).collect()
}

fn every_type_comes_back_from_each_tier(device: &Device) {
    for (host_limit, tier) in [(64 * MIB, Tier::Host), (0, Tier::File)] {
        let (fixture, mut generator) =
            (Fixture::new(device, 64 * MIB, host_limit), Generator::new(3).null_share(0.3));
        let batch = generator.batch(&schema_of(data_types()), 80);
        for (offset, len) in [(0, 80), (16, 0), (8, 1), (24, 41), (3, 70), (72, 8)] {
            let stored = fixture.store.put(fixture.upload(&batch).slice(offset, len).unwrap()).unwrap();
            fixture.check(&stored, &batch.slice(offset, len));
            // The second round stores what came back.
            let mut last = stored;
            for _ in 0..2 {
                fixture.spill_all();
                assert_eq!(fixture.pool.report().live_bytes, 0);
                assert!(len == 0 || last.tier().unwrap() == tier);
                fixture.check(&last, &batch.slice(offset, len));
                last = fixture.store.put(fixture.get(&last)).unwrap();
            }
        }
        let options = RecordBatchOptions::new().with_row_count(Some(5));
        let no_columns = RecordBatch::try_new_with_options(schema_of(vec![]), vec![], &options).unwrap();
        for empty in [no_columns, RecordBatch::new_empty(batch.schema())] {
            let stored = fixture.put(&empty);
            fixture.spill_all();
            fixture.check(&stored, &empty);
        }
        let report = fixture.store.report().unwrap();
        assert_eq!((report.device_bytes, report.host_bytes, report.file_reserved_bytes), (0, 0, 0));
    }
}

fn the_least_recently_used_go_to_the_host_and_then_to_the_file(device: &Device) {
    use Tier::{Device as D, File as F, Host as H};
    let fixture = Fixture::new(device, 4 * MIB, 2 * MIB);
    let mut stored: Vec<_> = (0..4).map(|seed| fixture.put(&numbers(seed, MIB))).collect();
    assert_eq!(tiers(&stored), [D; 4]);
    fixture.get(&stored[0]);
    stored.extend((4..7).map(|seed| fixture.put(&numbers(seed, MIB))));
    assert_eq!(tiers(&stored), [D, F, H, H, D, D, D]);
    assert_eq!(
        fixture.store.report().unwrap().to_string(),
        "4 MiB in 4 batches on the device, 2 MiB in 2 batches on the host, 1 MiB in 1 batch in the file"
    );
    stored.iter().enumerate().for_each(|(seed, stored)| fixture.check(stored, &numbers(seed, MIB)));
    assert_eq!(tiers(&stored)[3..], [D; 4]);
}

fn a_batch_that_is_held_or_leased_stays(device: &Device) {
    let fixture = Fixture::new(device, 4 * MIB, 64 * MIB);
    let kept = fixture.upload(&numbers(0, MIB));
    let mut stored = vec![fixture.store.put(kept.clone()).unwrap()];
    stored.extend((1..4).map(|seed| fixture.put(&numbers(seed, MIB))));
    let slice = fixture.get(&stored[1]).slice(5, 1).unwrap();
    let lease = Lease::new(&fixture.get(&stored[2]).columns()[0].buffers()[0]);
    assert_fails(BufferMut::zeroed(2 * MIB, &fixture.ctx, &fixture.pool), ErrorKind::OutOfMemory, "2 MiB");
    assert_eq!(tiers(&stored), [Tier::Device, Tier::Device, Tier::Device, Tier::Host]);
    drop((kept, slice, lease));
    BufferMut::zeroed(4 * MIB, &fixture.ctx, &fixture.pool).unwrap();
    assert_eq!(tiers(&stored), [Tier::Host; 4]);
}

fn slices_of_one_batch_cost_their_own_rows(device: &Device) {
    let fixture = Fixture::new(device, 16 * MIB, 64 * MIB);
    let words = StringArray::from_iter_values((0..100_000).map(|row| format!("{row:020}")));
    let views = Arc::new(StringViewArray::from(&words)) as ArrayRef;
    let batch = RecordBatch::try_from_iter([("a", Arc::new(words) as ArrayRef), ("b", views)]).unwrap();
    let (whole, starts) = (fixture.upload(&batch), [0, 333, 99_000]);
    let stored = starts.map(|start| fixture.store.put(whole.slice(start, 1000).unwrap()).unwrap());
    assert_eq!(fixture.spill_all(), 0);
    drop(whole);
    // No slice frees anything until the last has gone.
    assert!(fixture.store.spill(1).unwrap() >= 100_000 * (24 + 36));
    let (rows, bytes) = (3 * 1000 * (24 + 36), fixture.store.report().unwrap().host_bytes);
    assert!((rows..rows + 3000).contains(&bytes), "{bytes}");
    starts.iter().zip(&stored).for_each(|(&start, stored)| fixture.check(stored, &batch.slice(start, 1000)));
}

fn a_shared_dictionary_is_spilled_once_and_comes_back_shared(device: &Device) {
    let fixture = Fixture::new(device, 16 * MIB, 64 * MIB);
    let values = numbers(0, MIB).column(0).clone();
    let batch = |seed| {
        let column = DictionaryArray::new(Int32Array::from_iter_values(seed..seed + 100), values.clone());
        RecordBatch::try_from_iter([("d", Arc::new(column) as ArrayRef)]).unwrap()
    };
    let batches: Vec<_> = (0..30).map(batch).collect();
    let uploaded = DeviceRecordBatch::from_host_many(&batches, &fixture.ctx, &fixture.pool).unwrap();
    let stored: Vec<_> = uploaded.into_iter().map(|batch| fixture.store.put(batch).unwrap()).collect();
    fixture.spill_all();
    assert_eq!(
        (fixture.store.report().unwrap().host_bytes, fixture.pool.report().live_bytes),
        (MIB + 30 * 400, 0)
    );
    let [first, last] = [0, 29].map(|index| fixture.get(&stored[index]));
    assert_eq!(
        Location::of(&first.columns()[0].children()[0]),
        Location::of(&last.columns()[0].children()[0])
    );
    // Holding one batch holds the dictionary, but not the other batches.
    drop(last);
    fixture.spill_all();
    assert_eq!((stored[0].tier().unwrap(), stored[29].tier().unwrap()), (Tier::Device, Tier::Host));
    stored.iter().zip(&batches).for_each(|(stored, batch)| fixture.check(stored, batch));
}

fn a_pool_with_no_room_at_all_can_spill(device: &Device) {
    let fixture = Fixture::new(device, 2 * MIB, 0);
    let batch = Generator::new(4).batch(&schema_of(data_types()), 50);
    let stored = fixture.store.put(fixture.upload(&batch).slice(3, 40).unwrap()).unwrap();
    let mut filler = Vec::new();
    while fixture.pool.report().live_bytes < 2 * MIB {
        filler.push(BufferMut::zeroed(256, &fixture.ctx, &fixture.pool).unwrap());
    }
    assert_eq!(stored.tier().unwrap(), Tier::Device);
    filler.push(BufferMut::zeroed(256, &fixture.ctx, &fixture.pool).unwrap());
    assert_eq!(stored.tier().unwrap(), Tier::File);
    drop(filler);
    fixture.check(&stored, &batch.slice(3, 40));
}

fn a_reservation_spills_and_takes_a_batch_of_its_own(device: &Device) {
    let fixture = Fixture::new(device, 4 * MIB, 64 * MIB);
    let stored: Vec<_> = (0..4).map(|seed| fixture.put(&numbers(seed, MIB))).collect();
    let reservation = fixture.pool.reserve(2 * MIB, Some(Duration::ZERO)).unwrap();
    assert_eq!(tiers(&stored), [Tier::Host, Tier::Host, Tier::Device, Tier::Device]);
    let own = stored[0].get(&fixture.ctx, &reservation).unwrap();
    assert_eq!((reservation.report().live_bytes, stored[0].tier().unwrap()), (MIB, Tier::Host));
    // A result that outlives its reservation can be stored and spilled like any other.
    let result = fixture.store.put(own).unwrap();
    drop(reservation);
    drop(fixture.pool.reserve(4 * MIB, Some(Duration::ZERO)).unwrap());
    fixture.check(&result, &numbers(0, MIB));
}

fn batches_of_several_pages_and_many_columns_come_back(device: &Device) {
    let column = |seed, bytes| (format!("c{seed}"), numbers(seed, bytes).column(0).clone());
    let tall = RecordBatch::try_from_iter((0..2).map(|seed| column(seed, 9 * MIB + 8))).unwrap();
    let wide = RecordBatch::try_from_iter((0..150).map(|seed| column(seed, 70_008))).unwrap();
    // The wide batch fits on the host, and then gives way to the file.
    let fixture = Fixture::new(device, 64 * MIB, 20 * MIB);
    let stored = [
        fixture.put(&wide),
        fixture.put(&tall),
        fixture.store.put(fixture.upload(&wide).project(&[7, 3, 7]).unwrap()).unwrap(),
    ];
    fixture.spill_all();
    assert_eq!(tiers(&stored), [Tier::File, Tier::Host, Tier::Host]);
    assert!(
        fixture.store.report().unwrap().host_bytes < 18 * MIB + 3 * 70_008,
        "a repeated column is stored once"
    );
    for (stored, batch) in stored.iter().zip([wide.clone(), tall, wide.project(&[7, 3, 7]).unwrap()]) {
        assert!(fixture.get(stored).to_host(&fixture.ctx).unwrap() == batch);
    }
}

fn a_store_with_nowhere_to_spill_says_what_to_do(device: &Device) {
    let mut fixture = Fixture::new(device, 2 * MIB, 0);
    fixture.store = SpillStore::builder(&fixture.pool).host_limit(MIB).build().unwrap();
    let mut stored: Vec<_> = (0..3).map(|seed| fixture.put(&numbers(seed, MIB))).collect();
    let advice =
        "host limit of 1 MiB, of which batches take 1 MiB: raise the limit, or give the store a folder";
    assert_fails(BufferMut::zeroed(MIB, &fixture.ctx, &fixture.pool), ErrorKind::OutOfMemory, advice);
    assert_fails(stored[0].get(&fixture.ctx, &fixture.pool), ErrorKind::OutOfMemory, advice);
    assert_fails(fixture.store.spill(1), ErrorKind::OutOfMemory, advice);
    stored.pop();
    stored.iter().enumerate().for_each(|(seed, stored)| fixture.check(stored, &numbers(seed, MIB)));
    // The copy that the first batch left on the host gives way to one that is needed.
    let _held = fixture.get(&stored[0]);
    assert_eq!(fixture.spill_all(), MIB);
    let missing = fixture.folder.path().join("missing");
    assert_fails(
        SpillStore::builder(&fixture.pool).folder(&missing).build(),
        ErrorKind::Io,
        missing.to_str().unwrap(),
    );
}

fn host_memory_is_reused_until_it_is_trimmed(device: &Device) {
    let fixture = Fixture::new(device, 16 * MIB, 3 * MIB);
    let reserved = || fixture.store.report().unwrap().host_reserved_bytes;
    for (seed, (bytes, held)) in
        [(MIB, MIB), (MIB, MIB), (MIB - 800, MIB), (3 * MIB, 3 * MIB), (8, 8)].into_iter().enumerate()
    {
        let stored = fixture.put(&numbers(seed, bytes));
        fixture.spill_all();
        fixture.check(&stored, &numbers(seed, bytes));
        drop(stored);
        assert_eq!(reserved(), held);
    }
    assert_eq!((fixture.store.trim().unwrap(), reserved()), (8, 0));
}

/// A batch of zeros that is written only when the stall is dropped, on a stream of its own.
fn written_late(fixture: &Fixture) -> (Spillable, Stall, RecordBatch) {
    let writer = ExecContext::new(fixture.ctx.device()).unwrap();
    let mut memory = BufferMut::zeroed(MIB, &writer, &fixture.pool).unwrap();
    memory.fill(1, &writer).unwrap();
    let stall = Stall::new(writer.stream()).unwrap();
    memory.fill(0, &writer).unwrap();
    let column = DeviceArray::try_new(DataType::UInt8, MIB, None, [memory.freeze()], []).unwrap();
    let schema = schema_of(vec![DataType::UInt8]);
    let stored =
        fixture.store.put(DeviceRecordBatch::try_new(schema.clone(), vec![column]).unwrap()).unwrap();
    (stored, stall, RecordBatch::try_new(schema, vec![Arc::new(UInt8Array::from(vec![0; MIB]))]).unwrap())
}

/// Runs a spill that has to wait for the stall, and ends the stall once a wrong spill would have had time to finish.
fn spill_across(fixture: &Fixture, stall: Stall) {
    thread::scope(|scope| {
        let spiller = scope.spawn(|| fixture.store.spill(1).unwrap());
        thread::sleep(Duration::from_millis(50));
        drop(stall);
        assert_eq!(spiller.join().unwrap(), MIB);
    });
}

fn a_spill_waits_for_the_writer_and_a_page_for_its_reader(device: &Device) {
    let fixture = Fixture::new(device, 16 * MIB, MIB);
    let (stored, stall, zeros) = written_late(&fixture);
    spill_across(&fixture, stall);

    // The only page is reused for another batch while the copy from it is still queued.
    let (other, reader) = (fixture.put(&numbers(1, MIB)), ExecContext::new(device).unwrap());
    let stall = Stall::new(reader.stream()).unwrap();
    let back = stored.get(&reader, &fixture.pool).unwrap();
    spill_across(&fixture, stall);
    assert!(back.to_host(&fixture.ctx).unwrap() == zeros);
    assert_eq!(other.tier().unwrap(), Tier::Host);
    fixture.check(&other, &numbers(1, MIB));
}

fn a_spill_that_waits_holds_up_no_other_batch(device: &Device) {
    let fixture = Fixture::new(device, 16 * MIB, 16 * MIB);
    let other = fixture.put(&numbers(1, MIB));
    fixture.spill_all();
    fixture.check(&other, &numbers(1, MIB));
    fixture.spill_all();
    let (late, stall, zeros) = written_late(&fixture);
    thread::scope(|scope| {
        let spiller = scope.spawn(|| fixture.store.spill(1).unwrap());
        thread::sleep(Duration::from_millis(50));
        let back = fixture.get(&other);
        assert!(back.to_host(&fixture.ctx).unwrap() == numbers(1, MIB));
        // A batch that is asked for while it is being spilled stays.
        let held = fixture.get(&late);
        assert!(!spiller.is_finished());
        drop(stall);
        assert_eq!((spiller.join().unwrap(), late.tier().unwrap()), (0, Tier::Device));
        assert!(held.to_host(&fixture.ctx).unwrap() == zeros);
    });
}

fn getting_keeps_the_resource_contract(device: &Device) {
    for host_limit in [64 * MIB, 0] {
        let fixture = Fixture::new(device, 64 * MIB, host_limit);
        let batch = Generator::new(5).batch(&schema_of(data_types()), 40);
        let stored = fixture.store.put(fixture.upload(&batch).slice(3, 30).unwrap()).unwrap();
        assert_eq!(assert_resource_contract(device, |ctx, out| stored.get(ctx, out)).allocations, 0);
        fixture.spill_all();
        assert!(assert_resource_contract(device, |ctx, out| stored.get(ctx, out)).out.peak_bytes > 0);
        assert_resource_contract(device, |ctx, out| stored.get_columns(&[9, 2, 9], ctx, out));
        assert_eq!(fixture.pool.report().live_bytes, 0);
        fixture.check(&stored, &batch.slice(3, 30));
    }
}

fn only_the_columns_that_are_asked_for_come_back(device: &Device) {
    let fixture = Fixture::new(device, 64 * MIB, 0);
    let columns = (0..4).map(|seed| (format!("c{seed}"), numbers(seed, MIB).column(0).clone()));
    let batch = RecordBatch::try_from_iter(columns).unwrap();
    let stored = fixture.put(&batch);
    fixture.spill_all();
    let some = stored.get_columns(&[3, 1], &fixture.ctx, &fixture.pool).unwrap();
    assert_eq!((fixture.pool.report().live_bytes, stored.tier().unwrap()), (2 * MIB, Tier::File));
    assert!(some.to_host(&fixture.ctx).unwrap() == batch.project(&[3, 1]).unwrap());
    assert_fails(
        stored.get_columns(&[4], &fixture.ctx, &fixture.pool),
        ErrorKind::InvalidArgument,
        "index 4",
    );
}

fn a_malformed_batch_is_spilled_as_it_is(device: &Device) {
    let fixture = Fixture::new(device, 4 * MIB, MIB);
    let offsets: Vec<_> = [0_i32, 1, 900, 2].into_iter().flat_map(i32::to_le_bytes).collect();
    let buffers =
        [&offsets[..], b"ab"].map(|bytes| Buffer::from_host(bytes, &fixture.ctx, &fixture.pool).unwrap());
    let column = DeviceArray::try_new(DataType::Utf8, 3, None, buffers, []).unwrap().slice(1, 1).unwrap();
    let stored = fixture
        .store
        .put(DeviceRecordBatch::try_new(schema_of(vec![DataType::Utf8]), vec![column]).unwrap())
        .unwrap();
    assert_eq!(fixture.spill_all(), 18);
    assert_fails(fixture.get(&stored).to_host(&fixture.ctx), ErrorKind::InvalidData, "900");
}

fn another_device_is_refused(device: &Device) {
    let (fixture, host) = (Fixture::new(device, 4 * MIB, MIB), Fixture::new(&Device::host(), 4 * MIB, MIB));
    assert_fails(fixture.store.put(host.upload(&numbers(0, 80))), ErrorKind::DeviceMismatch, "batch");
    let stored = fixture.put(&numbers(0, 80));
    assert_fails(stored.get(&host.ctx, &fixture.pool), ErrorKind::DeviceMismatch, "context");
    assert_fails(stored.get(&fixture.ctx, &host.pool), ErrorKind::DeviceMismatch, "resource");
}

fn more_threads_spill_at_once_than_the_host_has_pages_for(device: &Device) {
    const THREADS: usize = 16;
    const SIZE: usize = MIB / 4;
    // Each thread holds one batch at most, which together is half of the pool. The host has room for two.
    let (fixture, start) = (Fixture::new(device, 2 * THREADS * SIZE, 2 * SIZE), Barrier::new(THREADS));
    let batches: Vec<_> = (0..4 * THREADS).map(|seed| numbers(seed, SIZE)).collect();
    let common: Vec<_> = batches.iter().map(|batch| fixture.put(batch)).collect();
    let work = |thread: usize| {
        let (ctx, mut random) = (ExecContext::new(device).unwrap(), SmallRng::seed_from_u64(thread as u64));
        start.wait();
        for _ in 0..12 {
            let (own, other) = (random.random_range(..batches.len()), random.random_range(..batches.len()));
            let stored = fixture
                .store
                .put(DeviceRecordBatch::from_host(&batches[own], &ctx, &fixture.pool).unwrap())
                .unwrap();
            assert!(common[other].get(&ctx, &fixture.pool).unwrap().to_host(&ctx).unwrap() == batches[other]);
            fixture.store.spill(SIZE * random.random_range(0..3)).unwrap();
            assert!(stored.get(&ctx, &fixture.pool).unwrap().to_host(&ctx).unwrap() == batches[own]);
            assert!(fixture.store.report().unwrap().host_reserved_bytes <= 2 * SIZE);
        }
    };
    thread::scope(|scope| (0..THREADS).for_each(|thread| _ = scope.spawn(move || work(thread))));
    drop(common);
    assert_eq!(
        (fixture.pool.report().live_bytes, fixture.store.report().unwrap().file_reserved_bytes),
        (0, 0)
    );
}

fn any_order_of_calls_agrees_with_copies_on_the_host(device: &Device) {
    let types = data_types();
    for seed in 0..4 {
        let (mut random, mut generator) =
            (SmallRng::seed_from_u64(seed), Generator::new(seed).null_share(0.2));
        let (fixture, second) =
            (Fixture::new(device, 2 * MIB, 20_000 * seed as usize), ExecContext::new(device).unwrap());
        let (mut model, mut held) = (Vec::<(Spillable, RecordBatch)>::new(), Vec::new());
        for _ in 0..250 {
            let (ctx, pick) = (
                [&fixture.ctx, &second][random.random_range(0..2)],
                random.random_range(..model.len().max(1)),
            );
            match (random.random_range(0..10), model.get(pick).cloned()) {
                (0..2, _) | (_, None) => {
                    let chosen = (0..random.random_range(1..5))
                        .map(|_| types[random.random_range(..types.len())].clone());
                    let batch = generator.batch(&schema_of(chosen.collect()), random.random_range(0..100));
                    let there = DeviceRecordBatch::from_host(&batch, ctx, &fixture.pool).unwrap();
                    model.push((fixture.store.put(there).unwrap(), batch));
                }
                (2, Some((stored, batch))) => {
                    let start = random.random_range(..=batch.num_rows());
                    let len = random.random_range(..=batch.num_rows() - start);
                    let slice = stored.get(ctx, &fixture.pool).unwrap().slice(start, len).unwrap();
                    model.push((fixture.store.put(slice).unwrap(), batch.slice(start, len)));
                }
                (3, _) => drop(model.swap_remove(pick)),
                (4, _) => _ = fixture.store.spill(random.random_range(0..50_000)).unwrap(),
                (5, Some((stored, batch))) => held.push((stored.get(ctx, &fixture.pool).unwrap(), batch)),
                (6, _) => held
                    .drain(..)
                    .for_each(|(there, batch)| assert_batch(&there.to_host(ctx).unwrap(), &batch)),
                (7, Some((stored, batch))) => {
                    let column = [random.random_range(..batch.num_columns())];
                    let there = stored.get_columns(&column, ctx, ctx.temp()).unwrap();
                    assert_batch(&there.to_host(ctx).unwrap(), &batch.project(&column).unwrap());
                }
                (_, Some((stored, batch))) => fixture.check(&stored, &batch),
            }
            let report = fixture.store.report().unwrap();
            assert_eq!(report.device_batches + report.host_batches + report.file_batches, model.len());
            assert!(
                report.host_bytes <= report.host_reserved_bytes
                    && report.host_reserved_bytes <= fixture.store.host_limit()
            );
        }
        drop(held);
        fixture.spill_all();
        assert_eq!(fixture.pool.report().live_bytes, 0, "seed {seed}");
        model.drain(..).for_each(|(stored, batch)| fixture.check(&stored, &batch));
        assert_eq!(
            (fixture.pool.report().live_bytes, fixture.store.report().unwrap().file_reserved_bytes),
            (0, 0)
        );
    }
}
