//! Sizes and counts as people read them.

use std::fmt;

/// The bytes in a kibibyte.
pub const KIB: usize = 1 << 10;
/// The bytes in a mebibyte.
pub const MIB: usize = 1 << 20;
/// The bytes in a gibibyte.
pub const GIB: usize = 1 << 30;

/// A number of bytes, shown as `512 MiB` or `7.7 GiB`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub usize);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = self.0.max(1).ilog2() / 10;
        let unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize];
        let scale = 1_usize << (10 * power);
        if self.0.is_multiple_of(scale) {
            write!(f, "{} {unit}", self.0 / scale)
        } else {
            write!(f, "{:.1} {unit}", self.0 as f64 / scale as f64)
        }
    }
}

/// A count, shown as `1,204`.
#[derive(Clone, Copy, Debug)]
pub struct Count(pub usize);

impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            small @ ..1000 => write!(f, "{small}"),
            large => write!(f, "{},{:03}", Count(large / 1000), large % 1000),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_and_counts_read_naturally() {
        let sizes = [0, 1023, 1024, 512 * MIB, 7 * GIB + 700 * MIB, usize::MAX].map(|n| Size(n).to_string());
        assert_eq!(sizes, ["0 B", "1023 B", "1 KiB", "512 MiB", "7.7 GiB", "16.0 EiB"]);
        assert_eq!(
            [0, 999, 1204, 1_000_007].map(|n| Count(n).to_string()),
            ["0", "999", "1,204", "1,000,007"]
        );
    }
}
