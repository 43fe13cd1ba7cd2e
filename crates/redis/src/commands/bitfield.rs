//! BITFIELD and BITFIELD_RO: integers of any width, at any bit of a string.

use bytes::Bytes;
use shardwright_rows::Level;

use super::{
    args::{SYNTAX, integer, word},
    bits::{BAD_OFFSET, offset_within_limit},
};
use crate::{
    data::{Entry, Keyspace, Result, refuse},
    resp::{self, Reply},
};

#[derive(Clone, Copy)]
enum Overflow {
    Wrap,
    Saturate,
    Fail,
}

struct Operation {
    is_signed: bool,
    width: usize,
    offset: usize,
    /// The operand, and whether it is added.
    write: Option<(i64, bool)>,
    overflow: Overflow,
}

impl Operation {
    fn parse(level: Level, kind: &[u8], offset: &[u8], overflow: Overflow) -> Result<Self> {
        let is_signed = kind.first().is_some_and(|it| it.eq_ignore_ascii_case(&b'i'));
        let width = match kind {
            [b'i' | b'u' | b'I' | b'U', digits @ ..] => {
                resp::integer(digits).filter(|it| (1..64 + i64::from(is_signed)).contains(it))
            }
            _ => None,
        };
        let width = width.ok_or("ERR Invalid bitfield type. Use something like i16 u8. Note that u64 is not supported but i64 is.")?;
        let offset = match offset.strip_prefix(b"#") {
            Some(place) => resp::integer(place).and_then(|place| place.checked_mul(width)),
            None => resp::integer(offset),
        };
        Ok(Self {
            is_signed,
            width: width as usize,
            offset: offset_within_limit(level, offset)?,
            write: None,
            overflow,
        })
    }

    fn end_byte(&self) -> usize {
        (self.offset + self.width).div_ceil(8)
    }

    /// The lowest `width` bits of `bits`, as a number.
    fn wrap(&self, bits: i128) -> i128 {
        let unused = 128 - self.width;
        if self.is_signed {
            bits << unused >> unused
        } else {
            ((bits << unused).cast_unsigned() >> unused).cast_signed()
        }
    }

    fn run(&self, space: &mut Keyspace<'_>, entry: &mut Entry) -> Result<Reply> {
        let (start, len) = (self.offset / 8, entry.text_len()?.unwrap_or(0));
        let mut window = [0; 16];
        let stored = space.text_range(entry, start.min(len)..self.end_byte().min(len))?;
        window[..stored.len()].copy_from_slice(&stored);
        let (bits, shift) = (u128::from_be_bytes(window), 128 - self.offset % 8 - self.width);
        let old = self.wrap((bits >> shift).cast_signed());
        let Some((operand, adds)) = self.write else { return Ok(Reply::Integer(old as i64)) };

        let exact = match (adds, self.is_signed) {
            (true, _) => old + i128::from(operand),
            (false, true) => operand.into(),
            (false, false) => operand.cast_unsigned().into(),
        };
        let highest = (1 << (self.width - usize::from(self.is_signed))) - 1;
        let new = match self.overflow {
            Overflow::Saturate => exact.clamp(if self.is_signed { -highest - 1 } else { 0 }, highest),
            Overflow::Fail if self.wrap(exact) != exact => return Ok(Reply::Null),
            _ => self.wrap(exact),
        };
        let mask = ((1 << self.width) - 1) << shift;
        if new != old {
            let bits = (bits & !mask) | ((new.cast_unsigned() << shift) & mask);
            space.write_text(entry, start, &bits.to_be_bytes()[..self.end_byte() - start])?;
        }
        Ok(Reply::Integer(if adds { new } else { old } as i64))
    }
}

pub fn bitfield<const MAY_WRITE: bool>(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let (mut operations, mut overflow, mut rest) = (Vec::new(), Overflow::Wrap, &args[2..]);
    while let [name, after @ ..] = rest {
        rest = match (word(name).as_str(), after) {
            ("get", [kind, offset, rest @ ..]) => {
                operations.push(Operation::parse(space.level(), kind, offset, overflow)?);
                rest
            }
            (name @ ("set" | "incrby"), [kind, offset, operand, rest @ ..]) => {
                let operation = Operation::parse(space.level(), kind, offset, overflow)?;
                operations
                    .push(Operation { write: Some((integer(operand)?, name == "incrby")), ..operation });
                rest
            }
            ("overflow", [how, rest @ ..]) => {
                overflow = match word(how).as_str() {
                    "wrap" => Overflow::Wrap,
                    "sat" => Overflow::Saturate,
                    "fail" => Overflow::Fail,
                    _ => return refuse("ERR Invalid OVERFLOW type specified"),
                };
                rest
            }
            _ => return refuse(SYNTAX),
        };
    }
    let end = operations.iter().filter(|it| it.write.is_some()).map(Operation::end_byte).max();
    if end.is_some() && !MAY_WRITE {
        return refuse("ERR BITFIELD_RO only supports the GET subcommand");
    }
    let mut entry = space.entry(&args[1])?;
    let len = entry.text_len()?.unwrap_or(0);
    if let Some(end) = end.filter(|&end| end > len) {
        offset_within_limit(space.level(), Some(end as i64 * 8 - 1)).or(Err(BAD_OFFSET))?;
        space.write_text(&mut entry, end - 1, &[0])?;
    }
    operations
        .iter()
        .map(|operation| operation.run(space, &mut entry))
        .collect::<Result<_>>()
        .map(Reply::Array)
}
