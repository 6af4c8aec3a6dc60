//! The memory limits of this process's cgroup and of its ancestors, as set by a container, systemd or a job
//! scheduler.

use std::fs;
use std::path::{Path, PathBuf};

use procfs_core::process::MountInfo;
use procfs_core::{FromBufRead, ProcessCGroups};

/// The file and row names that one version of cgroups uses.
struct FileNames {
    limit: &'static str,
    usage: &'static str,
    /// The rows of `memory.stat` that count cached files. Shared memory is not among them.
    file_cache: [&'static str; 2],
}

const VERSION_1: FileNames = FileNames {
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    file_cache: ["total_active_file", "total_inactive_file"],
};
const VERSION_2: FileNames =
    FileNames { limit: "memory.max", usage: "memory.current", file_cache: ["active_file", "inactive_file"] };

/// A cgroup that limits this process's memory.
pub(super) struct Cgroup {
    folder: PathBuf,
    names: &'static FileNames,
    /// The limit when the group was found, in bytes.
    pub(super) limit: usize,
}

impl Cgroup {
    /// This process's cgroup and its ancestors, where they have a limit below `machine_bytes`. A group that
    /// cannot be read is left out.
    pub(super) fn all_with_limit_below(machine_bytes: usize) -> Vec<Self> {
        let read = |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
        Self::find(&read("/proc/self/cgroup"), &read("/proc/self/mountinfo"), machine_bytes)
            .unwrap_or_default()
    }

    fn find(memberships: &str, mounts: &str, machine_bytes: usize) -> Option<Vec<Self>> {
        let groups = ProcessCGroups::from_buf_read(memberships.as_bytes()).ok()?.0;
        // Where both versions are in use, the memory controller belongs to version 1 if that lists it.
        let version_1 = groups.iter().find(|group| group.controllers.iter().any(|name| name == "memory"));
        let group = version_1.or_else(|| groups.iter().find(|group| group.hierarchy == 0))?;
        let names = if version_1.is_some() { &VERSION_1 } else { &VERSION_2 };
        let has_controller = |mount: &MountInfo| match version_1 {
            Some(_) => mount.fs_type == "cgroup" && mount.super_options.contains_key("memory"),
            None => mount.fs_type == "cgroup2",
        };
        let mounts = mounts.lines().filter_map(|line| MountInfo::from_line(line).ok());
        // A container may mount only its own part of the tree. The last mount hides earlier ones at the same
        // place.
        let (top, below) = mounts
            .filter(has_controller)
            .filter_map(|mount| {
                Some((mount.mount_point, Path::new(&group.pathname).strip_prefix(mount.root).ok()?))
            })
            .next_back()?;
        let limited = below.ancestors().filter_map(|ancestor| {
            let folder = top.join(ancestor);
            let limit = number_in(&folder.join(names.limit)).filter(|&limit| limit < machine_bytes)?;
            Some(Self { folder, names, limit })
        });
        Some(limited.collect())
    }

    /// How many more bytes the group can use now. Cached files count as free, since Linux evicts them before
    /// it kills a process. This is `None` if the limit has been removed, or the group's files cannot be read.
    pub(super) fn free_bytes(&self) -> Option<usize> {
        let limit = number_in(&self.folder.join(self.names.limit))?;
        let usage = number_in(&self.folder.join(self.names.usage))?;
        let statistics = fs::read_to_string(self.folder.join("memory.stat")).unwrap_or_default();
        let rows = statistics.lines().filter_map(|row| row.split_once(' '));
        let cached: usize = rows
            .filter(|(name, _)| self.names.file_cache.contains(name))
            .filter_map(|(_, bytes)| bytes.parse::<usize>().ok())
            .sum();
        Some(limit.saturating_sub(usage.saturating_sub(cached)))
    }
}

/// The number that `file` contains. Version 2 writes `max` for no limit, which gives `None`.
fn number_in(file: &Path) -> Option<usize> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The limit and the free bytes of each group that is found, on a machine of 10,000 bytes. `@` in
    /// `mounts` stands for a folder that has these files.
    fn found(memberships: &str, mounts: &str, files: &[(&str, &str)]) -> Vec<(usize, Option<usize>)> {
        let top = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = top.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let mounts = mounts.replace('@', top.path().to_str().unwrap());
        let groups = Cgroup::find(memberships, &mounts, 10_000).unwrap_or_default();
        groups.iter().map(|group| (group.limit, group.free_bytes())).collect()
    }

    #[test]
    fn version_2_has_the_limits_of_ancestors_and_counts_cached_files_as_free() {
        let files = [
            ("pod/memory.max", "1000\n"),
            ("pod/memory.current", "900\n"),
            ("pod/memory.stat", "anon 100\nfile 800\nshmem 500\ninactive_file 200\nactive_file 100\n"),
            ("pod/job/memory.max", "max\n"),
            ("pod/job/step/memory.max", "2000\n"),
            ("pod/job/step/memory.current", "2001\n"),
        ];
        let mounts = "not a mount\n30 20 0:26 / @ rw - cgroup2 cgroup2 rw\n";
        assert_eq!(found("0::/pod/job/step\n", mounts, &files), [(2000, Some(0)), (1000, Some(400))]);
        assert_eq!(found("0::/\n", mounts, &files), []);
    }

    #[test]
    fn version_1_is_found_in_a_container_that_mounts_only_its_own_group() {
        let files = [
            ("memory/memory.limit_in_bytes", "1000\n"),
            ("memory/memory.usage_in_bytes", "700\n"),
            ("memory/memory.stat", "inactive_file 1\ntotal_inactive_file 50\ntotal_active_file 25\n"),
            ("memory/job/memory.limit_in_bytes", "9223372036854771712\n"),
            ("unified/memory.max", "5\n"),
        ];
        let mounts = "31 20 0:27 /docker/a @/memory ro - cgroup cgroup rw,memory\n\
                      32 20 0:28 /docker/a @/cpu ro - cgroup cgroup rw,cpu\n\
                      33 20 0:29 / @/unified ro - cgroup2 cgroup2 rw\n";
        assert_eq!(
            found("5:cpu:/docker/a\n4:memory:/docker/a/job\n0::/\n", mounts, &files),
            [(1000, Some(375))]
        );
        assert_eq!(found("4:memory:/docker/b\n", mounts, &files), []);
        assert_eq!(found("", "", &files), []);
    }
}
