//! The encodings that put a whole small collection into one string. Each gives its items as text.

use std::{io, iter};

use bytes::{Buf, BufMut, Bytes};

use super::invalid;
use crate::resp;

const END: u8 = 0xff;

pub(super) trait Items: Iterator<Item = io::Result<Bytes>> {
    fn text(&mut self) -> io::Result<Bytes> {
        self.next().unwrap_or_else(|| Err(malformed()))
    }

    fn number(&mut self) -> io::Result<i64> {
        resp::integer(&self.text()?).ok_or_else(malformed)
    }
}

impl<I: Iterator<Item = io::Result<Bytes>>> Items for I {}

fn malformed() -> io::Error {
    invalid("a small collection is malformed")
}

fn take(bytes: &mut Bytes, length: usize) -> Option<Bytes> {
    (length <= bytes.len()).then(|| bytes.split_to(length))
}

fn integer(bytes: &mut Bytes, width: usize) -> Option<Bytes> {
    Some(bytes.try_get_int_le(width).ok()?.to_string().into())
}

/// Reads items after a header, up to the end mark.
fn items(mut bytes: Bytes, header: usize, item: fn(&mut Bytes) -> Option<Bytes>) -> impl Items {
    bytes.advance(header.min(bytes.len()));
    iter::from_fn(move || (bytes != [END][..]).then(|| item(&mut bytes).ok_or_else(malformed)))
}

/// Each item of a listpack is followed by its size, in digits of 7 bits. All but the first have their top bit set.
fn back_length(size: usize, digits: u32) -> impl Iterator<Item = u8> {
    (0..digits)
        .rev()
        .map(move |place| (size >> (7 * place)) as u8 & 0x7f | if place + 1 < digits { 0x80 } else { 0 })
}

fn digits_of(size: usize) -> u32 {
    size.ilog2() / 7 + 1
}

/// Servers before Valkey 9.1 put a zero before a size whose digits are all full.
fn skip_back_length(bytes: &mut Bytes, size: usize) -> Option<()> {
    let digits = digits_of(size) + u32::from(*bytes.first()? == 0);
    take(bytes, digits as usize)?.into_iter().eq(back_length(size, digits)).then_some(())
}

pub(super) fn listpack(bytes: Bytes) -> impl Items {
    items(bytes, 6, |bytes| {
        let (before, first) = (bytes.len(), bytes.try_get_u8().ok()?);
        let item = match first {
            0x00..0x80 => first.to_string().into(),
            0x80..0xc0 => take(bytes, (first & 0x3f).into())?,
            // The shifts spread the sign of its 13 bits.
            0xc0..0xe0 => {
                (i16::from_be_bytes([first, bytes.try_get_u8().ok()?]) << 3 >> 3).to_string().into()
            }
            0xe0..0xf0 => {
                let length = u16::from_be_bytes([first & 0x0f, bytes.try_get_u8().ok()?]);
                take(bytes, length.into())?
            }
            0xf0 => bytes.try_get_u32_le().ok().and_then(|length| take(bytes, length as usize))?,
            0xf1..=0xf4 => integer(bytes, [2, 3, 4, 8][usize::from(first - 0xf1)])?,
            _ => return None,
        };
        skip_back_length(bytes, before - bytes.len()).map(|()| item)
    })
}

pub(super) fn ziplist(bytes: Bytes) -> impl Items {
    items(bytes, 10, |bytes| {
        // The size of the item before.
        if bytes.try_get_u8().ok()? == 0xfe {
            take(bytes, 4)?;
        }
        let length = match bytes.try_get_u8().ok()? {
            first @ 0x00..0x40 => first.into(),
            first @ 0x40..0x80 => u16::from_be_bytes([first & 0x3f, bytes.try_get_u8().ok()?]).into(),
            0x80..0xc0 => bytes.try_get_u32().ok()? as usize,
            first @ 0xf1..=0xfd => return Some((first - 0xf1).to_string().into()),
            first => {
                let widths = [(0xfe, 1), (0xc0, 2), (0xf0, 3), (0xd0, 4), (0xe0, 8)];
                return integer(bytes, widths.iter().find(|(code, _)| *code == first)?.1);
            }
        };
        take(bytes, length)
    })
}

pub(super) fn intset(mut bytes: Bytes) -> io::Result<impl Items> {
    let (width, count) =
        bytes.try_get_u32_le().ok().zip(bytes.try_get_u32_le().ok()).ok_or_else(malformed)?;
    if ![2, 4, 8].contains(&width) || u64::from(width) * u64::from(count) != bytes.len() as u64 {
        return Err(malformed());
    }
    Ok(iter::from_fn(move || integer(&mut bytes, width as usize).map(Ok)))
}

#[derive(Default)]
pub(super) struct NewListpack {
    items: Vec<u8>,
    count: usize,
}

impl NewListpack {
    pub fn number(&mut self, number: i64) {
        match number {
            0..128 => self.push(&[number as u8], &[]),
            _ => self.push(&[0xf4], &number.to_le_bytes()),
        }
    }

    pub fn text(&mut self, text: &[u8]) {
        match text.len() {
            length @ ..64 => self.push(&[0x80 | length as u8], text),
            length => self.push(&[&[0xf0], &(length as u32).to_le_bytes()[..]].concat(), text),
        }
    }

    fn push(&mut self, header: &[u8], body: &[u8]) {
        let size = header.len() + body.len();
        [header, body].into_iter().for_each(|part| self.items.put_slice(part));
        self.items.extend(back_length(size, digits_of(size)));
        self.count += 1;
    }

    pub fn finish(self) -> Vec<u8> {
        let (size, count) = (self.items.len() as u32 + 7, self.count.min(u16::MAX.into()) as u16);
        [&size.to_le_bytes()[..], &count.to_le_bytes(), &self.items, &[END]].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_with_all_its_digits_full_is_read_in_both_forms_and_written_in_the_shorter() {
        let text = vec![b'a'; 16_378];
        let pack = |size: &[u8]| {
            let items = [&[0xf0, 0xfa, 0x3f, 0, 0], &text[..], size, &[0x81, b'b', 2, END]].concat();
            [&(items.len() as u32 + 6).to_le_bytes()[..], &[2, 0], &items].concat()
        };
        let read = |size| listpack(pack(size).into()).collect::<io::Result<Vec<_>>>().ok();
        let both = Some(vec![text.clone().into(), "b".into()]);
        assert!(
            read(&[0x7f, 0xff]) == both && read(&[0, 0xff, 0xff]) == both && read(&[0x7f, 0xfe]).is_none()
        );

        let mut written = NewListpack::default();
        [&text[..], b"b"].into_iter().for_each(|it| written.text(it));
        assert!(written.finish() == pack(&[0x7f, 0xff]));
    }
}
