//! Reads requests as they arrive.
//!
//! It never recurses, never allocates on the word of a length, and looks at each byte a bounded number of times. A
//! command past a limit is refused as soon as that shows, and the rest of it is skipped, so the connection goes on.

use bytes::{Buf, Bytes, BytesMut};

use super::{inline, integer};
use crate::limits::{ARGUMENT_OVERHEAD_BYTES, MAX_COMMAND_BYTES, MAX_VALUE_BYTES};

const MAX_INLINE_BYTES: usize = 64 << 10;
const LARGE_ARGUMENT_BYTES: usize = 64 << 10;
/// A marker, a 64-bit number and a line end.
const MAX_HEADER_BYTES: usize = 24;

#[derive(Debug, PartialEq, Eq)]
pub enum Frame {
    /// At least one argument.
    Command(Vec<Bytes>),
    /// A command that is past a limit, with the error to answer.
    TooLarge(&'static str),
}

/// The input is not RESP. Nothing after it can be understood.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("ERR Protocol error: {0}")]
pub struct ProtocolError(String);

#[derive(Default)]
pub struct Parser {
    /// How many arguments of the current command have yet to begin.
    remaining: usize,
    /// The bytes still to come of the current argument, with its line end.
    bulk: Option<usize>,
    args: Vec<Bytes>,
    bytes: usize,
    skipping: bool,
    /// How much of an inline command has been searched for its end.
    searched: usize,
}

impl Parser {
    /// The memory that the command so far has declared.
    pub fn pending_bytes(&self) -> usize {
        self.bytes
    }

    /// The same for the whole command, if its other arguments are like those so far.
    pub fn expected_bytes(&self) -> usize {
        self.bytes + self.bytes / (self.args.len() + 1) * self.remaining
    }

    /// The memory of the arguments that it has taken off its input.
    pub fn held_bytes(&self) -> usize {
        self.bytes.saturating_sub(self.bulk.unwrap_or(0))
    }

    /// Takes one request off the front of `input`, or as much of one as is there.
    pub fn next(&mut self, input: &mut BytesMut) -> Result<Option<Frame>, ProtocolError> {
        loop {
            match self.bulk {
                Some(length) if self.skipping => {
                    let skipped = length.min(input.len());
                    input.advance(skipped);
                    self.bulk = Some(length - skipped).filter(|&left| left > 0);
                    if self.bulk.is_some() {
                        return Ok(None);
                    }
                }
                Some(length) if input.len() < length => return Ok(None),
                Some(length) => {
                    self.args.push(input.split_to(length - 2).freeze());
                    if input.get_u16() != u16::from_be_bytes(*b"\r\n") {
                        return Err(ProtocolError("invalid CRLF in request".to_owned()));
                    }
                    if length > LARGE_ARGUMENT_BYTES && input.len() <= LARGE_ARGUMENT_BYTES {
                        // Otherwise the rest would keep the argument's memory in use.
                        *input = BytesMut::from(&input[..]);
                    }
                    self.bulk = None;
                    if self.remaining == 0 {
                        self.bytes = 0;
                        return Ok(Some(Frame::Command(std::mem::take(&mut self.args))));
                    }
                }
                None if input.is_empty() => return Ok(None),
                None if self.remaining > 0 => {
                    if input[0] != b'$' {
                        return Err(ProtocolError(format!(
                            "expected '$', got '{}'",
                            input[0].escape_ascii()
                        )));
                    }
                    let Some(length) = header(input, "bulk", 0..=512 << 20)? else { return Ok(None) };
                    self.remaining -= 1;
                    self.bulk = Some(length as usize + 2);
                    if let Some(refusal) = self.admit(length as usize) {
                        return Ok(Some(refusal));
                    }
                }
                None if input[0] == b'*' => {
                    let Some(count) = header(input, "multibulk", i64::MIN..=i32::MAX.into())? else {
                        return Ok(None);
                    };
                    self.remaining = count.max(0) as usize;
                    self.skipping = false;
                    self.args.reserve(self.remaining.min(16));
                }
                None => match self.inline(input)? {
                    Some(words) if words.is_empty() => {}
                    words => return Ok(words.map(Frame::Command)),
                },
            }
        }
    }

    fn admit(&mut self, length: usize) -> Option<Frame> {
        if self.skipping {
            return None;
        }
        self.bytes += length + ARGUMENT_OVERHEAD_BYTES;
        let error = match () {
            () if length > MAX_VALUE_BYTES => "ERR an argument is larger than the limit of 16 MiB",
            () if self.bytes + self.remaining * ARGUMENT_OVERHEAD_BYTES > MAX_COMMAND_BYTES => {
                "ERR the command is larger than the limit of 64 MiB"
            }
            () => return None,
        };
        self.skipping = true;
        self.args = Vec::new();
        self.bytes = 0;
        Some(Frame::TooLarge(error))
    }

    fn inline(&mut self, input: &mut BytesMut) -> Result<Option<Vec<Bytes>>, ProtocolError> {
        let window = &input[..input.len().min(MAX_INLINE_BYTES)];
        let Some(end) = window[self.searched..].iter().position(|&byte| byte == b'\n') else {
            self.searched = window.len();
            return if window.len() < MAX_INLINE_BYTES {
                Ok(None)
            } else {
                Err(ProtocolError("too big inline request".to_owned()))
            };
        };
        let line = input.split_to(std::mem::take(&mut self.searched) + end + 1);
        inline::split(&line).map(Some).ok_or_else(|| ProtocolError("unbalanced quotes in request".to_owned()))
    }
}

/// Takes a marker and a number, once their whole line is there.
fn header(
    input: &mut BytesMut,
    kind: &str,
    range: std::ops::RangeInclusive<i64>,
) -> Result<Option<i64>, ProtocolError> {
    let invalid = || ProtocolError(format!("invalid {kind} length"));
    let Some(end) = input.iter().take(MAX_HEADER_BYTES).position(|&byte| byte == b'\n') else {
        return if input.len() < MAX_HEADER_BYTES { Ok(None) } else { Err(invalid()) };
    };
    let number = input[1..end].strip_suffix(b"\r").and_then(integer).filter(|number| range.contains(number));
    input.advance(end + 1);
    number.map(Some).ok_or_else(invalid)
}

#[cfg(test)]
mod tests {

    use super::*;

    /// Feeds `input` in pieces of the sizes that `piece` gives.
    fn parse(mut input: &[u8], mut piece: impl FnMut() -> usize) -> (Vec<Frame>, Option<ProtocolError>) {
        let mut parser = Parser::default();
        let mut buffer = BytesMut::new();
        let mut frames = Vec::new();
        while !input.is_empty() {
            buffer.extend_from_slice(input.split_off(..piece().min(input.len())).unwrap());
            loop {
                match parser.next(&mut buffer) {
                    Ok(Some(frame)) => frames.push(frame),
                    Ok(None) => break,
                    Err(error) => return (frames, Some(error)),
                }
            }
            assert!(buffer.len() <= MAX_VALUE_BYTES + 2 && parser.pending_bytes() <= MAX_COMMAND_BYTES);
        }
        (frames, None)
    }

    fn command(args: &[&str]) -> Frame {
        Frame::Command(args.iter().map(|arg| Bytes::copy_from_slice(arg.as_bytes())).collect())
    }

    #[test]
    fn arrays_and_inline_commands() {
        let input = b"*2\r\n$3\r\nGET\r\n$0\r\n\r\n*0\r\n\r\n  set 'a \\'b' \"\\x41\\n\"\n";
        assert_eq!(parse(input, || 1), (vec![command(&["GET", ""]), command(&["set", "a 'b", "A\n"])], None));
    }

    #[test]
    fn an_oversized_command_is_refused_at_once_and_skipped() {
        let head = format!("*3\r\n$3\r\nSET\r\n${}\r\n", MAX_VALUE_BYTES + 1).into_bytes();
        assert!(matches!(parse(&head, || 7).0[..], [Frame::TooLarge(_)]));
        let whole = [head, vec![b'x'; MAX_VALUE_BYTES + 1], b"\r\n$1\r\nv\r\nPING\r\n".to_vec()].concat();
        assert_eq!(parse(&whole, || 1 << 16).0[1..], [command(&["PING"])]);
        assert!(matches!(parse(b"*2000000000\r\n$1\r\n", || 64).0[..], [Frame::TooLarge(_)]));
    }

    #[test]
    fn what_follows_a_large_argument_does_not_keep_its_memory() {
        let value = "x".repeat(1 << 20);
        let mut input = BytesMut::from(&*format!("*1\r\n${}\r\n{value}\r\n*1\r\n$4\r\nPI", value.len()));
        let Ok(Some(Frame::Command(args))) = Parser::default().next(&mut input) else { panic!("no command") };
        assert!(args[0] == value && args[0].is_unique());
        assert_eq!(input, "*1\r\n$4\r\nPI");
    }

    #[test]
    fn nesting_and_endless_lines_are_errors() {
        assert!(parse(&b"*1\r\n".repeat(10_000), || 4096).1.unwrap().0.contains("expected '$'"));
        assert!(parse(&[b'a'; 70_000], || 100).1.unwrap().0.contains("too big"));
    }
}
