//! `ostia check`: whether ostia could take the place of a running Redis, Valkey or memcached, and with which flags.
//!
//! It asks only for statistics and settings. It reads no key, and changes nothing.

mod memcached;
mod redis;

use std::fmt::{self, Display};

use crate::plural::quantity;
use crate::remote::Target;

const MIB: f64 = (1 << 20) as f64;
const LEAST_MEBIBYTES: f64 = 64.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ServerKind {
    Redis,
    Memcached,
}

#[derive(Default)]
pub struct Findings {
    /// What the server is, and what is known of its use.
    summary: String,
    /// With their numbers of calls, the most used first.
    lacking_commands: Vec<(String, u64)>,
    lacking_features: Vec<String>,
    flags: Vec<String>,
    notes: Vec<String>,
}

pub fn run(kind: ServerKind, target: &Target) -> Result<Findings, String> {
    let findings = match kind {
        ServerKind::Redis => redis::check(target),
        ServerKind::Memcached => memcached::check(target),
    };
    findings.map_err(|error| format!("cannot check {}: {error}", target.label))
}

impl Findings {
    pub fn lacks_anything(&self) -> bool {
        !(self.lacking_commands.is_empty() && self.lacking_features.is_empty())
    }

    fn flag(&mut self, flag: impl Display) {
        self.flags.push(flag.to_string());
    }

    fn note(&mut self, note: impl Display) {
        self.notes.push(note.to_string());
    }

    fn lack(&mut self, feature: impl Display) {
        self.lacking_features.push(feature.to_string());
    }

    fn memory_flag(&mut self, bytes: f64) {
        self.flag(format_args!("-m {}", (bytes / MIB).ceil().max(1.0)));
    }

    fn password_flag(&mut self) {
        self.flag("-Y PASSWORD_FILE");
        self.note("PASSWORD_FILE has a line `user:password` for each user. Every user may run every command.");
    }

    /// `authorities` are those that clients' certificates must come from.
    fn tls_flags(&mut self, chain: Option<&str>, key: Option<&str>, authorities: Option<(Option<&str>, u8)>) {
        let (chain, key) = (word(chain, "CERTIFICATE_FILE"), word(key.or(chain), "KEY_FILE"));
        self.flag(format_args!("-Z -o ssl_chain_cert={chain},ssl_key={key}"));
        if let Some((file, mode)) = authorities {
            self.flag(format_args!("-o ssl_ca_cert={},ssl_verify_mode={mode}", word(file, "CA_FILE")));
        }
    }
}

/// People paste the flags into a shell, so a word of the server's is used only if it means nothing there.
fn word<'a>(value: Option<&'a str>, placeholder: &'a str) -> &'a str {
    let is_plain = |value: &&str| {
        value.starts_with(|first| first != '-')
            && value.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/._-:,".contains(&byte))
    };
    value.filter(is_plain).unwrap_or(placeholder)
}

impl Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "{}", self.summary)?;
        if !self.lacks_anything() {
            writeln!(f, "\nostia has everything that this server is seen to use.")?;
        }
        let calls = |(name, calls): &(String, u64)| format!("{name:<28} {}", quantity(format!("{calls:>12}"), "call"));
        let sections = [
            ("Commands in use that ostia lacks", self.lacking_commands.iter().map(calls).collect()),
            ("Features in use that ostia lacks", self.lacking_features.clone()),
            ("Flags that match this server", vec![format!("ostia {}", self.flags.join(" "))]),
            ("Notes", self.notes.clone()),
        ];
        for (heading, lines) in sections.iter().filter(|(_, lines)| !lines.is_empty()) {
            writeln!(f, "\n{heading}:")?;
            lines.iter().try_for_each(|line| writeln!(f, "  {line}"))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_servers_word_reaches_the_command_line_only_if_it_is_plain() {
        assert_eq!(word(Some("/etc/ssl/a-b_c.pem"), "FILE"), "/etc/ssl/a-b_c.pem");
        for value in ["", "a b", "$(id)", "a;b", "-A", "(null)", "`a`", "a\\n"] {
            assert_eq!(word(Some(value), "FILE"), "FILE", "{value:?}");
        }
    }
}
