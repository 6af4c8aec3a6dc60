//! Metadata for which arrow-rs has no place: pairs that are not UTF-8, and the metadata of a dictionary's values. This
//! crate keeps both as text, under keys that start with `cuarrow:`.

/// The prefix of a metadata key that belongs to a dictionary's values.
pub const VALUES_PREFIX: &str = "cuarrow:values:";
/// The prefix of an escaped key. The rest of that key, and its value, are in hexadecimal.
const HEX: &[u8] = b"cuarrow:hex:";

/// A key and its value.
pub type Pair = (Vec<u8>, Vec<u8>);

/// The UTF-8 pair that stands for a key and a value. Gives `None` if both are UTF-8 already.
pub fn escaped(key: &[u8], value: &[u8]) -> Option<Pair> {
    (!is_text(key, value)).then(|| ([HEX, hex::encode(key).as_bytes()].concat(), hex::encode(value).into()))
}

/// The original key and value of a pair that [`escaped`] made. Gives `None` for any other pair.
pub fn restored(key: &[u8], value: &[u8]) -> Option<Pair> {
    let (key, value) = (hex::decode(key.strip_prefix(HEX)?).ok()?, hex::decode(value).ok()?);
    (!is_text(&key, &value)).then_some((key, value))
}

fn is_text(key: &[u8], value: &[u8]) -> bool {
    str::from_utf8(key).is_ok() && str::from_utf8(value).is_ok()
}
