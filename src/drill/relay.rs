//! Stands between one copy and the controller, to cut it off or delay its replies with no privileges.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::BytesMut;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream, tcp},
    sync::{mpsc, watch},
    task::JoinSet,
    time::{Instant, sleep_until},
};
use tokio_util::task::AbortOnDropHandle;

/// What is held back is delivered once the link is mended, as a real network might.
#[derive(Clone, Copy, Default)]
pub struct Link {
    pub holds_requests: bool,
    pub holds_replies: bool,
    pub reply_delay: Duration,
}

pub struct Relay {
    pub address: String,
    pub link: watch::Sender<Link>,
    disturbed: Arc<AtomicU64>,
    _accepting: AbortOnDropHandle<()>,
}

impl Relay {
    pub async fn start(controller: String) -> io::Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let address = listener.local_addr()?.to_string();
        let (link, disturbed) = (watch::Sender::default(), Arc::default());
        let pump = Pump { link: link.subscribe(), disturbed: Arc::clone(&disturbed) };
        let accepting = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((socket, _)) = listener.accept().await {
                connections.spawn(pump.clone().connect(socket, controller.clone()));
                while connections.try_join_next().is_some() {}
            }
        });
        Ok(Self { address, link, disturbed, _accepting: AbortOnDropHandle::new(accepting) })
    }

    /// How many messages it has held back or delayed so far.
    pub fn disturbed(&self) -> u64 {
        self.disturbed.load(Relaxed)
    }
}

#[derive(Clone)]
struct Pump {
    link: watch::Receiver<Link>,
    disturbed: Arc<AtomicU64>,
}

impl Pump {
    async fn connect(self, mut copy: TcpStream, controller: String) -> io::Result<()> {
        let mut controller = TcpStream::connect(controller).await?;
        [&copy, &controller].into_iter().try_for_each(|socket| socket.set_nodelay(true))?;
        let ((requests, to_copy), (replies, to_controller)) = (copy.split(), controller.split());
        let up = self.pass(requests, to_controller, |link| (link.holds_requests, Duration::ZERO));
        let down = self.pass(replies, to_copy, |link| (link.holds_replies, link.reply_delay));
        tokio::try_join!(up, down).map(drop)
    }

    /// `way` says whether this direction is held, and its delay.
    async fn pass(
        &self,
        mut from: tcp::ReadHalf<'_>,
        mut to: tcp::WriteHalf<'_>,
        way: fn(&Link) -> (bool, Duration),
    ) -> io::Result<()> {
        let (queue, mut queued) = mpsc::channel(256);
        let reading = async move {
            let mut bytes = BytesMut::with_capacity(16 << 10);
            while from.read_buf(&mut bytes).await? > 0 {
                let (is_held, delay) = way(&self.link.borrow());
                self.disturbed.fetch_add((is_held || !delay.is_zero()).into(), Relaxed);
                queue.send((Instant::now() + delay, bytes.split())).await.ok();
                bytes.reserve(4 << 10);
            }
            Ok(())
        };
        let writing = async {
            let mut link = self.link.clone();
            while let Some((due, bytes)) = queued.recv().await {
                if due > Instant::now() {
                    sleep_until(due).await;
                }
                link.wait_for(|link| !way(link).0).await.ok();
                to.write_all(&bytes).await?;
            }
            to.shutdown().await
        };
        tokio::try_join!(reading, writing).map(drop)
    }
}
