//! The node-to-node protocol on a socket.
//!
//! The caller opens with a zero byte, which no HTTP request starts with, and 32 bytes that prove a cluster
//! secret; the server answers with one byte. Then requests and replies alternate, each a 32-bit length and
//! its bytes. A connection carries one call at a time, so a large message never delays a heartbeat, and a call
//! wakes no task but its own.

use std::{collections::BTreeMap, io, sync::Arc, time::Duration};

use bytes::{Buf, Bytes, BytesMut};
use parking_lot::Mutex;
use subtle::ConstantTimeEq;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, BufReader},
    sync::oneshot,
    time::timeout,
};

use super::security::{Security, Stream};
use crate::{bulk::Bulk, platform::PeerService, secret::Secret};

pub(super) const FIRST_BYTE: u8 = 0;
const WELCOME: u8 = 1;
const REFUSED: u8 = 0;
/// Room for the largest command or row, with a message around it.
pub const MAX_FRAME_BYTES: usize = 320 << 20;
const OPEN_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_IDLE_PER_ADDRESS: usize = 16;

pub(super) type Connection = BufReader<Box<dyn Stream>>;

/// What a caller has shown of its cluster secret.
pub(super) struct Proof([u8; 32]);

impl Proof {
    fn is_of_any(&self, secrets: &[Secret]) -> bool {
        secrets.iter().any(|secret| self.0.ct_eq(&secret.peer_proof()).into())
    }
}

async fn write_frame(connection: &mut Connection, frame: impl Buf) -> io::Result<()> {
    let length = (frame.remaining() as u32).to_be_bytes();
    let (mut rest, mut bulk) = (Buf::chain(&length[..], frame), Bulk::default());
    loop {
        connection.write_all_buf(&mut (&mut rest).take(Bulk::TURN_BYTES)).await?;
        if !rest.has_remaining() {
            return connection.flush().await;
        }
        bulk.give_way_to_tasks().await;
    }
}

async fn read_frame(connection: &mut Connection) -> io::Result<Bytes> {
    let length = connection.read_u32().await? as usize;
    if length > MAX_FRAME_BYTES {
        return Err(io::Error::other(format!("a node sent a message of {length} bytes")));
    }
    let (mut frame, mut bulk) = (BytesMut::with_capacity(length.min(16 << 20)), Bulk::default());
    while frame.len() < length {
        if !frame.is_empty() {
            bulk.give_way_to_tasks().await;
        }
        let turn = Bulk::TURN_BYTES.min(length - frame.len());
        if connection.take(turn as u64).read_buf(&mut frame).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(frame.freeze())
}

/// Reads a caller's opening and answers it. `certified` is what TLS made of the caller.
pub(super) async fn admit(
    connection: &mut Connection,
    security: &Security,
    certified: bool,
) -> io::Result<Proof> {
    let mut proof = Proof([0; 32]);
    connection.read_u8().await?;
    connection.read_exact(&mut proof.0).await?;
    let welcome = certified && proof.is_of_any(&security.cluster_secrets.get());
    connection.write_u8(if welcome { WELCOME } else { REFUSED }).await?;
    connection.flush().await?;
    if welcome { Ok(proof) } else { Err(io::ErrorKind::PermissionDenied.into()) }
}

/// Answers calls until the caller goes, or its secret is withdrawn.
pub(super) async fn serve(
    mut connection: Connection,
    proof: Proof,
    security: &Security,
    service: &dyn PeerService,
) -> io::Result<()> {
    let mut secrets = security.cluster_secrets.subscribe();
    secrets.mark_changed();
    loop {
        let request = read_frame(&mut connection).await?;
        if secrets.has_changed().unwrap_or(false) && !proof.is_of_any(&secrets.borrow_and_update()) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        write_frame(&mut connection, service.answer(request).await?).await?;
    }
}

/// Idle connections to other nodes.
pub(crate) struct PeerPool {
    security: Security,
    idle: Mutex<BTreeMap<String, Vec<Connection>>>,
}

impl PeerPool {
    pub fn new(security: Security) -> Arc<Self> {
        Arc::new(Self { security, idle: Mutex::default() })
    }

    pub async fn call(self: &Arc<Self>, address: &str, request: impl Buf) -> io::Result<Bytes> {
        let idle = self.idle.lock().get_mut(address).and_then(Vec::pop);
        let mut connection = match idle {
            Some(connection) => connection,
            None => self.open_for_anyone(address.to_owned()).await.map_err(io::Error::other)??,
        };
        let exchange = async {
            write_frame(&mut connection, request).await?;
            read_frame(&mut connection).await
        };
        // If the node restarted, its other idle connections are dead too.
        let reply = exchange.await.inspect_err(|_| drop(self.idle.lock().remove(address)))?;
        self.keep(address, connection);
        Ok(reply)
    }

    fn keep(&self, address: &str, connection: Connection) {
        let mut idle = self.idle.lock();
        match idle.get_mut(address) {
            Some(pool) if pool.len() < MAX_IDLE_PER_ADDRESS => pool.push(connection),
            Some(_) => {}
            None => drop(idle.insert(address.to_owned(), vec![connection])),
        }
    }

    /// Opening takes several round trips, and a heartbeat waits for only one. So a connection whose caller has given
    /// up is kept for the next.
    fn open_for_anyone(self: &Arc<Self>, address: String) -> oneshot::Receiver<io::Result<Connection>> {
        let pool = self.clone();
        let (caller, opened) = oneshot::channel();
        tokio::spawn(async move {
            let connection = async { timeout(OPEN_TIMEOUT, pool.open(&address)).await? }.await;
            if let Err(Ok(connection)) = caller.send(connection) {
                pool.keep(&address, connection);
            }
        });
        opened
    }

    /// Offers each secret in turn, because while one replaces another the other node may know only one of them.
    async fn open(&self, address: &str) -> io::Result<Connection> {
        let secrets = self.security.cluster_secrets.get();
        for secret in secrets.iter() {
            let mut connection = BufReader::new(self.security.connect(address).await?);
            connection.write_all(&[&[FIRST_BYTE][..], &secret.peer_proof()].concat()).await?;
            connection.flush().await?;
            match connection.read_u8().await? {
                WELCOME => return Ok(connection),
                REFUSED => {}
                _ => {
                    return Err(io::Error::other(
                        "it is not a Shardwright node, or it differs from this one in TLS",
                    ));
                }
            }
        }
        Err(io::Error::other(match secrets.is_empty() {
            true => "this node has no cluster secret; restart it with --cluster-secret-file or --secrets-dir",
            false => "it refused this node's certificate or cluster secret",
        }))
    }
}

#[cfg(test)]
mod tests {
    use tokio::{net::TcpListener, time::sleep};

    use super::*;

    #[tokio::test]
    async fn calls_get_through_although_opening_outlasts_each_of_them() {
        const PATIENCE: Duration = Duration::from_millis(20);
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let pool = PeerPool::new(Security::default());
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                tokio::spawn(async move {
                    let mut connection: Connection = BufReader::new(Box::new(socket));
                    sleep(PATIENCE * 3).await;
                    admit(&mut connection, &Security::default(), true).await?;
                    let request = read_frame(&mut connection).await?;
                    write_frame(&mut connection, request).await
                });
            }
        });
        for _ in 0..500 {
            if let Ok(reply) = timeout(PATIENCE, pool.call(&address, &b"echo"[..])).await {
                return assert_eq!(reply.unwrap(), "echo");
            }
        }
        panic!("no call got through");
    }
}
