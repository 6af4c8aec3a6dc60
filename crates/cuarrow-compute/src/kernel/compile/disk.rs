//! The cache of compiled code on disk. A cache that is missing, damaged or read-only only costs time.
//!
//! Each entry is a file named for its key. It holds the code, and then the SHA-256 of the key and the code. A
//! complete file is renamed into place, so processes need no lock.

use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{env, fs};

use super::{CacheKey, digest};

/// When the entries together pass this size, the oldest are deleted.
const CAPACITY: u64 = 256 << 20;
const EXTENSION: &str = "cuarrow-kernel";

pub(super) struct DiskCache {
    folder: PathBuf,
    capacity: u64,
}

impl DiskCache {
    /// The user's cache. An empty `CUARROW_CACHE_DIR` turns it off.
    pub(super) fn of_user() -> Option<Self> {
        let under = |variable, path| {
            env::var_os(variable).map(|root| Path::new(&root).join(path)).filter(|path| path.is_absolute())
        };
        let folder = match env::var_os("CUARROW_CACHE_DIR") {
            Some(folder) => Some(folder).filter(|folder| !folder.is_empty())?.into(),
            None => under("XDG_CACHE_HOME", "cuarrow").or_else(|| under("HOME", ".cache/cuarrow"))?,
        };
        Some(Self { folder, capacity: CAPACITY })
    }

    pub(super) fn get(&self, key: &CacheKey) -> Option<Vec<u8>> {
        let (path, mut entry) = (self.path(key), Vec::new());
        // Only regular files are read, because opening a named pipe would block for ever.
        fs::metadata(&path).ok().filter(fs::Metadata::is_file)?;
        fs::File::open(path).ok()?.take(self.capacity).read_to_end(&mut entry).ok()?;
        let (code, checksum) = entry.split_last_chunk()?;
        (digest([key, code]) == *checksum).then(|| code.to_vec())
    }

    pub(super) fn put(&self, key: &CacheKey, code: &[u8]) -> io::Result<()> {
        // Whoever can write here can choose the code that runs.
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        let mut file = tempfile::Builder::new().suffix(&format!(".{EXTENSION}")).tempfile_in(&self.folder)?;
        file.write_all(&[code, &digest([key, code])].concat())?;
        // Make the file readable by all, so that a cache filled by one user, as in a container image, serves any
        // other user who can reach the folder.
        file.as_file().set_permissions(fs::Permissions::from_mode(0o644))?;
        file.persist(self.path(key))?;
        self.prune()
    }

    fn prune(&self) -> io::Result<()> {
        let ours = fs::read_dir(&self.folder)?
            .flatten()
            .filter(|entry| entry.path().extension() == Some(EXTENSION.as_ref()));
        let dated = ours.filter_map(|entry| {
            entry.metadata().ok().and_then(|data| Some((data.modified().ok()?, data.len(), entry.path())))
        });
        let (mut entries, mut total) = (dated.collect::<Vec<_>>(), 0);
        entries.sort();
        for (_, len, path) in entries.into_iter().rev() {
            total += len;
            if total > self.capacity {
                // Another process may have deleted the file already.
                let _ = fs::remove_file(path);
            }
        }
        Ok(())
    }

    fn path(&self, key: &CacheKey) -> PathBuf {
        self.folder
            .join(key.iter().map(|byte| format!("{byte:02x}")).collect::<String>())
            .with_extension(EXTENSION)
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, SystemTime};

    use super::*;

    #[test]
    fn a_damaged_or_misplaced_entry_is_a_miss() {
        let folder = tempfile::tempdir().unwrap();
        let (disk, key) =
            (DiskCache { folder: folder.path().join("new/cache"), capacity: CAPACITY }, [1; 32]);
        disk.put(&key, b"code").unwrap();
        assert_eq!(disk.get(&key).unwrap(), b"code");
        let entry = fs::read(disk.path(&key)).unwrap();
        fs::write(disk.path(&[2; 32]), &entry).unwrap();
        assert_eq!(disk.get(&[2; 32]), None);
        for at in 0..entry.len() {
            for damaged in [entry[..at].to_vec(), [&entry[..at], &[!entry[at]], &entry[at + 1..]].concat()] {
                fs::write(disk.path(&key), damaged).unwrap();
                assert_eq!(disk.get(&key), None);
            }
        }
    }

    #[test]
    fn the_oldest_entries_go_and_other_files_stay() {
        let folder = tempfile::tempdir().unwrap();
        let disk = DiskCache { folder: folder.path().into(), capacity: 250 };
        fs::write(folder.path().join("notes.txt"), [0; 1000]).unwrap();
        for id in 0..4 {
            disk.put(&[id; 32], &[0; 68]).unwrap();
            let written = SystemTime::UNIX_EPOCH + Duration::from_secs(id.into());
            fs::File::open(disk.path(&[id; 32])).unwrap().set_modified(written).unwrap();
        }
        assert_eq!([0, 1, 2, 3].map(|id| disk.get(&[id; 32]).is_some()), [false, false, true, true]);
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 3);
    }
}
