//! Keeps text that came from a server, a file or the command line from being taken for anything but text.

/// For a terminal: control characters, and those that are invisible or turn text round, are written as escapes.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for letter in text.chars() {
        match letter {
            '\\' | '\'' | '"' => shown.push(letter),
            _ => shown.extend(letter.escape_debug()),
        }
    }
    shown
}

/// For the inside of an HTML element, and for Markdown, which passes tags on to its page.
pub fn html_text(text: &str) -> String {
    printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
