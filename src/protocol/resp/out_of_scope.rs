//! The parts of Redis that ostia does not mean to have, so that a refusal can say which part a command belongs to.

use super::call::is;

/// Each part with its commands. A name that ends in a dot stands for all the commands of a module.
const PARTS: [(&str, &str); 7] = [
    (
        "streams",
        "xack xackdel xadd xautoclaim xcfgset xclaim xdel xdelex xgroup xidmprecord xinfo xlen xnack xpending xrange \
         xread xreadgroup xrevrange xsetid xtrim",
    ),
    (
        "geospatial indexes",
        "geoadd geodist geohash geopos georadius georadius_ro georadiusbymember georadiusbymember_ro geosearch \
         geosearchstore",
    ),
    ("HyperLogLog", "pfadd pfcount pfdebug pfmerge pfselftest"),
    ("functions", "fcall fcall_ro function"),
    (
        "modules",
        "module bf. cf. cms. ft. json. tdigest. topk. ts. vadd vcard vdim vemb vgetattr vinfo vismember vlinks \
         vrandmember vrange vrem vsetattr vsim",
    ),
    ("ACLs", "acl"),
    (
        "the expiry of hash fields",
        "hexpire hexpireat hexpiretime hgetex hpersist hpexpire hpexpireat hpexpiretime hpttl hsetex httl",
    ),
];

/// The part that has a command of this name.
#[cold]
pub fn part_with(name: &[u8]) -> Option<&'static str> {
    let stem = name.split_inclusive(|&byte| byte == b'.').next()?;
    PARTS.iter().find(|(_, names)| names.split(' ').any(|known| is(stem, known))).map(|&(part, _)| part)
}

/// The end of the error for a command of such a part. The start stays Redis's, since that is what clients look for
/// when they try a feature.
pub(super) fn reason(name: &[u8]) -> Option<String> {
    part_with(name).map(|part| format!(", as ostia does not support {part}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::resp::COMMANDS;

    #[test]
    fn a_name_finds_its_part_in_any_case() {
        let cases = [
            ("XADD", Some("streams")),
            ("Json.Set", Some("modules")),
            ("hpttl", Some("the expiry of hash fields")),
            ("json", None),
            ("xadd.", None),
            ("xad", None),
            ("", None),
        ];
        for (name, part) in cases {
            assert_eq!(part_with(name.as_bytes()), part, "{name:?}");
        }
        for command in COMMANDS {
            assert_eq!(part_with(command.name.as_bytes()), None, "{}", command.name);
        }
    }
}
