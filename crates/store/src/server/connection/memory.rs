//! What a connection holds in memory, and what it does when the node has too little.

use std::io;

use futures::FutureExt;

use super::Connection;
use crate::client_memory::PATIENCE;

impl Connection<'_> {
    /// Sends what it can of the earlier replies, and waits until the request that has begun may be read.
    pub(super) async fn wait_for_room(&mut self) -> io::Result<()> {
        self.socket.drain(true).now_or_never().transpose()?;
        self.room.admit(&self.server.node.client_memory.requests, &self.parser).await;
        Ok(())
    }

    pub(super) fn unparsed_bytes(&self) -> usize {
        self.parser.pending_bytes().max(self.socket.input.len())
    }

    /// Records the memory that this connection holds, and tells whether that fits in the node's budget.
    pub(super) fn fits_in_memory(&mut self) -> bool {
        let remembered = self.session.transaction.bytes() + self.session.subscriber.bytes();
        let unparsed = self.parser.held_bytes() + self.socket.input.len();
        self.memory.set(unparsed + self.job_bytes + remembered + self.socket.output.len())
    }

    /// Call it before commands run. When the node is short of memory, they wait while the client reads its earlier replies.
    pub(super) async fn prepare_for_replies(&mut self) -> io::Result<()> {
        self.keep_output_bounded().await?;
        if !self.socket.output.is_empty() && self.server.node.client_memory.is_short() {
            self.room.lapse_during(self.socket.drain_while_taken(PATIENCE)).await?;
            // What it has sent no longer counts.
            self.fits_in_memory();
        }
        self.room.keep_for_reply(None);
        Ok(())
    }

    /// When the node is out of memory, a client that leaves replies unread loses its connection.
    pub(super) async fn keep_output_bounded(&mut self) -> io::Result<()> {
        if !self.fits_in_memory() && !self.socket.output.is_empty() {
            self.socket.drain(true).now_or_never().ok_or(io::ErrorKind::OutOfMemory)??;
        }
        if self.socket.is_backed_up() {
            self.room.lapse_during(self.socket.drain(false)).await?;
        }
        Ok(())
    }
}
