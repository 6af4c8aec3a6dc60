//! Parsing amounts of memory, for the environment, the command line and the bindings.

use std::str::FromStr;

use bytesize::ByteSize;

use crate::device::Device;
use crate::error::{Error, Result};

/// An amount of a device's memory. It parses from text such as `4096`, `8GiB`, `3MB` or `50%`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MemoryAmount {
    /// A number of bytes.
    Bytes(usize),
    /// A fraction of the device's total memory: above 0, and at most 1.
    Share(f64),
}

impl MemoryAmount {
    /// As `parse`, but it also accepts zero, such as "0" or "0%".
    pub fn parse_or_zero(text: &str) -> Result<Self> {
        let unit = text
            .trim()
            .strip_prefix('0')
            .filter(|unit| !unit.starts_with(|c: char| c == '.' || c.is_ascii_digit()));
        match unit.map(|unit| format!("1{unit}").parse::<Self>()) {
            Some(Ok(_)) => Ok(Self::Bytes(0)),
            _ => text.parse(),
        }
    }

    /// The amount in bytes, where a share is of the total memory of `device`.
    pub fn bytes_on(self, device: &Device) -> usize {
        self.bytes_of(device.total_memory())
    }

    /// The amount in bytes, where a share is of `whole` bytes.
    pub fn bytes_of(self, whole: usize) -> usize {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Share(share) => (whole as f64 * share) as usize,
        }
    }
}

impl FromStr for MemoryAmount {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let trimmed = text.trim();
        let amount = match trimmed.strip_suffix('%') {
            Some(percent) => percent
                .trim_end()
                .parse()
                .ok()
                .filter(|&percent| percent > 0.0 && percent <= 100.0)
                .map(|percent: f64| Self::Share(percent / 100.0)),
            // These are ambiguous: `1.0` may be one byte or the whole device, and `8G` may be GB or GiB.
            None if !trimmed.ends_with(['b', 'B']) && trimmed.parse::<u64>().is_err() => None,
            None => trimmed
                .parse()
                .ok()
                .filter(|size: &ByteSize| (1..1 << 61).contains(&size.as_u64()))
                .map(|size| Self::Bytes(size.as_u64() as usize)),
        };
        amount.ok_or_else(|| {
            let is_fraction = trimmed.contains('.') && trimmed.parse::<f64>().is_ok();
            Error::invalid(format!(
                "{text:?} is {}: use a whole number of bytes, a number with a unit such as MiB or GB, or a share of the \
                 device up to 100%",
                if is_fraction { "ambiguous" } else { "not an amount of memory" }
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_parse_as_people_write_them() {
        for (text, bytes) in
            [("4096", 4096), ("7B", 7), ("1.5 KiB", 1536), ("2gib", 2 << 30), ("3MB", 3_000_000)]
        {
            assert_eq!(text.parse::<MemoryAmount>().unwrap(), MemoryAmount::Bytes(bytes));
        }
        assert_eq!("12.5%".parse::<MemoryAmount>().unwrap(), MemoryAmount::Share(0.125));
        for text in ["0", "0B", "0%", " 0 GiB"] {
            assert_eq!(MemoryAmount::parse_or_zero(text).unwrap(), MemoryAmount::Bytes(0), "{text}");
        }
        assert_eq!(MemoryAmount::parse_or_zero("0.5KiB").unwrap(), MemoryAmount::Bytes(512));
        for text in ["", "0", "-1", "GiB", "8G", "1e9", "0%", "101%", "1.2.3", "99999999TiB", "8 GiB!"] {
            assert!(text.parse::<MemoryAmount>().is_err(), "{text}");
        }
        for text in ["1.0", "0.5", "1024.5"] {
            assert!(text.parse::<MemoryAmount>().unwrap_err().to_string().contains("ambiguous"), "{text}");
        }
    }
}
