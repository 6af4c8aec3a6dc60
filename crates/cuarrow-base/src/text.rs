//! Escaping text for a terminal, and making a name unique.

/// The text with its control characters escaped, so that it cannot move a terminal's cursor or forge a line
/// of a log.
pub fn printable(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() })
        .collect()
}

/// `name`, with `'` appended as often as it takes to make it unused.
pub fn unused_name(mut name: String, is_taken: impl Fn(&str) -> bool) -> String {
    while is_taken(&name) {
        name.push('\'');
    }
    name
}
