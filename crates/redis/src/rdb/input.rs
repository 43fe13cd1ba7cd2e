//! The pieces that everything else is made of: lengths, numbers and strings.

use std::io::{self, Read};

use bytes::Bytes;
use crc::{Digest, Table};

use super::{CHECKSUM, ensure, invalid};

/// The two high bits of a length's first byte, when a string is a number or is compressed.
const SPECIAL: u8 = 3;

pub(super) struct Input<R> {
    pub source: R,
    pub version: u16,
    /// Of all that has been read.
    pub checksum: Digest<'static, u64, Table<16>>,
    max_string_bytes: u64,
    /// How much more its compressed strings may expand to, in all.
    pub room: u64,
}

impl<R: Read> Input<R> {
    pub fn new(source: R, version: u16, max_string_bytes: u64) -> Self {
        Self { source, version, checksum: CHECKSUM.digest(), max_string_bytes, room: u64::MAX }
    }

    pub fn array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.source.read_exact(&mut bytes)?;
        self.checksum.update(&bytes);
        Ok(bytes)
    }

    pub fn byte(&mut self) -> io::Result<u8> {
        self.array().map(|[byte]| byte)
    }

    /// Unix milliseconds, or zero for none.
    pub fn time(&mut self) -> io::Result<u64> {
        Ok(i64::from_le_bytes(self.array()?).max(0) as u64)
    }

    pub fn bytes(&mut self, length: u64) -> io::Result<Vec<u8>> {
        self.check_length(length)?;
        let mut bytes = Vec::with_capacity(length.min(1 << 16) as usize);
        if (&mut self.source).take(length).read_to_end(&mut bytes)? as u64 != length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        self.checksum.update(&bytes);
        Ok(bytes)
    }

    fn check_length(&self, length: u64) -> io::Result<()> {
        ensure(length <= self.max_string_bytes, "a string is longer than any that can be stored")
    }

    pub fn length(&mut self) -> io::Result<u64> {
        let first = self.byte()?;
        self.length_from(first)
    }

    fn length_from(&mut self, first: u8) -> io::Result<u64> {
        match first {
            0x00..0x40 => Ok(first.into()),
            0x40..0x80 => Ok(u16::from_be_bytes([first & 0x3f, self.byte()?]).into()),
            0x80 => Ok(u32::from_be_bytes(self.array()?).into()),
            0x81 => Ok(u64::from_be_bytes(self.array()?)),
            _ => Err(invalid("a length is malformed")),
        }
    }

    pub fn string(&mut self) -> io::Result<Bytes> {
        let first = self.byte()?;
        let number: i32 = match (first >> 6, first & 0x3f) {
            (SPECIAL, 0) => i8::from_le_bytes(self.array()?).into(),
            (SPECIAL, 1) => i16::from_le_bytes(self.array()?).into(),
            (SPECIAL, 2) => i32::from_le_bytes(self.array()?),
            (SPECIAL, 3) => {
                let (compressed, length) = (self.length()?, self.length()?);
                self.check_length(length)?;
                self.room = self
                    .room
                    .checked_sub(length)
                    .ok_or_else(|| invalid("it expands past the limit of 128 MiB"))?;
                let text = expand(&self.bytes(compressed)?, length as usize);
                return text.map(Bytes::from).ok_or_else(|| invalid("a compressed string is malformed"));
            }
            _ => return self.length_from(first).and_then(|length| self.bytes(length)).map(Bytes::from),
        };
        Ok(number.to_string().into())
    }
}

/// Undoes LZF, which is runs of literal bytes and references to earlier output.
fn expand(mut input: &[u8], length: usize) -> Option<Vec<u8>> {
    let mut output = Vec::new();
    while let Some(&control) = input.split_off_first().filter(|_| output.len() < length) {
        let (mut count, low) = (usize::from(control >> 5), usize::from(control & 0x1f));
        if count == 0 {
            output.extend_from_slice(input.split_off(..low + 1)?);
            continue;
        }
        if count == 7 {
            count += usize::from(*input.split_off_first()?);
        }
        let from = output.len().checked_sub((low << 8 | usize::from(*input.split_off_first()?)) + 1)?;
        // It may reach into what it is writing.
        (from..from + count + 2).for_each(|place| output.push(output[place]));
    }
    (output.len() == length).then_some(output)
}
