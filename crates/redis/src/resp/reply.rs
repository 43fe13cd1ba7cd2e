//! Replies, and their encoding in either protocol.

use bytes::{BufMut, Bytes, BytesMut};

use super::double;

const REPLY_OVERHEAD_BYTES: usize = 40;
const LINE_ENDS: [char; 2] = ['\r', '\n'];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    Resp2,
    Resp3,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Reply {
    Status(&'static str),
    /// Starts with its code, such as `ERR`.
    Error(String),
    Integer(i64),
    Bulk(Bytes),
    /// Lines for people, such as those of `INFO`.
    Text(String),
    Null,
    NullArray,
    Array(Vec<Reply>),
    Set(Vec<Reply>),
    /// Keys and values in turn.
    Map(Vec<Reply>),
    /// Pairs in turn. RESP3 puts each in an array.
    Pairs(Vec<Reply>),
    /// Keys and values in turn. RESP2 puts each pair in an array.
    Keyed(Vec<Reply>),
    /// What a subscriber is sent.
    Push(Vec<Reply>),
    /// Several replies to one command.
    Several(Vec<Reply>),
    Double(f64),
    /// Only scripts make these four. A verbatim string starts with its format, such as `txt:`.
    Boolean(bool),
    Line(Bytes),
    BigNumber(Bytes),
    Verbatim(Bytes),
    /// Already encoded, in RESP2 and in RESP3.
    Encoded(Box<[Bytes; 2]>),
}

impl Reply {
    pub const OK: Self = Self::Status("OK");

    pub fn error(message: impl Into<String>) -> Self {
        Self::Error(message.into())
    }

    /// The reply to TIME.
    pub fn time(unix_millis: u64) -> Self {
        Self::array([unix_millis / 1000, unix_millis % 1000 * 1000].map(|part| part.to_string()))
    }

    pub fn map(entries: impl IntoIterator<Item = (&'static str, Self)>) -> Self {
        Self::Map(entries.into_iter().flat_map(|(key, value)| [key.into(), value]).collect())
    }

    /// Roughly the memory that it takes.
    pub fn size(&self) -> usize {
        REPLY_OVERHEAD_BYTES
            + match self {
                Self::Bulk(bytes) | Self::Line(bytes) | Self::BigNumber(bytes) | Self::Verbatim(bytes) => {
                    bytes.len()
                }
                Self::Encoded(both) => both[0].len(),
                _ => self.items().iter().map(Self::size).sum(),
            }
    }

    /// The replies that are directly within it.
    pub fn items(&self) -> &[Self] {
        match self {
            Self::Array(items) | Self::Set(items) | Self::Map(items) | Self::Pairs(items) => items,
            Self::Keyed(items) | Self::Push(items) | Self::Several(items) => items,
            _ => &[],
        }
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Self::Null | Self::NullArray)
    }

    pub fn array<T: Into<Self>>(items: impl IntoIterator<Item = T>) -> Self {
        Self::Array(items.into_iter().map(Into::into).collect())
    }

    pub fn encode(&self, protocol: Protocol, out: &mut BytesMut) {
        fn header(out: &mut BytesMut, marker: u8, number: impl itoa::Integer) {
            out.put_u8(marker);
            line(out, itoa::Buffer::new().format(number).as_bytes());
        }
        fn line(out: &mut BytesMut, bytes: &[u8]) {
            out.reserve(bytes.len() + 2);
            out.put_slice(bytes);
            out.put_slice(b"\r\n");
        }
        let resp3 = protocol == Protocol::Resp3;
        match self {
            Self::Status(text) => {
                out.put_u8(b'+');
                line(out, text.as_bytes());
            }
            // An error may quote its command, whose line ends would end the reply.
            Self::Error(text) => {
                line(out, format!("-{}", text.trim_end_matches(LINE_ENDS).replace(LINE_ENDS, " ")).as_bytes())
            }
            Self::Integer(number) => header(out, b':', *number),
            Self::Bulk(bytes) => {
                header(out, b'$', bytes.len());
                line(out, bytes);
            }
            Self::Text(text) => {
                let (marker, format) = if resp3 { (b'=', "txt:") } else { (b'$', "") };
                header(out, marker, format.len() + text.len());
                out.put_slice(format.as_bytes());
                line(out, text.as_bytes());
            }
            Self::Null | Self::NullArray if resp3 => line(out, b"_"),
            Self::Null => line(out, b"$-1"),
            Self::NullArray => line(out, b"*-1"),
            Self::Pairs(items) | Self::Keyed(items) if resp3 == matches!(self, Self::Pairs(_)) => {
                header(out, b'*', items.len() / 2);
                for pair in items.chunks(2) {
                    header(out, b'*', 2);
                    pair.iter().for_each(|item| item.encode(protocol, out));
                }
            }
            Self::Array(items)
            | Self::Set(items)
            | Self::Map(items)
            | Self::Pairs(items)
            | Self::Keyed(items)
            | Self::Push(items)
            | Self::Several(items) => {
                match self {
                    Self::Several(_) => {}
                    Self::Push(_) if resp3 => header(out, b'>', items.len()),
                    Self::Set(_) if resp3 => header(out, b'~', items.len()),
                    Self::Map(_) | Self::Keyed(_) if resp3 => header(out, b'%', items.len() / 2),
                    _ => header(out, b'*', items.len()),
                }
                items.iter().for_each(|item| item.encode(protocol, out));
            }
            Self::Double(number) if resp3 => line(out, format!(",{}", double::format(*number)).as_bytes()),
            Self::Double(number) => Self::from(double::format(*number)).encode(protocol, out),
            Self::Boolean(flag) if resp3 => line(out, if *flag { b"#t" } else { b"#f" }),
            Self::Boolean(flag) => header(out, b':', u8::from(*flag)),
            Self::BigNumber(digits) if !resp3 => Self::Bulk(digits.clone()).encode(protocol, out),
            Self::Line(text) | Self::BigNumber(text) => {
                out.put_u8(if matches!(self, Self::Line(_)) { b'+' } else { b'(' });
                line(
                    out,
                    &text.iter().map(|&it| if b"\r\n".contains(&it) { b' ' } else { it }).collect::<Vec<_>>(),
                );
            }
            Self::Verbatim(text) if resp3 => {
                header(out, b'=', text.len());
                line(out, text);
            }
            Self::Verbatim(text) => Self::Bulk(text.slice(text.len().min(4)..)).encode(protocol, out),
            Self::Encoded(both) => out.put_slice(&both[usize::from(resp3)]),
        }
    }
}

macro_rules! replies {
    ($($kind:ty: |$value:ident| $reply:expr;)*) => {$(
        impl From<$kind> for Reply {
            fn from($value: $kind) -> Self {
                $reply
            }
        }
    )*};
}

replies! {
    i64: |number| Self::Integer(number);
    u64: |number| Self::Integer(number as i64);
    usize: |number| Self::Integer(number as i64);
    f64: |number| Self::Double(number);
    bool: |flag| Self::Integer(flag.into());
    Bytes: |bytes| Self::Bulk(bytes);
    Option<Bytes>: |bytes| bytes.map_or(Self::Null, Self::Bulk);
    String: |text| Self::Bulk(text.into());
    &'static str: |text| Self::Bulk(text.into());
}
