//! Adding to a number that is held as text, in a string or in a hash's field.

use bytes::Bytes;
use rustc_apfloat::Float;

use super::{
    args::{NOT_A_FLOAT, NOT_AN_INTEGER, integer},
    float::{self, Number},
};
use crate::{
    data::{Entry, Keyspace, Result, refuse},
    resp::{self, Reply},
};

/// The key's string, unless it is too long to be a number, in which case it comes back empty.
fn numeral(space: &mut Keyspace<'_>, entry: &Entry) -> Result<Option<Bytes>> {
    if entry.text_len()? > Some(float::MAX_TEXT_BYTES) { Ok(Some(Bytes::new())) } else { space.text(entry) }
}

fn add(old: Option<Bytes>, amount: i64, not_a_number: &str) -> Result<i64> {
    let old = old.map_or(Some(0), |text| resp::integer(&text)).ok_or(not_a_number)?;
    Ok(old.checked_add(amount).ok_or("ERR increment or decrement would overflow")?)
}

fn add_float(old: Option<Bytes>, amount: Option<Number>, not_a_number: &str) -> Result<Bytes> {
    let old = old.map_or(Some(Number::ZERO), |text| float::parse(&text)).ok_or(not_a_number)?;
    let sum = (old + amount.ok_or(NOT_A_FLOAT)?).value;
    if sum.is_finite() {
        Ok(float::format(sum).into())
    } else {
        refuse("ERR increment would produce NaN or Infinity")
    }
}

fn increment(space: &mut Keyspace<'_>, key: &Bytes, amount: i64) -> Result<Reply> {
    let mut entry = space.entry(key)?;
    let sum = add(numeral(space, &entry)?, amount, NOT_AN_INTEGER)?;
    let expires_at = entry.expires_at();
    space.set_text(&mut entry, sum.to_string().into(), expires_at)?;
    Ok(sum.into())
}

pub fn incr(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    increment(space, &args[1], 1)
}

pub fn decr(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    increment(space, &args[1], -1)
}

pub fn incrby(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    increment(space, &args[1], integer(&args[2])?)
}

pub fn decrby(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    increment(space, &args[1], integer(&args[2])?.checked_neg().ok_or("ERR decrement would overflow")?)
}

pub fn incrbyfloat(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let mut entry = space.entry(&args[1])?;
    let sum = add_float(numeral(space, &entry)?, float::parse(&args[2]), NOT_A_FLOAT)?;
    let expires_at = entry.expires_at();
    space.set_text(&mut entry, sum.clone(), expires_at)?;
    Ok(sum.into())
}

pub fn hincrby(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let amount = integer(&args[3])?;
    let mut entry = space.entry(&args[1])?;
    let sum = add(space.field(&entry.hash()?, &args[2])?, amount, "ERR hash value is not an integer")?;
    space.put_fields(&mut entry, &[(args[2].clone(), sum.to_string().into(), None)])?;
    Ok(sum.into())
}

pub fn hincrbyfloat(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let amount = float::parse(&args[3]).ok_or(NOT_A_FLOAT)?;
    if !amount.is_finite() {
        return refuse("ERR value is NaN or Infinity");
    }
    let mut entry = space.entry(&args[1])?;
    let sum =
        add_float(space.field(&entry.hash()?, &args[2])?, Some(amount), "ERR hash value is not a float")?;
    space.put_fields(&mut entry, &[(args[2].clone(), sum.clone(), None)])?;
    Ok(sum.into())
}
