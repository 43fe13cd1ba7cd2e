//! Reading arguments, with Valkey's errors.

use crate::{
    data::{Failure, Result},
    resp,
};

pub const SYNTAX: &str = "ERR syntax error";
pub const NOT_AN_INTEGER: &str = "ERR value is not an integer or out of range";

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
