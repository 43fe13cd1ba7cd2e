//! Serves one port: HTTP and gRPC for clients, and the node-to-node protocol.

use std::{
    io,
    pin::pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures::future::BoxFuture;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    server::conn::auto::Builder,
    service::TowerToHyperService,
};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    time::timeout,
};
use tokio_io_timeout::TimeoutWriter;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    peer::{self, Connection, Proof},
    port::{Port, Seat},
    scheduler::ClientScheduler,
    security::{Security, Stream},
};
use crate::{platform::PeerService, threads::in_turn, vitals::REFUSED_CONNECTIONS};

/// How long a caller may take to say what it is, or to send a request's headers.
const OPENING_TIMEOUT: Duration = Duration::from_secs(30);
/// How long requests in flight may run on once the server is told to stop.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
/// A client that takes none of its reply for this long is disconnected.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_STREAMS_PER_CONNECTION: u32 = 8192;
const MAX_BUFFER_BYTES: usize = 64 << 10;
/// Requests that are answered even at the limit on connections, so that a busy node is not taken for a dead one.
const PROBES: [&[u8]; 2] = [b"GET /healthz ", b"GET /readyz "];
const TOO_MANY_CONNECTIONS: &str = concat!(
    "HTTP/1.1 429 Too Many Requests\r\nconnection: close\r\ncontent-type: application/json\r\n\r\n",
    r#"{"error":{"code":"overloaded","message":"this node is at its --max-connections; try again later"}}"#
);

/// What a node serves on its port.
pub struct Server {
    pub http: axum::Router,
    pub peers: Arc<dyn PeerService>,
    pub security: Security,
    /// Counts clients only, so that no crowd can keep the other nodes out.
    pub max_connections: usize,
}

impl Server {
    /// Serves until `stop` is cancelled and the requests in flight have ended.
    pub fn run(self, listener: TcpListener, stop: CancellationToken) -> BoxFuture<'static, ()> {
        // Boxed, so that it is compiled here and not in each crate that awaits it.
        Box::pin(self.accept(listener, stop))
    }

    async fn accept(self, listener: TcpListener, stop: CancellationToken) {
        let mut port = Port::new(listener, self.max_connections);
        let server = Arc::new(self);
        let scheduler = ClientScheduler::for_current_runtime();
        let connections = TaskTracker::new();
        while let Some((socket, seat)) = stop.run_until_cancelled(port.accept()).await {
            let server = server.clone();
            let scheduler = scheduler.clone();
            let stop = stop.child_token();
            connections.spawn(async move {
                if let Err(error) = server.serve(socket, seat, scheduler, stop).await {
                    tracing::debug!(%error, "a connection ended");
                }
            });
        }
        drop(port);
        connections.close();
        connections.wait().await;
    }

    async fn serve(
        &self,
        socket: TcpStream,
        seat: Seat,
        scheduler: ClientScheduler,
        stop: CancellationToken,
    ) -> io::Result<()> {
        let opening = stop.run_until_cancelled(timeout(OPENING_TIMEOUT, self.open(socket)));
        let Some(opened) = seat.while_seated(opening).await.flatten() else {
            REFUSED_CONNECTIONS.fetch_add(seat.is_spare().into(), Relaxed);
            return Ok(());
        };
        let (mut connection, proof) = opened??;
        if let Some(proof) = proof {
            drop(seat);
            let serving = peer::serve(connection, proof, &self.security, &*self.peers);
            return stop.run_until_cancelled(serving).await.unwrap_or(Ok(()));
        }
        let serving = async {
            if seat.is_spare() && !PROBES.iter().any(|probe| connection.buffer().starts_with(probe)) {
                REFUSED_CONNECTIONS.fetch_add(1, Relaxed);
                connection.write_all(TOO_MANY_CONNECTIONS.as_bytes()).await?;
                return connection.shutdown().await;
            }
            // So the replies that are ready together share a write to the socket.
            in_turn(scheduler.clone().run(serve_http(connection, self.http.clone(), scheduler, stop))).await
        };
        seat.while_seated(serving).await.unwrap_or(Ok(()))
    }

    /// Gives a proof too if the caller is a node.
    async fn open(&self, socket: TcpStream) -> io::Result<(Connection, Option<Proof>)> {
        let (stream, certified) = self.security.handshake(socket).await?;
        let mut connection = BufReader::new(stream);
        if connection.fill_buf().await?.first() != Some(&peer::FIRST_BYTE) {
            return Ok((connection, None));
        }
        let proof = peer::admit(&mut connection, &self.security, certified).await?;
        Ok((connection, Some(proof)))
    }
}

fn serve_http<S: Stream>(
    connection: S,
    router: axum::Router,
    scheduler: ClientScheduler,
    stop: CancellationToken,
) -> BoxFuture<'static, io::Result<()>> {
    Box::pin(async move {
        let mut builder = Builder::new(scheduler);
        builder
            .http1()
            .timer(TokioTimer::new())
            .header_read_timeout(OPENING_TIMEOUT)
            .max_buf_size(MAX_BUFFER_BYTES);
        builder
            .http2()
            .timer(TokioTimer::new())
            .keep_alive_interval(Duration::from_secs(30))
            .max_concurrent_streams(MAX_STREAMS_PER_CONNECTION)
            .max_send_buf_size(MAX_BUFFER_BYTES);
        let service = TowerToHyperService::new(router);
        let mut connection = TimeoutWriter::new(connection);
        connection.set_timeout(Some(STALL_TIMEOUT));
        let mut serving = pin!(builder.serve_connection(TokioIo::new(Box::pin(connection)), service));
        if let Some(ended) = stop.run_until_cancelled(serving.as_mut()).await {
            return ended.map_err(io::Error::other);
        }
        serving.as_mut().graceful_shutdown();
        timeout(DRAIN_TIMEOUT, serving).await?.map_err(io::Error::other)
    })
}
