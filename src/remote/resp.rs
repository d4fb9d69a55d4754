//! Asks for statistics and settings over Redis's protocol.

use std::io::{self, ErrorKind};

use super::{Connection, Stats, Target, denied, printable, wrong_password};

/// The strings of a reply, or its error line.
type Reply = Result<Vec<Vec<u8>>, String>;

pub struct Client(Connection);

impl Client {
    pub fn connect(target: &Target) -> io::Result<Self> {
        Connection::open(target).map(Self)
    }

    /// Every field of `INFO`, and whether it took a login to get them. The password is sent only on demand.
    pub fn info(&mut self, target: &Target) -> io::Result<(Stats, bool)> {
        let mut reply = self.call(&["INFO", "all"])?;
        let is_locked = |error: &String| error.starts_with("NOAUTH") || error.starts_with("NOPERM");
        let needs_login = reply.as_ref().is_err_and(is_locked);
        if needs_login {
            let (user, password) = target.required_login()?;
            // Before Redis 6 there were no users.
            let words = if user == "default" { &["AUTH", password][..] } else { &["AUTH", user, password] };
            self.call(words)?.map_err(|_| wrong_password())?;
            reply = self.call(&["INFO", "all"])?;
        }
        let mut info = Stats::default();
        for line in
            reply.map_err(|error| denied(&format!("`INFO` got {error:.120}")))?.concat().split(|&byte| byte == b'\n')
        {
            if let Some((name, value)) = printable(line.trim_ascii_end()).split_once(':') {
                info.insert(name, value);
            }
        }
        Ok((info, needs_login))
    }

    /// Those of the settings that the server has, or `None` if it does not allow `CONFIG GET`.
    pub fn settings(&mut self, names: &[&str]) -> io::Result<Option<Stats>> {
        let mut settings = Stats::default();
        for name in names {
            match self.call(&["CONFIG", "GET", name])?.as_deref() {
                Ok([_, value]) => settings.insert(name, &printable(value)),
                Ok(_) => {}
                Err(_) => return Ok(None),
            }
        }
        Ok(Some(settings))
    }

    fn call(&mut self, words: &[&str]) -> io::Result<Reply> {
        let bulks: String = words.iter().map(|word| format!("${}\r\n{word}\r\n", word.len())).collect();
        self.0.send(format!("*{}\r\n{bulks}", words.len()).as_bytes())?;
        let line = self.0.line()?;
        if let Some(error) = line.strip_prefix('-') {
            return Ok(Err(error.into()));
        }
        let Some(count) = line.strip_prefix('*').and_then(|count| count.parse().ok()) else {
            return Ok(Ok(vec![self.string(&line)?]));
        };
        let element = |_: u16| self.0.line().and_then(|line| self.string(&line));
        (0..count).map(element).collect::<io::Result<_>>().map(Ok)
    }

    /// Reads the rest of a string that starts with this line.
    fn string(&mut self, line: &str) -> io::Result<Vec<u8>> {
        match line.split_at_checked(1).map(|(marker, rest)| (marker, rest, rest.parse())) {
            Some(("+", text, _)) => Ok(text.into()),
            Some(("$", "-1", _)) => Ok(Vec::new()),
            Some(("$", _, Ok(len))) => self.0.bytes(len).and_then(|bytes| self.0.line().map(|_| bytes)),
            _ => Err(io::Error::new(ErrorKind::InvalidData, format!("the reply is not Redis's: {line:.80}"))),
        }
    }
}
