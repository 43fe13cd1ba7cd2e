//! Partitions between real processes, with no privileges. Each node advertises a relay, which learns from `/proc`
//! which of our processes is calling, and holds the bytes back for as long as the two are cut off.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::watch,
};

use crate::process::{Process, free_address};

#[derive(Clone, Default)]
pub struct Switchboard {
    ids: Arc<Mutex<BTreeMap<String, Arc<AtomicU32>>>>,
    /// What the first sends to the second does not arrive.
    cuts: watch::Sender<BTreeSet<(String, String)>>,
}

impl Switchboard {
    pub fn cut(&self, from: &str, to: &str) {
        self.cuts.send_modify(|cuts| _ = cuts.insert((from.to_owned(), to.to_owned())));
    }

    pub fn heal(&self) {
        self.cuts.send_modify(BTreeSet::clear);
    }

    pub(crate) fn register(&self, name: &str, process: &Process) {
        self.ids.lock().insert(name.to_owned(), process.id.clone());
    }

    /// Answers at `public` for the node `name`, and gives the address that the node itself must listen on.
    pub(crate) fn relay(&self, name: &str, public: &str) -> String {
        let (board, name, private) = (self.clone(), name.to_owned(), free_address());
        let (public, given) = (public.to_owned(), private.clone());
        tokio::spawn(async move {
            let listener = TcpListener::bind(public).await.unwrap();
            while let Ok((socket, _)) = listener.accept().await {
                tokio::spawn(board.clone().connect(socket, name.clone(), private.clone()));
            }
        });
        given
    }

    async fn connect(self, mut near: TcpStream, callee: String, address: String) -> io::Result<()> {
        let caller = self.caller(&near).unwrap_or_default();
        let mut far = TcpStream::connect(address).await?;
        [&near, &far].into_iter().try_for_each(|socket| socket.set_nodelay(true))?;
        let ((near_in, near_out), (far_in, far_out)) = (near.split(), far.split());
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
        let (mut cuts, mut buffer) = (self.cuts.subscribe(), vec![0; 64 << 10]);
        loop {
            let count = from.read(&mut buffer).await?;
            cuts.wait_for(|cuts| !cuts.contains(&way)).await.ok();
            if count == 0 {
                return Ok(());
            }
            to.write_all(&buffer[..count]).await?;
        }
    }

    fn caller(&self, socket: &TcpStream) -> Option<String> {
        let [theirs, ours] =
            [socket.peer_addr().ok()?, socket.local_addr().ok()?].map(|it| format!(":{:04X}", it.port()));
        let table = fs::read_to_string("/proc/net/tcp").ok()?;
        let mut rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        let row = rows.find(|row| row[1].ends_with(&theirs) && row[2].ends_with(&ours) && row[9] != "0")?;
        let wanted = format!("socket:[{}]", row[9]);
        let has_it = |id: &AtomicU32| {
            let files =
                fs::read_dir(format!("/proc/{}/fd", id.load(Ordering::Relaxed))).into_iter().flatten();
            files
                .flatten()
                .any(|file| fs::read_link(file.path()).is_ok_and(|target| target.as_os_str() == &*wanted))
        };
        self.ids.lock().iter().find(|(_, id)| has_it(id)).map(|(name, _)| name.clone())
    }
}
