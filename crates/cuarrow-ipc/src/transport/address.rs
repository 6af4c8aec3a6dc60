//! Binding a socket to a path, and connecting to a path.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::{SocketAddr, UnixListener};
use std::path::{self, Path, PathBuf};
use std::time::Duration;

use cuarrow_base::ForkGeneration;
use cuarrow_memory::{IoContext, Result};
use rustix::fs::{FlockOperation, Mode, OFlags, flock};
use rustix::io::Errno;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::{CloseOnFork, Deadline};

/// A socket address holds 108 bytes, including its terminator. Longer paths go through `/proc/self/fd`.
const MAX_ADDRESS_LEN: usize = 107;
/// The longest pause between attempts to connect to a listener that is not up yet.
const MAX_RETRY_PAUSE: Duration = Duration::from_millis(50);

/// A listening socket, whose path is removed on drop.
#[derive(Debug)]
pub(crate) struct BoundSocket {
    pub(crate) socket: CloseOnFork,
    path: PathBuf,
    /// `None` for an abstract socket, which has no file.
    file: Option<SocketFile>,
}

#[derive(Debug)]
struct SocketFile {
    lock: PathLock,
    /// Someone may remove the file, and another listener may then bind the path. That listener's file must not be
    /// removed.
    id: FileId,
}

/// Distinguishes the sockets that have been at one path over time.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum SocketId {
    File(FileId),
    Abstract(PathBuf),
}

impl SocketId {
    /// `None` if there is no file at the path.
    pub(crate) fn at(path: &Path) -> Option<Self> {
        match abstract_name(path) {
            Some(_) => Some(Self::Abstract(path.into())),
            None => fs::metadata(path).ok().map(|file| Self::File(id_of(&file))),
        }
    }
}

/// A path that starts with a zero byte names a socket in Linux's abstract namespace, which leaves no file behind.
fn abstract_name(path: &Path) -> Option<&[u8]> {
    path.as_os_str().as_bytes().strip_prefix(&[0])
}

/// Identifies a file. No other file gets the same id while the socket is bound, or the file is open.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct FileId {
    device: u64,
    inode: u64,
}

fn id_of(file: &Metadata) -> FileId {
    FileId { device: file.dev(), inode: file.ino() }
}

/// A lock on `PATH.lock`, which shows that a live process owns `PATH`. The kernel releases it if the process dies.
#[derive(Debug)]
struct PathLock {
    /// The socket's path, not the lock file's.
    path: PathBuf,
    generation: ForkGeneration,
    lock_file: CloseOnFork,
    lock_file_id: FileId,
}

impl BoundSocket {
    pub(crate) fn new(path: &Path) -> Result<Self> {
        let bind = || {
            if let Some(name) = abstract_name(path) {
                let socket = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
                socket.set_nonblocking(true)?;
                return Ok(Self { socket: CloseOnFork::new(socket.into()), path: path.into(), file: None });
            }
            let lock = PathLock::new(path::absolute(path)?)?;
            remove_stale(path)?;
            let socket = if path.as_os_str().len() <= MAX_ADDRESS_LEN {
                UnixListener::bind(path)?
            } else {
                bind_long_path(&lock)?
            };
            let nonblocking = socket.set_nonblocking(true);
            let id = id_of(&fs::symlink_metadata(&lock.path)?);
            let path = lock.path.clone();
            let bound =
                Self { socket: CloseOnFork::new(socket.into()), path, file: Some(SocketFile { lock, id }) };
            // The error is returned only now, so that dropping `bound` removes the file.
            nonblocking.map(|()| bound)
        };
        bind().io_context(format_args!("cannot listen on {path:?}"))
    }

    /// The absolute path.
    pub(crate) fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for BoundSocket {
    fn drop(&mut self) {
        if let Some(SocketFile { lock, id }) = &self.file
            && lock.generation.is_current()
            && fs::symlink_metadata(&self.path).is_ok_and(|found| id_of(&found) == *id)
        {
            let _ = fs::remove_file(&self.path);
        }
    }
}

impl PathLock {
    fn new(path: PathBuf) -> io::Result<Self> {
        let lock_path = lock_path(&path);
        loop {
            let flags = OFlags::CREATE | OFlags::RDWR | OFlags::CLOEXEC | OFlags::NOFOLLOW;
            let lock = File::from(rustix::fs::open(&lock_path, flags, Mode::RUSR | Mode::WUSR)?);
            match flock(&lock, FlockOperation::NonBlockingLockExclusive) {
                Err(Errno::WOULDBLOCK) => return Err(in_use()),
                locked => locked?,
            }
            // The previous owner may have removed the file after this process opened it and before it took the lock.
            let locked = id_of(&lock.metadata()?);
            if fs::metadata(&lock_path).is_ok_and(|current| id_of(&current) == locked) {
                return Ok(Self {
                    path,
                    generation: ForkGeneration::current(),
                    lock_file: CloseOnFork::new(lock.into()),
                    lock_file_id: locked,
                });
            }
        }
    }
}

impl Drop for PathLock {
    fn drop(&mut self) {
        // A lock file is always empty. A file with contents belongs to someone else, and only happens to have this
        // name.
        let lock_path = lock_path(&self.path);
        if self.generation.is_current()
            && fs::metadata(&lock_path).is_ok_and(|lock| id_of(&lock) == self.lock_file_id && lock.len() == 0)
        {
            let _ = fs::remove_file(lock_path);
        }
    }
}

fn lock_path(path: &Path) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(".lock");
    name.into()
}

fn in_use() -> io::Error {
    io::Error::new(io::ErrorKind::AddrInUse, "another listener is there")
}

/// Removes a socket that nothing listens on. Anything else at the path is kept, and is an error.
fn remove_stale(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error),
        Ok(found) if !found.file_type().is_socket() => {
            Err(io::Error::new(io::ErrorKind::AlreadyExists, "something that is not a socket is there"))
        }
        Ok(_) => match try_connect(path, Some(Duration::from_millis(1))) {
            Err(Errno::CONNREFUSED) => fs::remove_file(path),
            _ => Err(in_use()),
        },
    }
}

/// Binds under a short name in the same folder, then moves the socket into place.
fn bind_long_path(lock: &PathLock) -> io::Result<UnixListener> {
    let folder = File::open(lock.path.parent().unwrap_or(Path::new("/")))?;
    let short = proc_path(&folder).join(format!(".cuarrow-{}", rustix::fs::fstat(&lock.lock_file)?.st_ino));
    remove_stale(&short)?;
    let socket = UnixListener::bind(&short)?;
    fs::rename(&short, &lock.path).inspect_err(|_| drop(fs::remove_file(&short)))?;
    Ok(socket)
}

fn proc_path(file: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Connects to the socket at `path`. With `waits_for_listener`, this keeps trying while nothing listens there.
pub(crate) fn connect(path: &Path, waits_for_listener: bool, deadline: Deadline) -> Result<OwnedFd> {
    let mut awaited = "the listener to have room".to_owned();
    let mut pause = Duration::from_millis(1);
    loop {
        let left = deadline.remaining(&awaited)?;
        match try_connect(path, left) {
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(Errno::NOENT | Errno::CONNREFUSED) if waits_for_listener => {
                std::thread::sleep(left.unwrap_or(pause).min(pause));
                awaited = format!("a listener at {path:?}");
                pause = MAX_RETRY_PAUSE.min(2 * pause);
            }
            connected => return connected.io_context(format_args!("cannot connect to {path:?}")),
        }
    }
}

fn try_connect(path: &Path, timeout: Option<Duration>) -> Result<OwnedFd, Errno> {
    if path.as_os_str().len() > MAX_ADDRESS_LEN {
        let file = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        return try_connect(&proc_path(&file), timeout);
    }
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    // `connect` blocks while the listener's backlog is full, and the send timeout limits that wait.
    set_socket_timeout(&socket, Timeout::Send, timeout)?;
    net::connect(
        &socket,
        &abstract_name(path).map_or_else(|| SocketAddrUnix::new(path), SocketAddrUnix::new_abstract_name)?,
    )?;
    Ok(socket)
}
