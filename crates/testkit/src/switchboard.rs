//! Partitions between real processes, with no privileges. Each node advertises a relay, which asks the kernel
//! which of our processes is calling, and holds the bytes back for as long as the two are cut off.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    iter::repeat,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicU64, Ordering},
    },
    time::Instant,
};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::watch,
    task::spawn_blocking,
};

use crate::process::{Process, free_address};

/// A connection's local address and its peer's.
type Ends = (SocketAddr, SocketAddr);

/// Which process had each connection, as of some moment after `began`.
#[derive(Default)]
struct Survey {
    began: Option<Instant>,
    owners: BTreeMap<Ends, String>,
}

#[derive(Clone, Default)]
pub struct Switchboard {
    ids: Arc<Mutex<BTreeMap<String, Arc<AtomicU32>>>>,
    survey: Arc<tokio::sync::Mutex<Survey>>,
    /// What the first sends to the second does not arrive.
    cuts: watch::Sender<BTreeSet<(String, String)>>,
    held: Arc<AtomicU64>,
}

impl Switchboard {
    pub fn cut(&self, from: &str, to: &str) {
        self.cuts.send_modify(|cuts| _ = cuts.insert((from.to_owned(), to.to_owned())));
    }

    pub fn heal(&self) {
        self.cuts.send_modify(BTreeSet::clear);
    }

    /// How many messages a cut has held back so far.
    pub fn held(&self) -> u64 {
        self.held.load(Ordering::Relaxed)
    }

    pub(crate) fn register(&self, name: &str, process: &Process) {
        self.ids.lock().insert(name.to_owned(), process.id.clone());
    }

    /// Answers at `public` for the node `name`, and gives the address that the node itself must listen on.
    pub(crate) fn relay(&self, name: &str, public: &str) -> String {
        let board = self.clone();
        let name = name.to_owned();
        let private = free_address();
        let public = public.to_owned();
        let given = private.clone();
        tokio::spawn(async move {
            let listener = TcpListener::bind(public).await.unwrap();
            while let Ok((socket, _)) = listener.accept().await {
                tokio::spawn(board.clone().connect(socket, name.clone(), private.clone()));
            }
        });
        given
    }

    async fn connect(self, mut near: TcpStream, callee: String, address: String) -> io::Result<()> {
        let caller = self.caller(&near).await?.unwrap_or_default();
        let mut far = TcpStream::connect(address).await?;
        [&near, &far].into_iter().try_for_each(|socket| socket.set_nodelay(true))?;
        let (near_in, near_out) = near.split();
        let (far_in, far_out) = far.split();
        tokio::select! {
            ended = self.pump(near_in, far_out, (caller.clone(), callee.clone())) => ended,
            ended = self.pump(far_in, near_out, (callee, caller)) => ended,
        }
    }

    async fn pump(
        &self,
        mut from: impl AsyncRead + Unpin,
        mut to: impl AsyncWrite + Unpin,
        way: (String, String),
    ) -> io::Result<()> {
        let mut cuts = self.cuts.subscribe();
        let mut buffer = vec![0; 64 << 10];
        loop {
            let count = from.read(&mut buffer).await?;
            self.held.fetch_add(cuts.borrow().contains(&way).into(), Ordering::Relaxed);
            cuts.wait_for(|cuts| !cuts.contains(&way)).await.ok();
            if count == 0 {
                return Ok(());
            }
            to.write_all(&buffer[..count]).await?;
        }
    }

    /// The process that has the other end of `socket`.
    ///
    /// A late heartbeat opens a new connection. So a survey must not hold up the relays, and it serves all the callers
    /// that were waiting for it.
    async fn caller(&self, socket: &TcpStream) -> io::Result<Option<String>> {
        let ends = (socket.peer_addr()?, socket.local_addr()?);
        let asked = Instant::now();
        let mut survey = self.survey.lock().await;
        if survey.began < Some(asked) {
            let began = Some(Instant::now());
            let ids = self.ids.lock().clone();
            let owned = |(name, id): (String, Arc<AtomicU32>)| {
                sockets_of(id.load(Ordering::Relaxed)).into_iter().flatten().zip(repeat(name))
            };
            let owners = spawn_blocking(move || ids.into_iter().flat_map(owned).collect()).await?;
            *survey = Survey { began, owners };
        }
        Ok(survey.owners.get(&ends).cloned())
    }
}

/// The two ends of each TCP connection of a child process.
#[cfg(target_os = "linux")]
fn sockets_of(id: u32) -> Option<Vec<Ends>> {
    use rustix::{
        io::Errno,
        process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open},
    };

    let process = pidfd_open(Pid::from_raw(id as i32)?, PidfdFlags::empty()).ok()?;
    let ends = |file: fs::DirEntry| {
        fs::read_link(file.path()).ok()?.to_str()?.strip_prefix("socket:")?;
        let copy = pidfd_getfd(&process, file.file_name().to_str()?.parse().ok()?, PidfdGetfdFlags::empty());
        assert!(!matches!(copy, Err(Errno::NOSYS)), "partitions need the system call pidfd_getfd");
        let socket = std::net::TcpStream::from(copy.ok()?);
        Some((socket.local_addr().ok()?, socket.peer_addr().ok()?))
    };
    Some(fs::read_dir(format!("/proc/{id}/fd")).ok()?.flatten().filter_map(ends).collect())
}

#[cfg(not(target_os = "linux"))]
fn sockets_of(_: u32) -> Option<Vec<Ends>> {
    panic!("partitions need Linux")
}
