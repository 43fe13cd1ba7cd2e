//! `bit`: operations on numbers as 32 bits, with signed results.

use mlua::{Lua, Result, Table, Variadic};

use super::library::define;

fn bits(number: f64) -> i32 {
    number.round_ties_even().rem_euclid(4_294_967_296.0) as u32 as i32
}

pub(super) fn library(lua: &Lua) -> Result<Table> {
    let library = lua.create_table()?;
    let of_one = |name, operation: fn(i32) -> i32| {
        define(lua, &library, name, move |_, number| Ok(operation(bits(number))))
    };
    of_one("tobit", |bits| bits)?;
    of_one("bnot", |bits| !bits)?;
    of_one("bswap", i32::swap_bytes)?;

    let of_many = |name, operation: fn(i32, i32) -> i32| {
        define(lua, &library, name, move |_, (first, rest): (f64, Variadic<f64>)| {
            Ok(rest.into_iter().map(bits).fold(bits(first), operation))
        })
    };
    of_many("band", |a, b| a & b)?;
    of_many("bor", |a, b| a | b)?;
    of_many("bxor", |a, b| a ^ b)?;

    let shift = |name, operation: fn(i32, u32) -> i32| {
        define(lua, &library, name, move |_, (number, places)| {
            Ok(operation(bits(number), bits(places) as u32 % 32))
        })
    };
    shift("lshift", |bits, places| bits << places)?;
    shift("rshift", |bits, places| (bits as u32 >> places) as i32)?;
    shift("arshift", |bits, places| bits >> places)?;
    shift("rol", i32::rotate_left)?;
    shift("ror", i32::rotate_right)?;

    // A negative number of digits asks for upper case.
    define(lua, &library, "tohex", |_, (number, digits): (f64, Option<f64>)| {
        let digits = digits.map_or(8, bits);
        let all = if digits < 0 { format!("{:08X}", bits(number)) } else { format!("{:08x}", bits(number)) };
        Ok(all[8 - digits.unsigned_abs().min(8) as usize..].to_owned())
    })?;
    Ok(library)
}
