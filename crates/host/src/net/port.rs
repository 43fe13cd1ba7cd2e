//! Accepts connections, and bounds how many are open, so that no crowd can use up the node's file descriptors.
//!
//! Each connection has a [`Seat`]. When the seats for clients are taken, a few spare ones remain. A caller in a spare
//! seat has a moment to show that it is another node or a health probe, and otherwise is refused.

use std::{collections::VecDeque, io, net::SocketAddr, sync::Arc, time::Duration};

use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, sleep, sleep_until, timeout},
};
use tokio_util::sync::CancellationToken;

/// The kernel lowers this to the system's limit.
const BACKLOG: u32 = i32::MAX as u32;
/// How long a caller may keep a spare seat: at most, and at least while others wait for one.
const LONGEST_STAY: Duration = Duration::from_secs(3);
const SHORTEST_STAY: Duration = Duration::from_millis(100);

pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

pub struct Port {
    listener: TcpListener,
    seats: Arc<Semaphore>,
    spare_seats: Arc<Semaphore>,
    /// Who has the spare seats, oldest first: since when, and what ends their stay.
    in_spare_seats: VecDeque<(Instant, CancellationToken)>,
}

/// One connection's place. Dropping it frees the place.
pub struct Seat {
    _permit: OwnedSemaphorePermit,
    /// Only in a spare seat.
    evicted: Option<CancellationToken>,
}

impl Port {
    pub fn new(listener: TcpListener, max_connections: usize) -> Self {
        Self::with_seats(listener, Arc::new(Semaphore::new(max_connections)))
    }

    /// For threads that accept on one listener, and share its limit.
    pub fn with_seats(listener: TcpListener, seats: Arc<Semaphore>) -> Self {
        Self {
            listener,
            spare_seats: Arc::new(Semaphore::new((seats.available_permits() / 2).clamp(8, 64))),
            seats,
            in_spare_seats: VecDeque::new(),
        }
    }

    /// The next connection. Waits out errors, such as the whole system running out of file descriptors.
    pub async fn accept(&mut self) -> (TcpStream, Seat) {
        loop {
            match self.listener.accept().await {
                Ok((socket, _)) => return (socket, self.seat().await),
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(Duration::from_millis(250)).await;
                }
            }
        }
    }

    async fn seat(&mut self) -> Seat {
        if let Ok(permit) = self.seats.clone().try_acquire_owned() {
            return Seat { _permit: permit, evicted: None };
        }
        self.in_spare_seats.retain(|(_, evicted)| !evicted.is_cancelled());
        let evict_oldest = async {
            if let Some((since, evicted)) = self.in_spare_seats.front() {
                sleep_until(*since + SHORTEST_STAY).await;
                evicted.cancel();
            }
            std::future::pending().await
        };
        let permit = tokio::select! {
            biased;
            permit = self.spare_seats.clone().acquire_owned() => permit.expect("it is never closed"),
            never = evict_oldest => never,
        };
        let evicted = CancellationToken::new();
        self.in_spare_seats.push_back((Instant::now(), evicted.clone()));
        Seat { _permit: permit, evicted: Some(evicted) }
    }
}

impl Seat {
    pub fn is_spare(&self) -> bool {
        self.evicted.is_some()
    }

    /// Runs `work`, unless this is a spare seat and its time is up first.
    pub async fn while_seated<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        match &self.evicted {
            None => Some(work.await),
            Some(evicted) => evicted.run_until_cancelled(timeout(LONGEST_STAY, work)).await?.ok(),
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.evicted.iter().for_each(CancellationToken::cancel);
    }
}
