//! The chunks that a sender has passed.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::os::fd::OwnedFd;

use cuarrow_memory::share::Mirror;
use cuarrow_memory::{Device, Error, ErrorKind, Result};

use crate::protocol::message::ChunkPlace;
use crate::protocol::violation;

/// The most addresses that one sender can make us reserve for whole regions.
const MOST_MIRRORED: usize = 8 << 40;
/// The most chunks that one sender can make us keep track of. They hold at least 2 TiB.
const MOST_CHUNKS: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Chunks {
    mirrors: BTreeMap<u64, Mirror>,
    /// The region and slot of each chunk. One that could not be mapped has neither.
    places: HashMap<u64, Option<(u64, usize)>>,
}

impl Chunks {
    /// Takes note of a chunk, which can then be retired whether or not it is mapped.
    pub(super) fn note(&mut self, place: ChunkPlace) -> Result<()> {
        if place.region == 0 || self.places.insert(place.id, None).is_some() {
            return Err(violation(format!("chunk {} was passed twice, or is in region 0", place.id)));
        } else if self.places.len() > MOST_CHUNKS {
            return Err(violation("it passed over 2^20 chunks"));
        }
        Ok(())
    }

    pub(super) fn map(&mut self, place: ChunkPlace, device: &Device, descriptor: OwnedFd) -> Result<()> {
        self.mirror_for(place, device)?.map(place.slot, descriptor)?;
        tracing::trace!(chunk = place.id, region = place.region, slot = place.slot, "mapped a chunk");
        self.places.insert(place.id, Some((place.region, place.slot)));
        Ok(())
    }

    fn mirror_for(&mut self, place: ChunkPlace, device: &Device) -> Result<&mut Mirror> {
        let ChunkPlace { region, region_len, chunk_len, .. } = place;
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
                MOST_MIRRORED.saturating_sub(reserved),
            )?),
        };
        if mirror.shape() != (region_len, chunk_len) || mirror.device() != device {
            return Err(violation(format!("region {region} changed its shape or its device")));
        }
        Ok(mirror)
    }

    pub(super) fn unmap(&mut self, chunk: u64) -> Result<()> {
        let place =
            self.places.remove(&chunk).ok_or_else(|| violation("it retired a chunk that is not mapped"))?;
        if let Some((region, slot)) = place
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
