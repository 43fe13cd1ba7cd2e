//! A connection's two buffers.
//!
//! Many clients send a whole pipeline before they read any reply, so the server has to go on reading while replies
//! wait. It does so up to a limit. Beyond that it only writes, and gives up on a client that takes nothing.

use std::{
    future::poll_fn,
    io,
    pin::Pin,
    task::{Poll, ready},
    time::Duration,
};

use bytes::{Buf, BytesMut};
use shardwright_host::net::Stream;
use tokio::{
    io::{AsyncWrite, AsyncWriteExt},
    time::timeout,
};
use tokio_util::io::poll_read_buf;

const MAX_UNREAD_BYTES: usize = 64 << 20;
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
const READ_BYTES: usize = 4 << 10;
const BUSY_READ_BYTES: usize = 64 << 10;
/// A buffer that has held more than this is let go once it is empty.
const KEEP_BYTES: usize = 64 << 10;

pub(super) struct Socket {
    stream: Box<dyn Stream>,
    pub input: BytesMut,
    pub output: BytesMut,
    /// The last read filled the buffer, so there is probably more.
    pub is_busy: bool,
    most_output: usize,
    /// The client has left replies unread for a while, and has not caught up since.
    is_stalled: bool,
}

impl Socket {
    pub fn new(stream: Box<dyn Stream>) -> Self {
        Self {
            stream,
            input: BytesMut::new(),
            output: BytesMut::new(),
            is_busy: false,
            most_output: 0,
            is_stalled: false,
        }
    }

    /// Sends replies while it waits for more input. Gives false when the client has closed its side.
    ///
    /// It also returns when it has let go of a large buffer of replies, so that its caller stops counting that memory.
    pub async fn read(&mut self) -> io::Result<bool> {
        self.most_output = self.most_output.max(self.output.len());
        if self.input.is_empty() && self.input.capacity() > KEEP_BYTES {
            self.input = BytesMut::new();
        }
        if self.input.is_empty() {
            // Back to the buffer's start, which the processor has in its cache.
            _ = self.input.try_reclaim(self.input.capacity() + 1);
        }
        if self.input.capacity() - self.input.len() < READ_BYTES / 4 {
            self.input.reserve(if self.is_busy { BUSY_READ_BYTES } else { READ_BYTES });
        }
        poll_fn(|cx| {
            while !self.output.is_empty() {
                match Pin::new(&mut self.stream).poll_write(cx, &self.output)? {
                    Poll::Ready(0) => return Poll::Ready(Err(io::Error::from(io::ErrorKind::WriteZero))),
                    Poll::Ready(all) if all == self.output.len() => self.output.clear(),
                    Poll::Ready(some) => self.output.advance(some),
                    Poll::Pending => break,
                }
            }
            let _ = Pin::new(&mut self.stream).poll_flush(cx)?;
            self.is_stalled &= !self.output.is_empty();
            if self.output.is_empty() && std::mem::take(&mut self.most_output) > KEEP_BYTES {
                self.output = BytesMut::new();
                return Poll::Ready(Ok(true));
            }
            let count = ready!(poll_read_buf(Pin::new(&mut self.stream), cx, &mut self.input))?;
            self.is_busy = self.input.len() == self.input.capacity();
            Poll::Ready(Ok(count > 0))
        })
        .await
    }

    /// Whether the replies that the client has not taken are past their limit.
    pub fn is_backed_up(&self) -> bool {
        self.output.len() > MAX_UNREAD_BYTES
    }

    /// Waits until the replies that the client has not taken are within their limit, or with `all`, are gone.
    pub async fn drain(&mut self, all: bool) -> io::Result<()> {
        self.drain_to(if all { 0 } else { MAX_UNREAD_BYTES }, STALL_TIMEOUT).await
    }

    /// Sends replies for as long as the client takes them. One that is still sending its pipeline may take none.
    pub async fn drain_while_taken(&mut self, patience: Duration) -> io::Result<()> {
        if !self.is_stalled {
            match self.drain_to(0, patience).await {
                Ok(()) => self.output = BytesMut::new(),
                Err(error) if error.kind() == io::ErrorKind::TimedOut => self.is_stalled = true,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    async fn drain_to(&mut self, bytes: usize, patience: Duration) -> io::Result<()> {
        self.most_output = self.most_output.max(self.output.len());
        while self.output.len() > bytes {
            if Box::pin(timeout(patience, self.stream.write_buf(&mut self.output))).await?? == 0 {
                return Err(io::ErrorKind::WriteZero.into());
            }
        }
        Ok(())
    }

    pub async fn close(&mut self) -> io::Result<()> {
        self.drain(true).await?;
        timeout(STALL_TIMEOUT, self.stream.shutdown()).await?
    }
}
