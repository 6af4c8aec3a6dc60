//! Socket paths: claiming one, and connecting to one.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::{SocketAddr, UnixListener};
use std::path::{self, Path, PathBuf};
use std::time::Duration;

use cuarrow_base::Generation;
use cuarrow_memory::IoContext;
use cuarrow_memory::Result;
use rustix::fs::{FlockOperation, Mode, OFlags, flock};
use rustix::io::Errno;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::{Deadline, Unshared};

/// A socket address holds 108 bytes with its terminator. Longer paths go through `/proc/self/fd`.
const LONGEST_ADDRESS: usize = 107;
/// Between looks for a listener that is not up yet.
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// A listening socket, whose path is removed on drop.
#[derive(Debug)]
pub(crate) struct Bound {
    pub(crate) socket: Unshared,
    path: PathBuf,
    /// The claim on the path, and the socket's file. Someone may remove that, and another listener may then take its path.
    /// An abstract socket has neither.
    file: Option<(Claim, FileId)>,
}

/// Tells apart the sockets that have been at one path.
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

/// A device and an inode. No other file gets them while the socket is bound, or the file is open.
type FileId = (u64, u64);

fn id_of(file: &Metadata) -> FileId {
    (file.dev(), file.ino())
}

/// A lock on `PATH.lock`, which says that a live process owns `PATH`. It ends with the process.
#[derive(Debug)]
struct Claim {
    path: PathBuf,
    generation: Generation,
    lock: Unshared,
    file: FileId,
}

impl Bound {
    pub(crate) fn new(path: &Path) -> Result<Self> {
        let bind = || {
            if let Some(name) = abstract_name(path) {
                let socket = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
                socket.set_nonblocking(true)?;
                return Ok(Self { socket: Unshared::new(socket.into()), path: path.into(), file: None });
            }
            let claim = Claim::new(path::absolute(path)?)?;
            remove_stale(path)?;
            let socket = if path.as_os_str().len() <= LONGEST_ADDRESS {
                UnixListener::bind(path)?
            } else {
                bind_long(&claim)?
            };
            let unblocked = socket.set_nonblocking(true);
            let (file, path) = (id_of(&fs::symlink_metadata(&claim.path)?), claim.path.clone());
            let bound = Self { socket: Unshared::new(socket.into()), path, file: Some((claim, file)) };
            unblocked.map(|()| bound)
        };
        bind().or_io(format_args!("cannot listen on {path:?}"))
    }

    /// The absolute path.
    pub(crate) fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Bound {
    fn drop(&mut self) {
        if let Some((claim, file)) = &self.file
            && claim.generation.is_current()
            && fs::symlink_metadata(&self.path).is_ok_and(|found| id_of(&found) == *file)
        {
            let _ = fs::remove_file(&self.path);
        }
    }
}

impl Claim {
    fn new(path: PathBuf) -> io::Result<Self> {
        let lock_path = lock_path(&path);
        loop {
            let flags = OFlags::CREATE | OFlags::RDWR | OFlags::CLOEXEC | OFlags::NOFOLLOW;
            let lock = File::from(rustix::fs::open(&lock_path, flags, Mode::RUSR | Mode::WUSR)?);
            match flock(&lock, FlockOperation::NonBlockingLockExclusive) {
                Err(Errno::WOULDBLOCK) => return Err(in_use()),
                locked => locked?,
            }
            // The last owner may have removed the file between our opening and locking it.
            let locked = id_of(&lock.metadata()?);
            if fs::metadata(&lock_path).is_ok_and(|current| id_of(&current) == locked) {
                return Ok(Self {
                    path,
                    generation: Generation::current(),
                    lock: Unshared::new(lock.into()),
                    file: locked,
                });
            }
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // One with contents is somebody's file that happens to have this name.
        let lock_path = lock_path(&self.path);
        if self.generation.is_current()
            && fs::metadata(&lock_path).is_ok_and(|lock| id_of(&lock) == self.file && lock.len() == 0)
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
        Ok(_) => match dial(path, Some(Duration::from_millis(1))) {
            Err(Errno::CONNREFUSED) => fs::remove_file(path),
            _ => Err(in_use()),
        },
    }
}

/// Binds under a short name in the same folder, then moves the socket into place.
fn bind_long(claim: &Claim) -> io::Result<UnixListener> {
    let folder = File::open(claim.path.parent().unwrap_or(Path::new("/")))?;
    let short = by_descriptor(&folder).join(format!(".cuarrow-{}", rustix::fs::fstat(&claim.lock)?.st_ino));
    remove_stale(&short)?;
    let socket = UnixListener::bind(&short)?;
    fs::rename(&short, &claim.path).inspect_err(|_| drop(fs::remove_file(&short)))?;
    Ok(socket)
}

fn by_descriptor(file: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// If `waits_for_listener`, a listener that is not up yet is waited for.
pub(crate) fn connect(path: &Path, waits_for_listener: bool, deadline: Deadline) -> Result<OwnedFd> {
    let (mut awaited, mut pause) = ("the listener to have room".to_owned(), Duration::from_millis(1));
    loop {
        let left = deadline.remaining(&awaited)?;
        match dial(path, left) {
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(Errno::NOENT | Errno::CONNREFUSED) if waits_for_listener => {
                std::thread::sleep(left.unwrap_or(pause).min(pause));
                (awaited, pause) = (format!("a listener at {path:?}"), LONGEST_PAUSE.min(2 * pause));
            }
            dialled => return dialled.or_io(format_args!("cannot connect to {path:?}")),
        }
    }
}

fn dial(path: &Path, timeout: Option<Duration>) -> Result<OwnedFd, Errno> {
    if path.as_os_str().len() > LONGEST_ADDRESS {
        let place = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        return dial(&by_descriptor(&place), timeout);
    }
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    // Connecting waits while the listener's backlog is full, for as long as a write would.
    set_socket_timeout(&socket, Timeout::Send, timeout)?;
    net::connect(
        &socket,
        &abstract_name(path).map_or_else(|| SocketAddrUnix::new(path), SocketAddrUnix::new_abstract_name)?,
    )?;
    Ok(socket)
}
