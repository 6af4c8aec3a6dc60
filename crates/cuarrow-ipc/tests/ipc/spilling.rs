//! A server whose tables are larger than its pool.

use cuarrow_column::SpillStore;

use crate::support::*;

device_tests![
    eight_readers_finish_eight_tables_that_are_each_larger_than_the_limit,
    a_read_holds_only_its_window_and_a_leased_batch_stays,
    columns_rows_and_shards_are_read_from_any_tier,
    a_read_waits_for_room_and_holds_up_no_other,
    a_reader_that_keeps_every_batch_is_told_why_it_cannot,
    a_client_puts_more_than_fits_and_a_failed_put_leaves_nothing,
    batches_that_came_back_are_cleared_when_their_table_goes,
];

const LIMIT: usize = 4 * MIB;
/// Sixteen batches fit in the pool.
const ROWS: usize = 85 * KIB;
const BATCH: usize = COLUMNS * ROWS;
const BATCHES: usize = 24;

struct SpillingServer {
    server: Server,
    store: SpillStore,
    ctx: ExecContext,
    pool: Pool,
    _folder: tempfile::TempDir,
}

impl SpillingServer {
    fn new(device: &Device, builder: ServerBuilder) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let pool = Pool::builder(device).limit(LIMIT).build().unwrap();
        let store = SpillStore::builder(&pool).host_limit(4 * BATCH).folder(folder.path()).build().unwrap();
        let ctx = ExecContext::new(device).unwrap();
        let server = builder.spill(&store).bind(folder.path().join("s"), &ctx, &pool).unwrap();
        Self { server, store, ctx, pool, _folder: folder }
    }

    /// Each batch's byte is `first` plus its position.
    fn put(&self, name: &str, first: u8) -> Ticket {
        let batches = (0..BATCHES as u8).map(|index| batch(first + index, ROWS, &self.ctx, &self.pool));
        self.server.put(name, schema(), batches).unwrap()
    }

    fn client(&self) -> Client {
        client_of(&self.server)
    }
}

fn eight_readers_finish_eight_tables_that_are_each_larger_than_the_limit(device: &Device) {
    let spilling = SpillingServer::new(device, Server::builder());
    let reader = |table: u8| {
        let mut peer = Peer::spawn(device, |_, control| {
            let (ticket, first): (Ticket, u8) =
                (control.hear().parse().unwrap(), control.hear().parse().unwrap());
            control.say("ready");
            control.expect("go");
            let mut count = 0;
            let mut _previous = None;
            for batch in ticket.read().timeout(TIMEOUT).open().unwrap() {
                assert_batch(batch.as_ref().unwrap(), first + count);
                count += 1;
                // As a loop in Python does, this keeps each batch until the next has come.
                _previous = Some(batch);
            }
            control.say(count);
        });
        peer.say(spilling.put(&table.to_string(), table * 30));
        peer.say(table * 30);
        peer
    };
    let mut readers: Vec<_> = (0..8).map(reader).collect();
    assert!(
        spilling
            .server
            .list()
            .unwrap()
            .iter()
            .all(|table| table.bytes == BATCHES * BATCH && table.bytes > LIMIT)
    );
    readers.iter_mut().for_each(|reader| reader.expect("ready"));
    readers.iter_mut().for_each(|reader| reader.say("go"));
    readers.iter_mut().for_each(|reader| reader.expect(&BATCHES.to_string()));
    readers.into_iter().for_each(Peer::join);
    (0..8).for_each(|table| spilling.server.remove(&table.to_string()).unwrap());
    eventually("everything is free", || {
        (spilling.pool.report().live_bytes, spilling.store.report().unwrap().file_reserved_bytes) == (0, 0)
    });
}

fn a_read_holds_only_its_window_and_a_leased_batch_stays(device: &Device) {
    let spilling = SpillingServer::new(device, Server::builder());
    spilling.put("t", 0);
    let table = spilling.client().list().unwrap().remove(0);
    let spill = spilling.client().status().unwrap().spill.unwrap();
    assert_eq!((table.batches, table.host_batches, table.file_batches), (BATCHES, 4, 4));
    assert_eq!(
        (spill, spill.device_batches, spill.file_bytes),
        (spilling.store.report().unwrap(), 16, 4 * BATCH)
    );

    let mut read = spilling.client().read("t").open().unwrap();
    let first = next(&mut read);
    eventually("the next batch has been sent", || spilling.pool.report().leased_bytes == 2 * BATCH);
    spilling.store.spill(usize::MAX).unwrap();
    assert_eq!(
        (spilling.pool.report().live_bytes, spilling.store.report().unwrap().device_batches),
        (2 * BATCH, 2)
    );
    (1..BATCHES as u8).for_each(|index| assert_batch(&next(&mut read), index));
    assert!(read.recv().unwrap().is_none());
    assert_batch(&first, 0);
}

fn columns_rows_and_shards_are_read_from_any_tier(device: &Device) {
    let spilling = SpillingServer::new(device, Server::builder());
    let ticket = spilling.put("t", 0);
    // One column of the table fits in the pool, though the table does not.
    spilling.store.spill(usize::MAX).unwrap();
    let column: Vec<_> = ticket.read().columns(["c2"]).open().unwrap().map(Result::unwrap).collect();
    assert_eq!((column.len(), spilling.pool.report().live_bytes), (BATCHES, BATCHES * ROWS));
    column.into_iter().zip(2..).for_each(|(batch, byte)| assert_column(&batch.columns()[0], byte));

    let some = ticket.read().rows(ROWS + 5..9 * ROWS + 7).shard(0, 4).open().unwrap().map(Result::unwrap);
    let lengths = some.zip([1, 5, 9]).map(|(batch, byte)| {
        assert_batch(&batch, byte);
        batch.num_rows()
    });
    assert_eq!(lengths.collect::<Vec<_>>(), [ROWS - 5, ROWS, 7]);
    let copies: Vec<_> = ticket.read().copy(true).open().unwrap().map(Result::unwrap).collect();
    assert_eq!(copies.len(), BATCHES);
    copies.iter().zip(0..).for_each(|(batch, byte)| assert_batch(batch, byte));
}

fn a_read_waits_for_room_and_holds_up_no_other(device: &Device) {
    let spilling = SpillingServer::new(device, Server::builder().spill_timeout(Duration::MAX));
    spilling.put("t", 0);
    let mut greedy = spilling.client().read("t").open().unwrap();
    let mut held = Vec::new();
    greedy.set_timeout(Some(Duration::from_millis(500)));
    eventually("the reader holds nearly all of the pool, and gets no more", || match greedy.recv() {
        Ok(batch) => {
            held.push(batch.unwrap());
            false
        }
        Err(error) => error.kind() == ErrorKind::TimedOut && held.len() >= 12,
    });
    assert!(held.len() <= 16);
    // The same connection is served what needs no room, and a read that is waiting can be dropped.
    assert_batch(&next(&mut spilling.client().read("t").rows(0..1).open().unwrap()), 0);
    drop(spilling.client().read("t").shard(BATCHES - 1, BATCHES).open().unwrap());
    eventually("the other reads have gone", || spilling.server.status().unwrap().readers.len() == 1);

    greedy.set_timeout(Some(TIMEOUT));
    let taken = held.drain(..).count() as u8;
    (taken..BATCHES as u8).for_each(|index| assert_batch(&next(&mut greedy), index));
}

fn a_reader_that_keeps_every_batch_is_told_why_it_cannot(device: &Device) {
    let spilling = SpillingServer::new(device, Server::builder().spill_timeout(Duration::from_millis(100)));
    spilling.put("t", 0);
    let all = spilling.client().read("t").open().unwrap().collect::<Result<Vec<_>>>();
    assert_fails(
        all,
        ErrorKind::Aborted,
        "Drop each batch after use, read copies, or raise the server's limit",
    );
    eventually("its leases have ended", || spilling.pool.report().leased_bytes == 0);
    assert_batch(&next(&mut spilling.client().read("t").shard(20, BATCHES).open().unwrap()), 20);
}

fn a_client_puts_more_than_fits_and_a_failed_put_leaves_nothing(device: &Device) {
    let spilling = SpillingServer::new(device, Server::builder().allow_changes());
    let ctx = ExecContext::new(device).unwrap();
    let batches = || (0..BATCHES as u8).map(|index| batch(index, ROWS, &ctx, ctx.temp()));
    let failure = Err(cuarrow_memory::Error::new(ErrorKind::Io, "the source failed"));
    assert_fails(
        spilling.client().put("t", schema(), batches().chain([failure]), &ctx, ctx.temp()),
        ErrorKind::Io,
        "source",
    );
    eventually("nothing is left", || {
        (spilling.pool.report().live_bytes, spilling.store.report().unwrap().file_reserved_bytes) == (0, 0)
    });
    let mut read = spilling.client().put("t", schema(), batches(), &ctx, ctx.temp()).unwrap().open().unwrap();
    (0..BATCHES as u8).for_each(|index| assert_batch(&next(&mut read), index));
}

fn batches_that_came_back_are_cleared_when_their_table_goes(device: &Device) {
    let spilling = SpillingServer::new(device, Server::builder());
    let public = batch(1, KIB, &spilling.ctx, &spilling.pool).unwrap();
    spilling.server.put("public", schema(), [public.clone()]).unwrap();
    spilling.server.put("secret", schema(), [batch(SECRET, ROWS, &spilling.ctx, &spilling.pool)]).unwrap();
    assert_eq!(spilling.store.spill(usize::MAX).unwrap(), BATCH);
    assert_batch(&next(&mut spilling.client().read("secret").open().unwrap()), SECRET);
    eventually("the read has gone", || {
        spilling.server.status().unwrap().readers.is_empty() && spilling.pool.report().leased_bytes == 0
    });
    spilling.server.remove("secret").unwrap();
    let _waited_for_the_clearing = next(&mut spilling.client().read("public").open().unwrap());
    assert!(!shows_secret(&public));
}
