//! The proxy's port. Each thread has its own runtime and connections, so a request never passes between threads, and none
//! delays a worker's renewals.

use std::{convert::Infallible, io, pin::pin, sync::Arc, thread, time::Duration};

use futures::{
    FutureExt,
    future::{BoxFuture, poll_fn},
};
use http::{HeaderValue, StatusCode, Version, header::CONNECTION};
use hyper::service::service_fn;
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto::Builder,
};
use shardwright_host::net::{Port, Seat, Stream};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
    runtime,
    sync::{Semaphore, mpsc},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{
    dispatch::{Dispatcher, HELD_BYTES, Settings},
    headers::Client,
    outcome::Outcome,
    replay::{SHORT_BYTES, STREAM_WINDOW_BYTES},
};

/// How long a caller may take to send a request's head, and so how long an idle connection lasts.
const HEAD_TIMEOUT: Duration = Duration::from_secs(75);
const MAX_STREAMS: u32 = 1024;
/// A proxy that is stopping serves on for this long, and closes each connection after a response. By then other proxies
/// have heard that its shards have gone, and a busy caller has no request on its way.
const LINGER: Duration = Duration::from_secs(1);
/// After that, a connection that was accepted last has this long to send its request.
const LAST_CALL: Duration = Duration::from_millis(200);
const TOO_MANY_CONNECTIONS: &[u8] =
    b"HTTP/1.1 503 Service Unavailable\r\nretry-after: 1\r\nconnection: close\r\n\
    content-type: application/json\r\n\r\n\
    {\"error\":{\"code\":\"overloaded\",\"message\":\"this proxy has too many connections\"}}\n";

pub struct Proxy {
    stopping: CancellationToken,
    /// It is closed once every thread has ended.
    ended: mpsc::Receiver<Infallible>,
}

struct Thread {
    dispatcher: Dispatcher,
    stopping: CancellationToken,
    closing: CancellationToken,
}

impl Proxy {
    pub fn start(listener: TcpListener, max_connections: usize, settings: Settings) -> io::Result<Self> {
        // The rest are left for the upstream.
        let threads = thread::available_parallelism()?.get().div_ceil(2);
        let (settings, room) = (Arc::new(settings), Arc::new(Semaphore::new(HELD_BYTES)));
        let (stopping, (running, ended), listener) =
            (CancellationToken::new(), mpsc::channel(1), listener.into_std()?);
        let seats = Arc::new(Semaphore::new(max_connections));
        for _ in 0..threads {
            let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
            let listener = {
                let _within = runtime.enter();
                TcpListener::from_std(listener.try_clone()?)?
            };
            let port = Port::with_seats(listener, seats.clone());
            let dispatcher = Dispatcher::new(settings.clone(), room.clone());
            let (thread, running) = (
                Arc::new(Thread {
                    dispatcher,
                    stopping: stopping.clone(),
                    closing: CancellationToken::new(),
                }),
                running.clone(),
            );
            thread::Builder::new().name("proxy".to_owned()).spawn(move || {
                runtime.block_on(thread.run(port));
                drop(running);
            })?;
        }
        Ok(Self { stopping, ended })
    }

    /// Waits for the requests in flight, for up to the stop timeout.
    pub async fn stop(mut self) {
        self.stopping.cancel();
        self.ended.recv().await;
    }
}

impl Thread {
    async fn run(self: Arc<Self>, mut port: Port) {
        let (tasks, tidied) = (&self.dispatcher.tasks, self.clone());
        tokio::spawn(async move { tidied.dispatcher.tidy().await });
        let mut lingered = pin!(async {
            self.stopping.cancelled().await;
            sleep(LINGER).await;
        });
        loop {
            tokio::select! {
                biased;
                (socket, seat) = port.accept() => drop(tasks.spawn(self.clone().serve(socket, seat))),
                () = &mut lingered => break,
            }
        }
        drop(port);
        tasks.close();
        timeout(LAST_CALL, tasks.wait()).await.ok();
        self.closing.cancel();
        timeout(self.dispatcher.settings.stop_timeout, tasks.wait()).await.ok();
    }

    async fn serve(self: Arc<Self>, socket: TcpStream, seat: Seat) -> io::Result<()> {
        let settings = &self.dispatcher.settings;
        let address = HeaderValue::try_from(socket.peer_addr()?.ip().to_canonical().to_string())
            .map_err(io::Error::other)?;
        let opening =
            self.closing.run_until_cancelled(timeout(HEAD_TIMEOUT, settings.security.handshake(socket)));
        let Some(opened) = seat.while_seated(opening).await.flatten() else { return Ok(()) };
        let (mut stream, _) = opened??;
        if seat.is_spare() {
            settings.metrics.count(Outcome::Overloaded);
            stream.write_all(TOO_MANY_CONNECTIONS).await?;
            return stream.shutdown().await;
        }
        self.serve_http(stream, Client { address, has_tls: settings.security.tls.is_some() }).await;
        Ok(())
    }

    fn serve_http(self: &Arc<Self>, stream: Box<dyn Stream>, client: Client) -> BoxFuture<'static, ()> {
        let caller = Arc::new((self.clone(), client));
        let service = service_fn(move |request| {
            let caller = caller.clone();
            async move {
                let ((thread, client), version) = (&*caller, http::Request::version(&request));
                let mut response = thread.dispatcher.answer(request, client).await;
                if thread.stopping.is_cancelled()
                    && version < Version::HTTP_2
                    && response.status() != StatusCode::SWITCHING_PROTOCOLS
                {
                    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
                }
                Ok::<_, Infallible>(response)
            }
        });
        let mut builder = Builder::new(TokioExecutor::new());
        builder
            .http1()
            .timer(TokioTimer::new())
            .header_read_timeout(HEAD_TIMEOUT)
            .max_buf_size(2 * SHORT_BYTES)
            .writev(false);
        builder
            .http2()
            .timer(TokioTimer::new())
            .keep_alive_interval(HEAD_TIMEOUT)
            .max_concurrent_streams(MAX_STREAMS)
            .max_send_buf_size(SHORT_BYTES)
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            // Requests that are held must not use up the window of those that could go on.
            .initial_connection_window_size(STREAM_WINDOW_BYTES * MAX_STREAMS);
        let mut serving =
            Box::pin(builder.serve_connection_with_upgrades(TokioIo::new(stream), service).into_owned());
        let mut closing = Box::pin(self.closing.child_token().cancelled_owned().fuse());
        Box::pin(poll_fn(move |cx| {
            if closing.poll_unpin(cx).is_ready() {
                serving.as_mut().graceful_shutdown();
            }
            serving.poll_unpin(cx).map(drop)
        }))
    }
}
