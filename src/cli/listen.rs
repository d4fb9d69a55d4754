//! memcached's `-l`: addresses, each with what may stand before it. In full, one reads
//! `notls:proto[ascii]:tag[name]:HOST:PORT`.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use socket2::{Domain, Socket, Type};

use super::values;
use crate::config::Speaks;

/// What an address's prefix says of TLS.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TlsPrefix {
    Plain,
    /// `btls:`, whatever `ssl_verify_mode` is.
    WithoutClientCertificates,
    /// `mtls:`, likewise.
    WithClientCertificates,
}

#[derive(Debug, PartialEq)]
pub struct ListenEntry {
    pub addresses: Vec<SocketAddr>,
    pub tls: Option<TlsPrefix>,
    pub speaks: Option<Speaks>,
}

/// Reads the values of all the `-l` flags, which may hold lists.
pub fn entries(given: &[String], default_port: u16) -> Result<Vec<ListenEntry>, String> {
    let entries = given.iter().flat_map(|list| list.split([',', ';'])).map(str::trim).filter(|entry| !entry.is_empty());
    entries.map(|entry| parse_entry(entry, default_port)).collect()
}

fn parse_entry(entry: &str, default_port: u16) -> Result<ListenEntry, String> {
    const TLS: [(&str, TlsPrefix); 3] = [
        ("notls:", TlsPrefix::Plain),
        ("btls:", TlsPrefix::WithoutClientCertificates),
        ("mtls:", TlsPrefix::WithClientCertificates),
    ];
    let marked = TLS.into_iter().find_map(|(mark, tls)| Some((Some(tls), entry.strip_prefix(mark)?)));
    let (tls, mut rest) = marked.unwrap_or((None, entry));
    let speaks = match take_between(&mut rest, "proto[", "]:") {
        None => None,
        Some("negotiating") => Some(Speaks::Any),
        Some("ascii") => Some(Speaks::Text),
        Some("binary") => Some(Speaks::Binary),
        Some(other) => return Err(format!("-l proto[{other}]: expected ascii, binary or negotiating")),
    };
    // Only memcached's proxy reads a tag.
    take_between(&mut rest, "tag[", "]:").or_else(|| take_between(&mut rest, "tag_", "_:"));
    let mut addresses = match rest.strip_prefix("*:").map(values::port) {
        Some(port) => everywhere(port.map_err(|reason| format!("-l {rest}: {reason}"))?),
        None if rest == "*" => everywhere(default_port),
        None => values::addresses(rest, default_port)?,
    };
    // A container often has `localhost` as ::1 too, and no IPv6.
    if addresses.iter().any(SocketAddr::is_ipv4) && addresses.iter().any(SocketAddr::is_ipv6) && !has_ipv6() {
        addresses.retain(SocketAddr::is_ipv4);
    }
    Ok(ListenEntry { addresses, tls, speaks })
}

fn take_between<'a>(text: &mut &'a str, start: &str, end: &str) -> Option<&'a str> {
    let (inside, rest) = text.strip_prefix(start)?.split_once(end)?;
    *text = rest;
    Some(inside)
}

fn everywhere(port: u16) -> Vec<SocketAddr> {
    vec![(Ipv4Addr::UNSPECIFIED, port).into(), (Ipv6Addr::UNSPECIFIED, port).into()]
}

fn has_ipv6() -> bool {
    let loopback = SocketAddr::from((Ipv6Addr::LOCALHOST, 0));
    Socket::new(Domain::IPV6, Type::STREAM, None).and_then(|socket| socket.bind(&loopback.into())).is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_that_memcached_takes_is_read() {
        let (any_7, any_9) =
            if has_ipv6() { ("0.0.0.0:7 [::]:7", "0.0.0.0:9 [::]:9") } else { ("0.0.0.0:7", "0.0.0.0:9") };
        let cases = [
            ("*", any_7, None, None),
            ("*:9", any_9, None, None),
            ("notls:*:9", any_9, Some(TlsPrefix::Plain), None),
            ("127.0.0.1;127.0.0.2:9,;[::1];", "127.0.0.1:7 127.0.0.2:9 [::1]:7", None, None),
            ("proto[ascii]:127.0.0.1", "127.0.0.1:7", None, Some(Speaks::Text)),
            ("proto[negotiating]:[::1]:9", "[::1]:9", None, Some(Speaks::Any)),
            ("btls:tag_a_:127.0.0.1", "127.0.0.1:7", Some(TlsPrefix::WithoutClientCertificates), None),
            ("mtls:proto[binary]:tag[a]:::1", "[::1]:7", Some(TlsPrefix::WithClientCertificates), Some(Speaks::Binary)),
        ];
        for (given, expected, tls, speaks) in cases {
            let entries = entries(&[given.into()], 7).unwrap();
            let addresses: Vec<_> =
                entries.iter().flat_map(|entry| &entry.addresses).map(|at| at.to_string()).collect();
            assert_eq!((&*addresses.join(" "), entries[0].tls, entries[0].speaks), (expected, tls, speaks), "{given}");
        }
        for given in ["*:port", "proto[proxy]:127.0.0.1", "proto[]:127.0.0.1"] {
            assert!(entries(&[given.into()], 7).is_err(), "{given}");
        }
    }
}
