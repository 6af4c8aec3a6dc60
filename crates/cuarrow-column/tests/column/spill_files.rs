//! The spill store's file: a full disk, damage, a killed process and a forked one.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process;

use cuarrow_column::{SpillStore, Tier};
use cuarrow_harness::Peer;
use cuarrow_memory::BufferMut;

use crate::spill::{Fixture, MIB, numbers, tiers};
use crate::support::*;

device_tests![
    a_full_disk_leaves_each_batch_where_it_was,
    damage_is_an_error_that_names_the_file,
    a_killed_process_leaves_no_file_and_nobody_else_could_read_it,
    thousands_of_batches_take_one_descriptor_and_level_space,
    a_forked_child_cannot_use_the_store_or_harm_the_file: host,
];

/// The descriptors that a process has of files in this folder.
fn open_in(folder: &Path, process_id: u32) -> Vec<PathBuf> {
    let (folder, all) =
        (folder.canonicalize().unwrap(), fs::read_dir(format!("/proc/{process_id}/fd")).unwrap());
    let is_inside = |link: &PathBuf| fs::read_link(link).is_ok_and(|target| target.starts_with(&folder));
    all.map(|entry| entry.unwrap().path()).filter(is_inside).collect()
}

/// The path of the store's descriptor, and its file opened again.
fn file_of(fixture: &Fixture) -> (String, File) {
    let [path] = &open_in(fixture.folder.path(), process::id())[..] else { panic!("the store has one file") };
    (path.display().to_string(), File::options().read(true).write(true).open(path).unwrap())
}

/// Makes the store's descriptor refer to `file`.
fn redirect(path: &str, file: &File) {
    let descriptor: RawFd = path.rsplit('/').next().unwrap().parse().unwrap();
    // SAFETY: both descriptors are open, and the store's stays open.
    assert_eq!(unsafe { libc::dup3(file.as_raw_fd(), descriptor, libc::O_CLOEXEC) }, descriptor);
}

fn a_full_disk_leaves_each_batch_where_it_was(device: &Device) {
    let fixture = Fixture::new(device, 2 * MIB, MIB);
    let stored: Vec<_> = (0..3).map(|seed| fixture.put(&numbers(seed, MIB))).collect();
    let (path, file) = file_of(&fixture);
    redirect(&path, &File::options().write(true).open("/dev/full").unwrap());

    let error = fixture.store.spill(1).unwrap_err();
    assert_eq!((error.kind(), error.os_error()), (ErrorKind::Io, Some(libc::ENOSPC)));
    assert_fails(BufferMut::zeroed(MIB, &fixture.ctx, &fixture.pool), ErrorKind::OutOfMemory, &path);
    assert_fails(
        stored[0].get(&fixture.ctx, &fixture.pool),
        ErrorKind::OutOfMemory,
        fixture.folder.path().to_str().unwrap(),
    );
    assert_eq!(tiers(&stored), [Tier::Host, Tier::Device, Tier::Device]);
    assert_eq!(fixture.store.report().unwrap().file_reserved_bytes, 0);

    redirect(&path, &file);
    stored.iter().enumerate().for_each(|(seed, stored)| fixture.check(stored, &numbers(seed, MIB)));
}

fn damage_is_an_error_that_names_the_file(device: &Device) {
    let fixture = Fixture::new(device, 16 * MIB, 0);
    let stored: Vec<_> = (0..3).map(|seed| fixture.put(&numbers(seed, MIB))).collect();
    fixture.spill_all();
    let (path, file) = file_of(&fixture);
    file.write_all_at(&[0xff], MIB as u64 - 1).unwrap();
    file.set_len(3 * MIB as u64 - 1).unwrap();
    for _ in 0..2 {
        assert_fails(stored[0].get(&fixture.ctx, &fixture.pool), ErrorKind::InvalidData, &path);
        assert_fails(stored[2].get(&fixture.ctx, &fixture.pool), ErrorKind::Io, &path);
    }
    assert_eq!(fixture.pool.report().live_bytes, 0);
    fixture.check(&stored[1], &numbers(1, MIB));
}

fn a_killed_process_leaves_no_file_and_nobody_else_could_read_it(device: &Device) {
    let folder = tempfile::tempdir().unwrap();
    let mut peer = Peer::spawn(device, |device, control| {
        // SAFETY: the call cannot fail, and touches no memory.
        unsafe { libc::umask(0) };
        let (ctx, pool) = (ExecContext::new(device).unwrap(), Pool::new(device).unwrap());
        let store = SpillStore::builder(&pool).host_limit(0).folder(control.hear()).build().unwrap();
        let _stored =
            store.put(DeviceRecordBatch::from_host(&numbers(0, MIB), &ctx, &pool).unwrap()).unwrap();
        control.say(store.spill(1).unwrap());
        control.hear();
    });
    peer.say(folder.path().display());
    peer.expect(&MIB.to_string());
    let file = fs::metadata(&open_in(folder.path(), peer.id())[0]).unwrap();
    assert_eq!((file.len(), file.mode() & 0o777), (MIB as u64, 0o600));
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    peer.kill();
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

fn thousands_of_batches_take_one_descriptor_and_level_space(device: &Device) {
    let fixture = Fixture::new(device, 2 * MIB, 0);
    let batch = |seed: usize| numbers(seed, 8 + seed * 4568 % 10_000);
    let mut stored: Vec<_> = (0..3000).map(|seed| (seed, fixture.put(&batch(seed)))).collect();
    fixture.spill_all();
    let (_, file) = file_of(&fixture);
    let first_len = file.metadata().unwrap().len();
    for seed in 3000..9000 {
        stored[seed * 7 % 3000] = (seed, fixture.put(&batch(seed)));
    }
    fixture.spill_all();
    assert!(file.metadata().unwrap().len() < first_len * 5 / 4);
    assert_eq!(open_in(fixture.folder.path(), process::id()).len(), 2, "the store's, and this test's");
    stored.iter().step_by(10).for_each(|(seed, stored)| fixture.check(stored, &batch(*seed)));
    drop(stored);
    assert_eq!(fixture.store.report().unwrap().file_reserved_bytes, 0);
}

fn a_forked_child_cannot_use_the_store_or_harm_the_file(device: &Device) {
    let Fixture { ctx, pool, store, folder: _folder } = Fixture::new(device, 4 * MIB, 0);
    let stored = store.put(DeviceRecordBatch::from_host(&numbers(1, MIB), &ctx, &pool).unwrap()).unwrap();
    store.spill(1).unwrap();
    // SAFETY: the child only makes errors and drops handles, and leaves without running the parent's destructors.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let errors =
            [stored.get(&ctx, &pool).err(), stored.tier().err(), store.spill(1).err(), store.report().err()];
        let are_refused =
            errors.into_iter().all(|error| error.is_some_and(|error| error.kind() == ErrorKind::Forked));
        drop((stored, store));
        // SAFETY: as above.
        unsafe { libc::_exit(i32::from(!are_refused)) };
    }
    let mut status = -1;
    // SAFETY: the child is ours, and `status` can be written.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
    assert!(stored.get(&ctx, &pool).unwrap().to_host(&ctx).unwrap() == numbers(1, MIB));
}
