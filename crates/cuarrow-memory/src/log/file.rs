//! Opening a log's file without destroying another process's log.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;

/// Opens a file as an empty log. Fails with `WouldBlock` if a running process is logging to it.
pub(crate) fn replace(path: &Path) -> io::Result<File> {
    let file = lock(path)?;
    if file.metadata()?.is_file() {
        file.set_len(0)?;
    }
    Ok(file)
}

/// Opens a log at a path that other processes may have been given too, without destroying any of their logs.
///
/// If a running process has the file, this log is `PATH.PID`. A finished log is first renamed to `PATH.1`, or
/// to the next number that is free.
pub(crate) fn create_without_overwriting(path: &Path) -> io::Result<File> {
    // A link to a file is followed, so that the link itself is never renamed.
    let path = &fs::canonicalize(path).ok().filter(|_| !is_descriptor(path)).unwrap_or_else(|| path.into());
    loop {
        let file = match lock(path) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                return create_without_overwriting(&numbered(path, std::process::id()));
            }
            locked => locked?,
        };
        match fs::symlink_metadata(path) {
            // Another process renamed the file between our opening and locking it.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Ok(found) if found.is_file() && found.ino() != file.metadata()?.ino() => {}
            Ok(found) if found.is_file() && found.len() > 0 => {
                let free = (1..)
                    .map(|number| numbered(path, number))
                    .find(|name| fs::symlink_metadata(name).is_err());
                free.map_or(Ok(()), |name| fs::rename(path, name))?;
            }
            // It is empty, or it is a pipe or a descriptor.
            found => return found.map(|_| file),
        }
    }
}

/// Opens the file and locks it, until it is closed or the process ends. If the file system has no locks, the
/// file is only opened.
fn lock(path: &Path) -> io::Result<File> {
    let file = OpenOptions::new().append(true).create(true).open(path)?;
    let is_ours_to_lock = file.metadata()?.is_file() && !is_descriptor(path);
    if is_ours_to_lock && flock(&file, FlockOperation::NonBlockingLockExclusive) == Err(Errno::WOULDBLOCK) {
        return Err(io::Error::new(io::ErrorKind::WouldBlock, "another log is being written to it"));
    }
    Ok(file)
}

/// Whether `path` names an open descriptor, such as /dev/stderr. Processes share those on purpose.
fn is_descriptor(path: &Path) -> bool {
    ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"].iter().any(|prefix| path.starts_with(prefix))
}

fn numbered(path: &Path, number: u32) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(format!(".{number}"));
    name.into()
}
