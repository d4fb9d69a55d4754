//! Writes the log to standard error, one line an event. The journal or the container runtime adds
//! the time.

use std::io::Write;

use log::{Level, LevelFilter, Log, Metadata, Record};

struct StandardError;

impl Log for StandardError {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target().starts_with("ostia")
    }

    fn log(&self, record: &Record) {
        if self.enabled(record.metadata()) {
            let line = line(record.level(), &record.args().to_string());
            // A closed log must not stop the server.
            let _ = std::io::stderr().write_all(line.as_bytes());
        }
    }

    fn flush(&self) {}
}

/// Control characters are escaped, so that nothing quoted in a message can forge a line.
fn line(level: Level, message: &str) -> String {
    let mut line = String::from(match level {
        Level::Error => "ostia: error: ",
        Level::Warn => "ostia: warning: ",
        Level::Info => "ostia: ",
        Level::Debug | Level::Trace => "ostia: debug: ",
    });
    for character in message.chars() {
        if character.is_control() {
            line.extend(character.escape_default());
        } else {
            line.push(character);
        }
    }
    line + "\n"
}

pub fn install(level: LevelFilter) {
    if log::set_logger(&StandardError).is_ok() {
        log::set_max_level(level);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_stays_on_one_line() {
        let written = line(Level::Warn, "a\r\nb\x1b[2Jé");
        assert_eq!(written, "ostia: warning: a\\r\\nb\\u{1b}[2Jé\n");
    }
}
