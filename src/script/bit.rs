//! The `bit` library: operations on 32-bit integers, which Lua 5.1 lacks.

use mlua::{Lua, Result, Table, Variadic};

fn to_bits(number: f64) -> i32 {
    number.round_ties_even() as i64 as i32
}

pub fn library(lua: &Lua) -> Result<Table> {
    let unary = |apply: fn(i32) -> i32| lua.create_function(move |_, number| Ok(apply(to_bits(number))));
    let shift = |apply: fn(i32, u32) -> i32| {
        lua.create_function(move |_, (number, by)| Ok(apply(to_bits(number), to_bits(by) as u32 % 32)))
    };
    let fold = |apply: fn(i32, i32) -> i32| {
        lua.create_function(move |_, (first, rest): (f64, Variadic<f64>)| {
            Ok(rest.into_iter().map(to_bits).fold(to_bits(first), apply))
        })
    };
    // A negative width asks for capitals.
    let tohex = lua.create_function(|_, (number, width): (f64, Option<f64>)| {
        let (digits, width) = (format!("{:08x}", to_bits(number)), width.map_or(8, to_bits));
        let digits = &digits[8 - width.unsigned_abs().min(8) as usize..];
        Ok(if width < 0 { digits.to_uppercase() } else { digits.into() })
    });
    lua.create_table_from([
        ("tobit", unary(|bits| bits)?),
        ("bnot", unary(|bits| !bits)?),
        ("bswap", unary(i32::swap_bytes)?),
        ("band", fold(|a, b| a & b)?),
        ("bor", fold(|a, b| a | b)?),
        ("bxor", fold(|a, b| a ^ b)?),
        ("lshift", shift(|bits, by| bits << by)?),
        ("rshift", shift(|bits, by| (bits as u32 >> by) as i32)?),
        ("arshift", shift(|bits, by| bits >> by)?),
        ("rol", shift(i32::rotate_left)?),
        ("ror", shift(i32::rotate_right)?),
        ("tohex", tohex?),
    ])
}
