//! The password file (`-Y`), and the one check behind every protocol's way of logging in.
//!
//! Only digests are compared, so a check takes the same time whatever is wrong with the attempt. No
//! message made here quotes the file.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, RwLock};

use aws_lc_rs::digest::{Context, SHA256, SHA256_OUTPUT_LEN};
use subtle::{Choice, ConstantTimeEq};

use crate::text_file::{check_rereadable, read_secret};

/// The longest `user:password` line. Any login then fits in the little that a connection may send
/// before it has logged in.
pub const MAX_LINE_BYTES: usize = 1024;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

type Digest = [u8; SHA256_OUTPUT_LEN];

/// Clones share the passwords, so a reload reaches them all.
#[derive(Clone)]
pub struct Passwords {
    digests: Arc<RwLock<Vec<Digest>>>,
    /// Absolute, since a daemon changes its folder.
    path: Option<PathBuf>,
}

impl Passwords {
    pub fn load(path: &Path) -> Result<Self, String> {
        Ok(Self { digests: Arc::new(read(path)?.into()), path: std::path::absolute(path).ok() })
    }

    pub fn parse(file: &[u8]) -> Result<Self, String> {
        Ok(Self { digests: Arc::new(digests(file)?.into()), path: None })
    }

    /// Reads the file again, and logs whether that worked. Connections that have logged in stay so.
    pub fn reload(&self) {
        match self.path.as_deref().map(|path| check_rereadable(path).and_then(|()| read(path))) {
            Some(Ok(new)) => {
                let count = new.len();
                *self.digests.write().expect("no holder panics") = new;
                log::info!("read the passwords again, and found {count}");
            }
            Some(Err(reason)) => log::warn!("keeping the old passwords: {reason}"),
            None => {}
        }
    }

    pub fn check(&self, user: &[u8], password: &[u8]) -> bool {
        let (attempt, digests) = (digest(user, password), self.digests.read().expect("no holder panics"));
        let matches = digests.iter().map(|known| known.ct_eq(&attempt));
        matches.fold(Choice::from(0), |any, this| any | this).into()
    }
}

impl fmt::Debug for Passwords {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Passwords").field("path", &self.path).finish_non_exhaustive()
    }
}

fn read(path: &Path) -> Result<Vec<Digest>, String> {
    read_with(path, digests)
}

fn read_with<T>(path: &Path, parse: impl FnOnce(&[u8]) -> Result<T, String>) -> Result<T, String> {
    read_secret(path)
        .map_err(|error| error.to_string())
        .and_then(|file| parse(&file))
        .map_err(|reason| format!("cannot use the password file {}: {reason}", path.display()))
}

/// The user and password that a replica logs in with.
pub fn first_login(path: &Path) -> Result<[Vec<u8>; 2], String> {
    read_with(path, |file| Ok(logins(file)?[0].map(<[u8]>::to_vec)))
}

fn digests(file: &[u8]) -> Result<Vec<Digest>, String> {
    Ok(logins(file)?.into_iter().map(|[user, password]| digest(user, password)).collect())
}

/// Clients send passwords as bytes, so the file is never decoded.
fn logins(file: &[u8]) -> Result<Vec<[&[u8]; 2]>, String> {
    let mut logins = Vec::new();
    for (index, line) in file.split(|&byte| byte == b'\n').enumerate() {
        // Files that were joined with `cat` have a mark where each began.
        let line = line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line);
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        if matches!(line.trim_ascii_start(), [] | [b'#', ..]) {
            continue;
        }
        let (user, password) = split_line(line).map_err(|fault| format!("line {} {fault}", index + 1))?;
        logins.push([user, password]);
    }
    if logins.is_empty() {
        return Err("it has no user:password line".to_owned());
    }
    Ok(logins)
}

fn split_line(line: &[u8]) -> Result<(&[u8], &[u8]), String> {
    if line.contains(&0) || line.contains(&b'\r') {
        return Err("holds a NUL or a lone CR; save the file as UTF-8 with LF or CRLF".to_owned());
    }
    if line.len() > MAX_LINE_BYTES {
        return Err(format!("is longer than {MAX_LINE_BYTES} bytes"));
    }
    let colon = memchr::memchr(b':', line).ok_or("has no colon between user and password")?;
    let (user, password) = (&line[..colon], &line[colon + 1..]);
    let fault = if user.is_empty() || password.is_empty() {
        "has an empty user or password"
    } else if user.iter().any(u8::is_ascii_whitespace) {
        // The text protocol sends `user password`, so it could never name this user.
        "has white space in the user name"
    } else if password.trim_ascii() != password {
        // It may be a slip or part of the secret, and either guess would lock someone out.
        "has white space before or after the password"
    } else {
        return Ok((user, password));
    };
    Err(fault.to_owned())
}

fn digest(user: &[u8], password: &[u8]) -> Digest {
    let mut context = Context::new(&SHA256);
    // The length keeps `ab`, `c` apart from `a`, `bc`.
    context.update(&user.len().to_le_bytes());
    context.update(user);
    context.update(password);
    let digest = context.finish();
    digest.as_ref().try_into().expect("SHA-256 has one length")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_file_reads_the_same_however_it_was_saved() {
        let files = [
            "app:合言葉 é\nweb:a:b\n",
            "app:合言葉 é\r\nweb:a:b\r\n",
            "app:合言葉 é\nweb:a:b",
            "\n\napp:合言葉 é\n \t\r\nweb:a:b\n\n",
            "\u{feff}app:合言葉 é\nweb:a:b\n",
            "\u{feff}app:合言葉 é\r\n\u{feff}web:a:b",
            "# users\napp:合言葉 é\n#old:secret\nweb:a:b\n",
        ];
        let attempts = [
            ("app", "合言葉 é", true),
            ("web", "a:b", true),
            ("app", "a:b", false),
            ("web", "a:b\r", false),
            ("web", "a:", false),
            ("web:a", "b", false),
            ("weba", ":b", false),
            ("#old", "secret", false),
            ("", "", false),
        ];
        for file in files {
            let passwords = Passwords::parse(file.as_bytes()).unwrap();
            for (user, password, expected) in attempts {
                let accepted = passwords.check(user.as_bytes(), password.as_bytes());
                assert_eq!(accepted, expected, "{user:?} {password:?} in {file:?}");
            }
        }
    }

    #[test]
    fn a_bad_file_is_refused_by_line_without_quoting_it() {
        let long = format!("a:secret{}", "x".repeat(MAX_LINE_BYTES));
        let cases = [
            ("", "no user:password line"),
            ("\n# a:secret\n", "no user:password line"),
            ("a:b\nsecret\n", "line 2 has no colon"),
            (":secret", "line 1 has an empty user"),
            ("secret:", "line 1 has an empty user or password"),
            ("a :secret", "white space in the user name"),
            ("a:secret \n", "white space before or after"),
            ("a:secret\rb:secret\r", "lone CR"),
            ("a\0:\0s\0", "UTF-8"),
            (&long, "longer than 1024 bytes"),
        ];
        for (file, expected) in cases {
            let message = Passwords::parse(file.as_bytes()).unwrap_err();
            assert!(message.contains(expected), "{file:?}: {message}");
            assert!(!message.contains("secret"), "{file:?}: {message}");
        }
    }
}
