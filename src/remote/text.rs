//! Asks for statistics over memcached's text protocol.

use std::io::{self, ErrorKind};

use super::{Connection, Stats, Target, wrong_password};

pub struct Client(Connection);

impl Client {
    /// A server without passwords would store a login as an item, so that is sent only on demand.
    pub fn connect(target: &Target) -> io::Result<Self> {
        let mut client = Self(Connection::open(target)?);
        match client.stats("") {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => client.log_in(target.required_login()?)?,
            other => _ = other?,
        }
        Ok(client)
    }

    fn log_in(&mut self, (user, password): &(String, String)) -> io::Result<()> {
        let token = format!("{user} {password}");
        self.0.send(format!("set auth 0 0 {}\r\n{token}\r\n", token.len()).as_bytes())?;
        if self.0.line()? == "STORED" { Ok(()) } else { Err(wrong_password()) }
    }

    /// The general group has no name. The connection can be used further only after the errors `Unsupported` and
    /// `PermissionDenied`.
    pub fn stats(&mut self, group: &str) -> io::Result<Stats> {
        let command = format!("stats {group}");
        let command = command.trim_end();
        self.0.send(format!("{command}\r\n").as_bytes())?;
        let mut stats = Stats::default();
        loop {
            let line = self.0.line()?;
            let unexpected = |kind| io::Error::new(kind, format!("`{command}` got {line:.80}"));
            match line.splitn(3, ' ').collect::<Vec<_>>()[..] {
                ["END"] => return Ok(stats),
                ["STAT", name, value] => stats.insert(name, value),
                ["STAT", name] => stats.insert(name, ""),
                ["CLIENT_ERROR", "unauthenticated"] => return Err(unexpected(ErrorKind::PermissionDenied)),
                ["ERROR" | "CLIENT_ERROR", ..] => return Err(unexpected(ErrorKind::Unsupported)),
                _ => return Err(unexpected(ErrorKind::InvalidData)),
            }
        }
    }
}
