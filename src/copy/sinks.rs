//! What becomes of the pieces of a key.

use anyhow::{Result, ensure};
use redis::{Pipeline, Value, pipe};
use xxhash_rust::xxh3::Xxh3;

use super::server::{Disturbed, Server};

/// A writer sends what it has once that is this much. A smaller key is written in one transaction.
const WRITE_BYTES: usize = 1 << 20;
/// What an argument counts for, beside its bytes.
const ARGUMENT_BYTES: usize = 64;

pub type Blob = Vec<u8>;

/// One command that makes a part of a key.
#[derive(Default)]
pub struct Piece {
    pub command: &'static str,
    pub first: Blob,
    pub rest: Vec<Blob>,
    /// How many of `rest` make one element.
    pub width: usize,
    /// Further arguments, which differ from one reading to the next.
    pub changing: Vec<Blob>,
    /// For a list: its length after this piece.
    pub expected: Option<u64>,
}

impl Piece {
    pub fn one(command: &'static str, first: &[u8], rest: impl IntoIterator<Item = Blob>) -> Self {
        Self::many(command, first, usize::MAX, rest.into_iter().collect())
    }

    pub fn many(command: &'static str, first: &[u8], width: usize, rest: Vec<Blob>) -> Self {
        Self { command, first: first.to_vec(), rest, width, ..Self::default() }
    }
}

pub trait Sink {
    async fn take(&mut self, piece: Piece) -> Result<()>;
}

/// Replaces a key of the target.
pub struct Writer<'a> {
    target: &'a Server,
    key: &'a [u8],
    unsent: Pipeline,
    unsent_bytes: usize,
    /// The place of the last unsent piece of a list, and what it must reply.
    expected: Option<(usize, u64)>,
    pub bytes: u64,
}

impl<'a> Writer<'a> {
    pub fn new(target: &'a Server, key: &'a [u8]) -> Self {
        let mut unsent = pipe();
        unsent.cmd("DEL").arg(key);
        Self { target, key, unsent, unsent_bytes: 0, expected: None, bytes: 0 }
    }

    pub async fn finish(&mut self, deadline: Option<i64>) -> Result<()> {
        deadline.map(|deadline| self.unsent.cmd("PEXPIREAT").arg(self.key).arg(deadline));
        self.send().await
    }

    async fn send(&mut self) -> Result<()> {
        let mut unsent = std::mem::replace(&mut self.unsent, pipe());
        self.unsent_bytes = 0;
        let replies: Vec<Value> =
            if unsent.is_empty() { Vec::new() } else { self.target.query_all(unsent.atomic()).await? };
        // After a broken connection the client may have sent it twice, which harms only a list.
        ensure!(
            self.expected.take().is_none_or(|(place, len)| replies[place] == Value::Int(len as i64)),
            Disturbed
        );
        Ok(())
    }
}

impl Sink for Writer<'_> {
    async fn take(&mut self, Piece { command, first, rest, width, changing, expected }: Piece) -> Result<()> {
        let size = |element: &[Blob]| element.iter().map(|part| part.len() + ARGUMENT_BYTES).sum::<usize>();
        self.bytes += rest.iter().map(Vec::len).sum::<usize>() as u64;
        let mut rest = &rest[..];
        // Large elements are spread over several commands.
        while !rest.is_empty() {
            let mut parts = 0;
            for element in rest.chunks(width) {
                parts += element.len();
                self.unsent_bytes += size(element);
                if self.unsent_bytes >= WRITE_BYTES {
                    break;
                }
            }
            let now = rest.split_off(..parts).unwrap_or_default();
            self.unsent_bytes += first.len();
            self.expected = expected.map(|len| (self.unsent.len(), len - rest.len() as u64));
            self.unsent.cmd(command).arg(&first).arg(now).arg(&changing);
            if self.unsent_bytes >= WRITE_BYTES {
                self.send().await?;
            }
        }
        Ok(())
    }
}

/// The sum of a hash of each element. It does not depend on how they come in pieces, nor on their order, but in a list.
#[derive(Default, PartialEq)]
pub struct Digest {
    sum: u128,
    list_len: u64,
}

impl Sink for Digest {
    async fn take(&mut self, piece: Piece) -> Result<()> {
        for element in piece.rest.chunks(piece.width) {
            self.list_len += u64::from(piece.expected.is_some());
            let mut hash = Xxh3::with_seed(self.list_len);
            for part in
                [piece.command.as_bytes(), &piece.first].into_iter().chain(element.iter().map(Vec::as_slice))
            {
                hash.update(&part.len().to_le_bytes());
                hash.update(part);
            }
            self.sum = self.sum.wrapping_add(hash.digest128());
        }
        Ok(())
    }
}
