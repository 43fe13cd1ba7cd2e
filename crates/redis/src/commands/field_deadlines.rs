//! The commands about the deadlines of a hash's fields.

use bytes::Bytes;

use super::{
    args::{SYNTAX, integer, invalid_expiry, word},
    keys::Conditions,
};
use crate::{
    data::{Entry, Keyspace, Result, refuse},
    resp::Reply,
};

const WRONG_COUNT: &str = "ERR numfields should be greater than 0 and match the provided number of fields";
const NO_FIELD: i64 = -2;
const NO_DEADLINE: i64 = -1;

/// Splits `args` into the options before `FIELDS count`, and the fields after it, which take `width` arguments each.
fn split(args: &[Bytes], width: usize) -> (Option<&[Bytes]>, Result<&[Bytes]>) {
    match args[..args.len() - 1].iter().position(|arg| word(arg) == "fields") {
        Some(place) => (Some(&args[..place]), counted(&args[place + 1..], width, WRONG_COUNT)),
        None => (None, refuse(WRONG_COUNT)),
    }
}

fn counted<'a>(args: &'a [Bytes], width: usize, error: &str) -> Result<&'a [Bytes]> {
    let is_right = integer(&args[0])?.checked_mul(width as i64) == Some(args.len() as i64 - 1);
    if is_right && args.len() > 1 { Ok(&args[1..]) } else { refuse(error) }
}

fn deadline(
    space: &Keyspace<'_>,
    command: &[u8],
    amount: &[u8],
    unit_ms: i64,
    is_relative: bool,
) -> Result<u64> {
    let millis = Some(integer(amount)?).filter(|&amount| amount >= 0).and_then(|it| it.checked_mul(unit_ms));
    let deadline = millis.and_then(|it| it.checked_add(if is_relative { space.now as i64 } else { 0 }));
    // Zero would mean never.
    Ok(deadline.ok_or_else(|| invalid_expiry(command))?.max(1) as u64)
}

/// Gives each field the deadline, or with zero takes its deadline away, if `allows` its present one. Gives the present
/// value of each and whether it was allowed, or `None` for one that does not exist.
fn change(
    space: &mut Keyspace<'_>,
    entry: &mut Entry,
    fields: &[Bytes],
    deadline: u64,
    allows: impl Fn(u64) -> bool,
) -> Result<Vec<Option<(Bytes, bool)>>> {
    entry.hash()?;
    fields.iter().try_for_each(|field| space.check_member(field))?;
    let one = |field: &Bytes| {
        let Some(row) = space.live_field(&entry.hash()?, field)? else { return Ok(None) };
        let is_allowed = allows(row.deadline);
        if is_allowed && (1..=space.expiry_time()).contains(&deadline) {
            space.remove_fields(entry, &[row.field])?;
        } else if is_allowed {
            space.put_fields(entry, &[(row.field, row.value.clone(), Some(deadline))])?;
        }
        Ok(Some((row.value, is_allowed)))
    };
    fields.iter().map(one).collect()
}

fn codes(changed: Vec<Option<(Bytes, bool)>>, if_allowed: i64, if_not: i64) -> Reply {
    Reply::array(
        changed.iter().map(|it| it.as_ref().map_or(NO_FIELD, |it| if it.1 { if_allowed } else { if_not })),
    )
}

pub fn hexpire<const UNIT_MS: i64, const RELATIVE: bool>(
    space: &mut Keyspace<'_>,
    args: &[Bytes],
) -> Result<Reply> {
    let (options, fields) = split(&args[3..], 1);
    let (conditions, fields) = (Conditions::parse(options.unwrap_or_default())?, fields?);
    let mut entry = space.entry(&args[1])?;
    let deadline = deadline(space, &args[0], &args[2], UNIT_MS, RELATIVE)?;
    let changed = change(space, &mut entry, fields, deadline, |old| conditions.allow(old, deadline as i64))?;
    Ok(codes(changed, if deadline <= space.expiry_time() { 2 } else { 1 }, 0))
}

pub fn hpersist(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let (fields, mut entry) = (counted(&args[3..], 1, WRONG_COUNT)?, space.entry(&args[1])?);
    Ok(codes(change(space, &mut entry, fields, 0, |old| old != 0)?, 1, NO_DEADLINE))
}

pub fn httl<const UNIT_MS: u64, const RELATIVE: bool>(
    space: &mut Keyspace<'_>,
    args: &[Bytes],
) -> Result<Reply> {
    let (fields, hash) = (counted(&args[3..], 1, SYNTAX)?, space.entry(&args[1])?.hash()?);
    let since = if RELATIVE { space.local_now } else { 0 };
    let one = |field: &Bytes| {
        Ok(match space.live_field(&hash, field)?.map(|row| row.deadline) {
            None => NO_FIELD,
            Some(0) => NO_DEADLINE,
            Some(deadline) => ((deadline.saturating_sub(since) + UNIT_MS / 2) / UNIT_MS) as i64,
        })
    };
    fields.iter().map(one).collect::<Result<Vec<_>>>().map(Reply::array)
}

/// The options of HSETEX and HGETEX. Of each group, one may be repeated but not contradicted.
#[derive(Default)]
struct Options<'a> {
    expiry: Option<String>,
    amount: Option<&'a Bytes>,
    on_key: Option<String>,
    on_fields: Option<String>,
}

impl<'a> Options<'a> {
    fn parse(args: &'a [Bytes], is_set: bool) -> Result<Self> {
        let (mut options, mut args) = (Self::default(), args.iter());
        while let Some(name) = args.next().map(|arg| word(arg)) {
            let group = match (name.as_str(), is_set) {
                ("ex" | "px" | "exat" | "pxat", _) => {
                    options.amount = Some(args.next().ok_or(SYNTAX)?);
                    &mut options.expiry
                }
                ("keepttl", true) | ("persist", false) => &mut options.expiry,
                ("nx" | "xx", true) => &mut options.on_key,
                ("fnx" | "fxx", true) => &mut options.on_fields,
                _ => return refuse(SYNTAX),
            };
            if *group.get_or_insert_with(|| name.clone()) != name {
                return refuse(SYNTAX);
            }
        }
        Ok(options)
    }

    fn deadline(&self, space: &Keyspace<'_>, command: &[u8]) -> Result<Option<u64>> {
        let name = self.expiry.as_deref().unwrap_or_default();
        let unit_ms = if name.starts_with('p') { 1 } else { 1000 };
        self.amount.map(|amount| deadline(space, command, amount, unit_ms, !name.ends_with("at"))).transpose()
    }
}

pub fn hgetex(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let (options, fields) = split(&args[2..], 1);
    let (options, fields) = (Options::parse(options.unwrap_or_default(), false)?, fields?);
    let mut entry = space.entry(&args[1])?;
    entry.hash()?;
    let deadline = options.deadline(space, &args[0])?.unwrap_or(0);
    let changed =
        change(space, &mut entry, fields, deadline, |old| options.expiry.is_some() && old != deadline)?;
    Ok(Reply::array(changed.into_iter().map(|it| it.map(|(value, _)| value))))
}

pub fn hsetex(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let (options, pairs) = split(&args[2..], 2);
    let (options, pairs) = (Options::parse(options.unwrap_or_default(), true)?, pairs?.as_chunks().0);
    let mut entry = space.entry(&args[1])?;
    let hash = entry.hash()?;
    let fails = |condition: &Option<String>, exists: bool| {
        condition.as_ref().is_some_and(|it| it.ends_with("xx") != exists)
    };
    if fails(&options.on_key, entry.exists()) {
        return Ok(false.into());
    }
    let deadline = options.deadline(space, &args[0])?;
    for [field, _] in pairs {
        if fails(&options.on_fields, space.field(&hash, field)?.is_some()) {
            return Ok(false.into());
        }
    }
    if deadline.is_some_and(|deadline| deadline <= space.expiry_time()) {
        space.remove_fields(&mut entry, &pairs.iter().map(|[field, _]| field.clone()).collect::<Vec<_>>())?;
    } else {
        let deadline = deadline.or(options.expiry.is_none().then_some(0));
        let fields: Vec<_> =
            pairs.iter().map(|[field, value]| (field.clone(), value.clone(), deadline)).collect();
        space.put_fields(&mut entry, &fields)?;
    }
    Ok(true.into())
}
