//! When memory goes back to the sender, and when it must not.

use std::alloc::Layout;
use std::net::Shutdown;
use std::sync::atomic::{AtomicBool, Ordering};

use cuarrow_memory::{Allocation, MemoryResource, Stream};

use crate::support::*;

device_tests![
    a_held_batch_survives_whatever_becomes_of_the_sender,
    one_slice_keeps_one_column_after_the_receiver_is_dropped,
    collecting_ten_windows_does_not_deadlock,
    running_out_of_memory_gives_the_leased_bytes,
    a_lease_lasts_until_the_receivers_streams_have_finished,
    a_buffer_leased_twice_counts_once_and_returns_with_the_last,
    a_receiver_that_reads_nothing_returns_everything,
    new_bytes_arrive_from_an_address_that_was_trimmed,
    a_retired_chunk_counts_until_a_stopped_receiver_unmaps_it,
    an_idle_pool_loses_no_room_to_a_stopped_receiver,
    a_full_pool_moves_chunks_that_the_receiver_has_mapped,
    drops_do_not_block_while_the_sender_is_stopped,
    a_broken_socket_keeps_only_the_chunks_under_leases,
    a_resource_that_panics_ends_no_other_lease,
];

fn a_held_batch_survives_whatever_becomes_of_the_sender(device: &Device) {
    let endings: [fn(Sender, UnixStream, &Producer); 3] = [
        |sender, _, _| sender.finish().unwrap(),
        |sender, _, _| drop(sender),
        |mut sender, socket, producer| {
            socket.shutdown(Shutdown::Both).unwrap();
            let error = (0..).find_map(|_| sender.send(&producer.batch(0, 0)).err()).unwrap();
            assert_fails::<()>(Err(error), ErrorKind::Disconnected, "receiver");
        },
    ];
    for end in endings {
        let producer = Producer::new(device);
        let mut reader = Peer::spawn(device, |_, test| {
            let held = next(&mut connect(test));
            test.say("holding");
            test.expect("overwritten");
            assert_batch(&held, 1);
            drop(held);
            test.expect("returned");
        });
        // The socket is accepted here, so that the test keeps a descriptor with which to break it.
        let path = producer.path.with_extension("raw");
        let listener = std::os::unix::net::UnixListener::bind(&path).unwrap();
        reader.say(path.display());
        let (socket, _) = listener.accept().unwrap();
        let mut sender =
            producer.reply(Request::from_socket(socket.try_clone().unwrap(), None).unwrap(), schema());
        sender.send(&producer.batch(1, MIB)).unwrap();
        reader.expect("holding");
        end(sender, socket, &producer);
        // Gives the channel's thread time to end the leases, which it must not do.
        thread::sleep(Duration::from_millis(100));
        producer.overwrite_free_memory();
        producer.await_live(COLUMNS * MIB);
        reader.say("overwritten");
        producer.await_empty();
        reader.say("returned");
        reader.join();
    }
}

fn one_slice_keeps_one_column_after_the_receiver_is_dropped(device: &Device) {
    let producer = Producer::new(device);
    let (mut reader, mut sender) = producer.serve(|_, test| {
        let slice = next(&mut connect(test)).columns()[1].slice(1001, 77).unwrap();
        test.say("holding");
        test.expect("overwritten");
        assert_column(&slice, 11);
        drop(slice);
        test.expect("returned");
    });
    sender.send(&producer.batch(10, MIB)).unwrap();
    reader.expect("holding");
    assert_fails(sender.send(&producer.batch(20, KIB)), ErrorKind::Disconnected, "it was dropped");
    producer.await_live(MIB);
    producer.overwrite_free_memory();
    reader.say("overwritten");
    producer.await_empty();
    reader.say("returned");
    reader.join();
}

fn collect_and_check(_: &Device, test: &mut Control) {
    let batches: Vec<_> = connect(test).map(Result::unwrap).collect();
    assert_eq!(batches.len().to_string(), test.hear());
    batches.iter().enumerate().for_each(|(index, batch)| assert_batch(batch, index as u8));
}

fn collecting_ten_windows_does_not_deadlock(device: &Device) {
    let producer = Producer::new(device);
    let (mut reader, mut sender) = producer.serve(collect_and_check);
    (0..160).for_each(|index| _ = sender.send(&producer.batch(index, KIB)).unwrap());
    sender.finish().unwrap();
    reader.say(160);
    reader.join();
    producer.await_empty();
}

fn running_out_of_memory_gives_the_leased_bytes(device: &Device) {
    let producer = Producer::with_limit(device, 6 * MIB);
    let (mut reader, mut sender) = producer.serve(collect_and_check);
    (0..32).for_each(|index| _ = sender.send(&producer.batch(index, 64 * KIB)).unwrap());
    let error = batch(0, 64 * KIB, &producer.ctx, &producer.pool).unwrap_err();
    assert_eq!(error.out_of_memory().unwrap().report.leased_bytes, 6 * MIB);
    assert!(error.to_string().contains("6 MiB leased to other processes"), "{error}");
    sender.finish().unwrap();
    reader.say(32);
    reader.join();
    producer.await_empty();
}

fn a_lease_lasts_until_the_receivers_streams_have_finished(device: &Device) {
    let producer = Producer::new(device);
    let (mut reader, mut sender) = producer.serve(|device, test| {
        let mut receiver = connect(test);
        let ctx = ExecContext::new(device).unwrap();
        let batch = next(&mut receiver);
        let _warm = BufferMut::zeroed(1, &ctx, ctx.temp());
        let stall = Stall::new(ctx.stream()).unwrap();
        let copy = batch.columns()[2].ensure_on(&ctx, ctx.temp()).unwrap();
        drop((batch, receiver));
        test.say("dropped");
        test.expect("overwritten");
        drop(stall);
        assert_column(&copy, 6);
        test.expect("returned");
    });
    sender.send(&producer.batch(4, MIB)).unwrap();
    reader.expect("dropped");
    producer.await_live(MIB);
    producer.overwrite_free_memory();
    reader.say("overwritten");
    producer.await_empty();
    reader.say("returned");
    reader.join();
}

fn a_buffer_leased_twice_counts_once_and_returns_with_the_last(device: &Device) {
    let producer = Producer::new(device);
    let batch = producer.batch(1, KIB);
    let [first, second] = [producer.loopback(), producer.loopback()].map(|(mut sender, mut receiver)| {
        sender.send(&batch).unwrap();
        next(&mut receiver)
    });
    drop((batch, first));
    thread::sleep(Duration::from_millis(50));
    producer.await_live(COLUMNS * KIB);
    producer.overwrite_free_memory();
    assert_batch(&second, 1);
    drop(second);
    producer.await_empty();
}

fn a_receiver_that_reads_nothing_returns_everything(device: &Device) {
    let producer = Producer::new(device);
    let (mut sender, receiver) = producer.loopback();
    (0..3).for_each(|index| _ = sender.send(&producer.batch(index, KIB)).unwrap());
    drop(receiver);
    producer.await_empty();
    assert_fails(sender.finish(), ErrorKind::Disconnected, "receiver");
}

fn check_each(_: &Device, test: &mut Control) {
    connect(test).enumerate().for_each(|(index, batch)| assert_batch(&batch.unwrap(), index as u8));
}

fn new_bytes_arrive_from_an_address_that_was_trimmed(device: &Device) {
    let producer = Producer::new(device);
    let (reader, mut sender) = producer.serve(check_each);
    let addresses = [0, 1, 2, 3].map(|index| {
        let batch = producer.batch(index, MIB);
        sender.send(&batch).unwrap();
        let address = batch.columns()[0].buffers()[0].address();
        drop(batch);
        producer.await_live(0);
        assert_eq!(producer.pool.trim().unwrap(), 4 * MIB);
        address
    });
    assert_eq!(addresses, [addresses[0]; 4]);
    sender.finish().unwrap();
    reader.join();
}

fn a_retired_chunk_counts_until_a_stopped_receiver_unmaps_it(device: &Device) {
    let producer = Producer::with_limit(device, 4 * MIB);
    let (reader, mut sender) = producer.serve(check_each);
    sender.send(&producer.batch(0, MIB)).unwrap();
    producer.await_live(0);
    reader.stop();
    producer.pool.trim().unwrap();
    assert_fails(batch(1, MIB, &producer.ctx, &producer.pool), ErrorKind::OutOfMemory, "yet to unmap 4 MiB");
    reader.resume();
    producer.await_empty();
    sender.send(&producer.batch(1, MIB)).unwrap();
    sender.finish().unwrap();
    reader.join();
}

fn an_idle_pool_loses_no_room_to_a_stopped_receiver(device: &Device) {
    let producer = Producer::with_limit(device, 4 * MIB);
    let (reader, mut sender) = producer.serve(check_each);
    sender.send(&producer.batch(0, MIB)).unwrap();
    producer.await_live(0);
    reader.stop();
    eventually("a chunk is given up", || producer.pool.report().largest_free_bytes == 2 * MIB);
    std::thread::sleep(std::time::Duration::from_millis(600));
    BufferMut::zeroed(4 * MIB, &producer.ctx, &producer.pool).unwrap();
    reader.resume();
    eventually("the rest is given up", || producer.pool.report().reserved_bytes == 0);
    sender.send(&producer.batch(1, MIB)).unwrap();
    sender.finish().unwrap();
    reader.join();
}

fn a_full_pool_moves_chunks_that_the_receiver_has_mapped(device: &Device) {
    let producer = Producer::with_limit(device, 8 * MIB);
    let (mut sender, mut receiver) = producer.loopback();
    sender.send(&producer.batch(1, 2 * MIB)).unwrap();
    let middle = next(&mut receiver).columns()[1].clone();
    producer.await_live(2 * MIB);
    // This fits only once the receiver has unmapped the chunk before the one that it holds.
    BufferMut::zeroed(6 * MIB, &producer.ctx, &producer.pool).unwrap();
    assert_column(&middle, 2);
}

fn drops_do_not_block_while_the_sender_is_stopped(device: &Device) {
    let mut writer = Peer::spawn(device, |device, test| {
        let producer = Producer::new(device);
        let mut sender = producer.reply(producer.invite(test), schema());
        let batch = producer.batch(1, 8);
        (0..100_000).for_each(|_| _ = sender.send(&batch).unwrap());
        drop(batch);
        test.expect("dropped");
        producer.await_empty();
    });
    let mut receiver = connect(&mut writer);
    let batches: Vec<_> = receiver.by_ref().take(100_000).map(Result::unwrap).collect();
    writer.stop();
    drop(batches);
    writer.resume();
    writer.say("dropped");
    writer.join();
}

fn a_broken_socket_keeps_only_the_chunks_under_leases(device: &Device) {
    let producer = Producer::new(device);
    let (ours, theirs) = UnixStream::pair().unwrap();
    let receiver = thread::spawn(|| Receiver::builder().over(theirs).unwrap());
    let mut sender = producer.reply(Request::from_socket(ours.try_clone().unwrap(), None).unwrap(), schema());
    let mut receiver = receiver.join().unwrap();
    sender.send(&producer.batch(1, 4 * MIB)).unwrap();
    let held = next(&mut receiver).columns()[0].clone();
    producer.await_live(4 * MIB);
    ours.shutdown(Shutdown::Both).unwrap();
    producer.pool.trim().unwrap();
    eventually("only the column's chunks are held", || producer.pool.report().reserved_bytes == 4 * MIB);
    producer.overwrite_free_memory();
    assert_column(&held, 1);
}

fn a_resource_that_panics_ends_no_other_lease(device: &Device) {
    #[derive(Debug)]
    struct PanicsOnce(Pool, AtomicBool);
    // SAFETY: every call is forwarded to the pool.
    unsafe impl MemoryResource for PanicsOnce {
        fn device(&self) -> &Device {
            self.0.device()
        }
        fn kind(&self) -> MemoryKind {
            self.0.kind()
        }
        fn allocate(&self, layout: Layout, stream: &Stream) -> Result<Allocation> {
            self.0.allocate(layout, stream)
        }
        unsafe fn deallocate(&self, allocation: Allocation, stream: &Stream) {
            // SAFETY: the caller's promise.
            unsafe { self.0.deallocate(allocation, stream) };
            if self.1.swap(false, Ordering::Relaxed) {
                std::panic::resume_unwind(Box::new(()));
            }
        }
    }
    let producer = Producer::new(device);
    let (mut sender, mut receiver) = producer.loopback();
    let out = Resource::new(PanicsOnce(producer.pool.clone(), AtomicBool::new(true)));
    sender.send(&batch(1, KIB, &producer.ctx, &out).unwrap()).unwrap();
    sender.finish().unwrap();
    let held = next(&mut receiver).columns()[2].clone();
    producer.await_live(KIB);
    producer.overwrite_free_memory();
    assert_column(&held, 3);
    drop((held, receiver));
    producer.await_empty();
}
