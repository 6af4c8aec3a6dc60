//! The chunks that a receiver has been sent, and their mappings.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::os::fd::OwnedFd;

use cuarrow_memory::share::Mirror;
use cuarrow_memory::{Device, Error, ErrorKind, Result};

use crate::protocol::message::{ChunkInfo, RegionSlot};
use crate::protocol::violation;

/// The most address space that one sender can make this process reserve for whole regions.
const MAX_RESERVED_ADDRESSES: usize = 8 << 40;
/// The most chunks that one sender can make this process track. That many chunks hold at least 2 TiB.
const MAX_CHUNKS: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Chunks {
    /// By region id.
    mirrors: BTreeMap<u64, Mirror>,
    /// Where each chunk is mapped, by its id. `None` for a chunk that could not be mapped.
    slots: HashMap<u64, Option<RegionSlot>>,
}

impl Chunks {
    /// Registers a chunk, so that the sender can retire it later whether or not it gets mapped.
    pub(super) fn register(&mut self, info: ChunkInfo) -> Result<()> {
        if info.region == 0 || self.slots.insert(info.id, None).is_some() {
            return Err(violation(format!("chunk {} was passed twice, or is in region 0", info.id)));
        } else if self.slots.len() > MAX_CHUNKS {
            return Err(violation("it passed over 2^20 chunks"));
        }
        Ok(())
    }

    pub(super) fn map(&mut self, info: ChunkInfo, device: &Device, descriptor: OwnedFd) -> Result<()> {
        self.mirror_for(info, device)?.map(info.slot, descriptor)?;
        tracing::trace!(chunk = info.id, region = info.region, slot = info.slot, "mapped a chunk");
        self.slots.insert(info.id, Some(RegionSlot { region: info.region, slot: info.slot }));
        Ok(())
    }

    fn mirror_for(&mut self, info: ChunkInfo, device: &Device) -> Result<&mut Mirror> {
        let ChunkInfo { region, region_len, chunk_len, .. } = info;
        let reserved = match self.mirrors.contains_key(&region) {
            true => 0,
            false => self.mirrors.values().map(Mirror::reserved_addresses).sum(),
        };
        let mirror = match self.mirrors.entry(region) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Mirror::new(
                device,
                region_len,
                chunk_len,
                MAX_RESERVED_ADDRESSES.saturating_sub(reserved),
            )?),
        };
        if mirror.region_len() != region_len || mirror.chunk_len() != chunk_len || mirror.device() != device {
            return Err(violation(format!("region {region} changed its shape or its device")));
        }
        Ok(mirror)
    }

    pub(super) fn unmap(&mut self, chunk: u64) -> Result<()> {
        let mapped_at =
            self.slots.remove(&chunk).ok_or_else(|| violation("it retired a chunk that is not mapped"))?;
        if let Some(RegionSlot { region, slot }) = mapped_at
            && let Entry::Occupied(mut mirror) = self.mirrors.entry(region)
        {
            mirror.get_mut().unmap(slot)?;
            if mirror.get().is_empty() {
                mirror.remove();
            }
        }
        Ok(())
    }

    #[inline]
    pub(super) fn mirror(&mut self, region: u64, device: &Device) -> Result<&mut Mirror> {
        let mirror = self.mirrors.get_mut(&region).filter(|mirror| mirror.device() == device);
        mirror.ok_or_else(|| Error::new(ErrorKind::InvalidData, format!("region {region} is unknown")))
    }
}
