//! The records of a file, from its header to its checksum.

use std::io::{self, Read};

use bytes::Bytes;

use super::{LAST_REDIS_VERSION, VALKEY_VERSION, Visit, ensure, input::Input, invalid};

const SLOT_SIZES: u8 = 0xf4;
pub(super) const LIBRARY: u8 = 0xf5;
const MODULE_DATA: u8 = 0xf7;
const IDLE_TIME: u8 = 0xf8;
const FREQUENCY: u8 = 0xf9;
const NOTE: u8 = 0xfa;
const TABLE_SIZES: u8 = 0xfb;
pub(super) const DEADLINE: u8 = 0xfc;
const DEADLINE_IN_SECONDS: u8 = 0xfd;
pub(super) const DATABASE: u8 = 0xfe;
pub(super) const END: u8 = 0xff;
/// Any lower number is the type of a key.
const FIRST_OPCODE: u8 = 0xf0;

/// The most that Redis takes in one string, by default.
const MAX_STRING_BYTES: u64 = 512 << 20;
const FIRST_VERSION_WITH_CHECKSUM: u16 = 5;

#[derive(Debug, PartialEq)]
pub enum Record {
    /// Its value comes next: call [`Reader::value`].
    Key { database: u64, key: Bytes, deadline: Option<u64> },
    /// The source of a library of functions.
    Library(Bytes),
}

/// It reads no byte past the file's end.
pub struct Reader<R> {
    input: Input<R>,
    database: u64,
    /// The type of the key whose value has not been read.
    kind: Option<u8>,
}

impl<R: Read> Reader<R> {
    pub fn open(source: R) -> io::Result<Self> {
        let mut input = Input::new(source, 0, MAX_STRING_BYTES);
        let header = input.array::<9>()?;
        let digits = header.strip_prefix(b"REDIS").or(header.strip_prefix(b"VALKEY"));
        let version = digits.and_then(|digits| str::from_utf8(digits).ok()?.parse().ok());
        input.version = version.ok_or_else(|| invalid("it is not an RDB file"))?;
        let last = if header[0] == b'V' { VALKEY_VERSION } else { LAST_REDIS_VERSION };
        ensure(input.version <= last, "its version of the format is newer than this release")?;
        Ok(Self { input, database: 0, kind: None })
    }

    /// Gives `None` at the end, once the checksum has matched.
    pub fn record(&mut self) -> io::Result<Option<Record>> {
        self.value(&mut |_| Ok(()))?;
        let (input, mut deadline) = (&mut self.input, None);
        loop {
            match input.byte()? {
                kind @ ..FIRST_OPCODE => {
                    self.kind = Some(kind);
                    return Ok(Some(Record::Key { database: self.database, key: input.string()?, deadline }));
                }
                LIBRARY => return Ok(Some(Record::Library(input.string()?))),
                NOTE => _ = (input.string()?, input.string()?),
                DATABASE => self.database = input.length()?,
                DEADLINE => deadline = Some(input.time()?),
                DEADLINE_IN_SECONDS => deadline = Some(u64::from(u32::from_le_bytes(input.array()?)) * 1000),
                FREQUENCY => _ = input.byte()?,
                IDLE_TIME => _ = input.length()?,
                TABLE_SIZES => _ = [input.length()?, input.length()?],
                SLOT_SIZES => _ = [input.length()?, input.length()?, input.length()?],
                MODULE_DATA => input.skip_module_data()?,
                END if input.version < FIRST_VERSION_WITH_CHECKSUM => return Ok(None),
                END => {
                    let computed = input.checksum.clone().finalize();
                    // Zero means that the server was told not to compute one.
                    let is_right = [0, computed].contains(&u64::from_le_bytes(input.array()?));
                    return ensure(is_right, "its checksum is wrong, so it is damaged").map(|()| None);
                }
                other => {
                    return Err(invalid(format!(
                        "it has a record of kind {other}, which this release does not know"
                    )));
                }
            }
        }
    }

    /// Reads the value of the last key.
    pub fn value(&mut self, visit: &mut Visit<'_>) -> io::Result<()> {
        self.kind.take().map_or(Ok(()), |kind| self.input.value(kind, visit))
    }
}

impl<R: Read> Input<R> {
    /// A module's settings. Redis 8 writes some even when no key is a module's.
    fn skip_module_data(&mut self) -> io::Result<()> {
        self.length()?;
        loop {
            match self.length()? {
                0 => return Ok(()),
                1 | 2 => _ = self.length()?,
                3 => _ = self.array::<4>()?,
                4 => _ = self.array::<8>()?,
                5 => _ = self.string()?,
                _ => return Err(invalid("a module's data is malformed")),
            }
        }
    }
}
