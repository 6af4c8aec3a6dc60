//! Metadata that is not UTF-8, or that belongs to a dictionary's values. arrow-rs has no place for either, so each is kept
//! as text under a key of our own.

/// Starts a metadata key that belongs to a dictionary's values.
pub const VALUES_PREFIX: &str = "cuarrow:values:";
/// Starts a key whose rest, and whose value, are in hexadecimal.
const HEX: &[u8] = b"cuarrow:hex:";

/// A key and its value.
pub type Pair = (Vec<u8>, Vec<u8>);

/// The text that stands for a pair, unless the pair is text already.
pub fn escaped(key: &[u8], value: &[u8]) -> Option<Pair> {
    (!is_text(key, value)).then(|| ([HEX, hex::encode(key).as_bytes()].concat(), hex::encode(value).into()))
}

/// Undoes [`escaped`], if the pair came from it.
pub fn restored(key: &[u8], value: &[u8]) -> Option<Pair> {
    let (key, value) = (hex::decode(key.strip_prefix(HEX)?).ok()?, hex::decode(value).ok()?);
    (!is_text(&key, &value)).then_some((key, value))
}

fn is_text(key: &[u8], value: &[u8]) -> bool {
    str::from_utf8(key).is_ok() && str::from_utf8(value).is_ok()
}
