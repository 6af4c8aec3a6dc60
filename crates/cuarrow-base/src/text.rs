//! Showing text that came from outside the process.

/// The text with its control characters escaped, so that it cannot move a terminal's cursor or forge a line
/// of a log.
pub fn printable(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() })
        .collect()
}
