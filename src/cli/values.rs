//! Reads the values of single flags.
//!
//! Helm charts pass `"-m 8192"` as one argument, so every value may start with a space.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::str::FromStr;

pub const DEFAULT_PORT: u16 = 11211;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;

pub fn text(value: &str) -> Result<String, String> {
    Ok(value.trim().to_owned())
}

/// Paths are made absolute at once, because a daemon leaves its working directory.
pub fn path(value: &str) -> Result<PathBuf, String> {
    crate::text_file::absolute(value.trim_start().as_ref()).map_err(|error| error.to_string())
}

pub fn between<T>(min: T, max: T) -> impl Fn(&str) -> Result<T, String> + Clone
where
    T: FromStr + PartialOrd + Copy + std::fmt::Display,
{
    move |value| {
        let number = value.trim().parse().ok();
        number
            .filter(|number| (min..=max).contains(number))
            .ok_or_else(|| format!("expected a whole number from {min} to {max}"))
    }
}

pub fn port(value: &str) -> Result<u16, String> {
    between(0, u16::MAX)(value)
}

pub fn file_mode(value: &str) -> Result<u32, String> {
    let mode = u32::from_str_radix(value.trim(), 8).ok();
    mode.filter(|&mode| mode <= 0o777).ok_or_else(|| "expected permissions in octal, such as 660".to_owned())
}

/// A number of bytes with an optional `k`, `m` or `g`. A bare number counts in `bare_unit`.
fn size(value: &str, bare_unit: usize) -> Option<usize> {
    let value = value.trim().to_ascii_lowercase();
    let digits = value.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let unit = match &value[digits.len()..] {
        "" => bare_unit,
        "k" | "kb" | "kib" => KIB,
        "m" | "mb" | "mib" => MIB,
        "g" | "gb" | "gib" => GIB,
        _ => return None,
    };
    digits.parse::<usize>().ok()?.checked_mul(unit)
}

pub fn memory_limit(value: &str) -> Result<usize, String> {
    size(value, MIB)
        .filter(|&bytes| bytes >= MIB)
        .ok_or_else(|| "expected a number of MiB, at least 1, or a size such as 4g".to_owned())
}

pub fn item_limit(value: &str) -> Result<usize, String> {
    size(value, 1)
        .filter(|bytes| (KIB..=GIB).contains(bytes))
        .ok_or_else(|| "expected a size from 1k to 1024m".to_owned())
}

/// Resolves `HOST`, `HOST:PORT`, a bare IPv6 address or one in brackets.
pub fn addresses(value: &str, default_port: u16) -> Result<Vec<SocketAddr>, String> {
    let value = value.trim();
    let unbracketed = value.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    let resolved = match unbracketed.unwrap_or(value).parse::<IpAddr>() {
        Ok(ip) => return Ok(vec![SocketAddr::new(ip, default_port)]),
        Err(_) if value.contains(':') => value.to_socket_addrs(),
        Err(_) => (value, default_port).to_socket_addrs(),
    };
    match resolved {
        Ok(addresses) => Ok(addresses.collect()),
        Err(error) => Err(format!("cannot use the address {value:?}: {error}")),
    }
}

/// `HOST:PORT`, or a bare `PORT` on loopback.
pub fn address_with_port(value: &str) -> Result<SocketAddr, String> {
    if let Ok(port) = port(value) {
        return Ok(SocketAddr::from(([127, 0, 0, 1], port)));
    }
    let first = value.trim().to_socket_addrs().map(|mut all| all.next());
    first.ok().flatten().ok_or_else(|| "expected PORT or HOST:PORT".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_suffixes_and_stay_in_range() {
        let cases = [
            ("64", Some(64 * MIB), None),
            (" 8192", Some(8 * GIB), Some(8192)),
            (" 5m", Some(5 * MIB), Some(5 * MIB)),
            ("512K", None, Some(512 * KIB)),
            ("4GiB", Some(4 * GIB), None),
            ("0", None, None),
            ("-1", None, None),
            ("1.5g", None, None),
            ("m", None, None),
            ("99999999999999999g", None, None),
        ];
        for (value, memory, item) in cases {
            assert_eq!(memory_limit(value).ok(), memory, "-m {value:?}");
            assert_eq!(item_limit(value).ok(), item, "-I {value:?}");
        }
    }

    #[test]
    fn addresses_take_the_default_port_unless_they_name_one() {
        let cases = [
            (" 127.0.0.1", Some("127.0.0.1:7")),
            ("127.0.0.1:9", Some("127.0.0.1:9")),
            ("::1", Some("[::1]:7")),
            ("[::1]", Some("[::1]:7")),
            ("[::1]:9", Some("[::1]:9")),
            ("127.0.0.1:70000", None),
        ];
        for (value, expected) in cases {
            let first = addresses(value, 7).ok().map(|all| all[0].to_string());
            assert_eq!(first.as_deref(), expected, "{value:?}");
        }
    }
}
