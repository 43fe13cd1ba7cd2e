//! Reading arguments, with Valkey's errors.

use std::ops::Range;

use bytes::Bytes;

use crate::{
    data::{Failure, Result, refuse},
    resp::{self, double},
};

pub const SYNTAX: &str = "ERR syntax error";
pub const NOT_AN_INTEGER: &str = "ERR value is not an integer or out of range";

pub const NOT_A_FLOAT: &str = "ERR value is not a valid float";
pub const NOT_POSITIVE: &str = "ERR value is out of range, must be positive";
pub const NO_SUCH_KEY: &str = "ERR no such key";

pub fn integer(arg: &[u8]) -> Result<i64> {
    Ok(resp::integer(arg).ok_or(NOT_AN_INTEGER)?)
}

/// An option or a subcommand, in lower case. Anything too long to be one comes back empty.
pub fn word(arg: &[u8]) -> String {
    if arg.len() > 32 { String::new() } else { String::from_utf8_lossy(arg).to_ascii_lowercase() }
}

/// The start of an argument, to quote in an error.
pub fn excerpt(arg: &[u8], bytes: usize) -> String {
    let text = arg.split(|&byte| byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(&text[..bytes.min(text.len())]).into_owned()
}

pub fn wrong_arity(command: &str) -> String {
    format!("ERR wrong number of arguments for '{command}' command")
}

pub fn invalid_expiry(command: &[u8]) -> Failure {
    Failure::Refused(format!("ERR invalid expire time in '{}' command", word(command)))
}

/// An integer that is `least` or more. Anything else gets `error`.
pub fn at_least(arg: &[u8], least: u64, error: &str) -> Result<u64> {
    Ok(resp::integer(arg).and_then(|it| u64::try_from(it).ok()).filter(|&it| it >= least).ok_or(error)?)
}

/// An integer whose negation is one too.
pub fn signed(arg: &[u8]) -> Result<i64> {
    match integer(arg)? {
        i64::MIN => {
            refuse(format!("ERR value is out of range, value must between {} and {}", -i64::MAX, i64::MAX))
        }
        number => Ok(number),
    }
}

pub fn float(arg: &[u8]) -> Result<f64> {
    Ok(double::parse(arg).ok_or(NOT_A_FLOAT)?)
}

/// The ranks from `first` to `last`, of `len`. A negative one counts from the end.
pub fn ranks(first: i64, last: i64, len: u64) -> Range<u64> {
    let from_start = |index: i64| if index < 0 { index + len as i64 } else { index };
    let start = from_start(first).clamp(0, len as i64);
    start as u64..from_start(last).saturating_add(1).clamp(start, len as i64) as u64
}

/// Whether it is the second of two words.
pub fn choice(arg: &[u8], words: [&str; 2]) -> Result<bool> {
    Ok(words.iter().position(|it| *it == word(arg)).ok_or(SYNTAX)? == 1)
}

/// A blocking command's timeout, in milliseconds. Zero is for ever.
pub fn timeout(arg: &[u8], now: u64) -> Result<u64> {
    match (double::parse(arg).ok_or("ERR timeout is not a float or out of range")? * 1000.0).ceil() {
        millis if millis < 0.0 => refuse("ERR timeout is negative"),
        millis if millis >= (i64::MAX as u64 - now) as f64 => refuse("ERR timeout is out of range"),
        millis => Ok(millis as u64),
    }
}

/// The arguments of LMPOP and its like, from the number of keys on: the keys, which of two `ends`, and the count.
pub fn multi_pop<'a>(args: &'a [Bytes], ends: [&str; 2]) -> Result<(&'a [Bytes], bool, u64)> {
    let count = at_least(&args[0], 1, "ERR numkeys should be greater than 0")?;
    let Some((keys, [end, options @ ..])) = args[1..].split_at_checked(count as usize) else {
        return refuse(SYNTAX);
    };
    let end = choice(end, ends)?;
    match options {
        [] => Ok((keys, end, 1)),
        [option, count, rest @ ..] if word(option) == "count" => {
            let count = at_least(count, 1, "ERR count should be greater than 0")?;
            if rest.is_empty() { Ok((keys, end, count)) } else { refuse(SYNTAX) }
        }
        _ => refuse(SYNTAX),
    }
}

pub fn unknown_subcommand(command: &str, given: &[u8]) -> String {
    format!("ERR unknown subcommand '{}'. Try {command} HELP.", excerpt(given, 128))
}
