//! DUMP and RESTORE.

use bytes::Bytes;

use super::args::{SYNTAX, integer, invalid_expiry, word};
use crate::{
    data::{BAD_DATA, Failure, Keyspace, Result, refuse},
    rdb::{self, Payload},
    resp::Reply,
};

pub const WRONG_PAYLOAD: &str = "ERR DUMP payload version or checksum are wrong";

pub fn dump(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let entry = space.entry(&args[1])?;
    let parts = space.parts(&entry)?;
    Ok((!parts.is_empty()).then(|| rdb::payload(&parts)).into())
}

pub fn restore(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let (mut replaces, mut is_absolute, mut usage, mut options) = (false, false, None, args[4..].iter());
    while let Some(option) = options.next() {
        match word(option).as_str() {
            "replace" => replaces = true,
            "absttl" => is_absolute = true,
            // They are for eviction, so they are only checked.
            name @ ("idletime" | "freq") if *usage.get_or_insert(name == "freq") == (name == "freq") => {
                match (name, integer(options.next().ok_or(SYNTAX)?)?) {
                    ("idletime", ..0) => return refuse("ERR Invalid IDLETIME value, must be >= 0"),
                    ("freq", ..0 | 256..) => {
                        return refuse("ERR Invalid FREQ value, must be >= 0 and <= 255");
                    }
                    _ => {}
                }
            }
            _ => return refuse(SYNTAX),
        }
    }
    let mut entry = space.entry(&args[1])?;
    if entry.exists() && !replaces {
        return refuse("BUSYKEY Target key name already exists.");
    }
    let time = u64::try_from(integer(&args[2])?).or(Err("ERR Invalid TTL value, must be >= 0"))?;
    let payload = Payload::open(&args[3]).ok_or(WRONG_PAYLOAD)?;
    let deadline = if time == 0 || is_absolute { time } else { time + space.now };
    i64::try_from(deadline).map_err(|_| invalid_expiry(&args[0]))?;
    // It may be compressed a hundredfold, and then must not hold up other commands.
    space.spend(args[3].len() as u64 >> 4)?;
    let parts = payload.parts().map_err(|why| Failure::Refused(format!("{BAD_DATA}: {why}")))?;
    space.spend(parts.iter().map(|part| part.size() as u64).sum::<u64>() >> 10)?;
    space.check_parts(&parts)?;
    space.remove(&mut entry)?;
    if deadline == 0 || deadline > space.expiry_time() {
        space.store_parts(&mut entry, parts, deadline)?;
    }
    Ok(Reply::OK)
}
