//! A stand-in that does only what any durable, linearizable store must. Its speed is the floor on this machine.
//!
//! It parses nothing and keeps nothing. A write is answered once two of its three logs have synced the request's bytes, and
//! a read once a follower has answered a message that was sent after it came. Requests that come together share a round.

use std::{
    fs::File,
    io::{self, ErrorKind, Read, Write},
    net::{TcpListener, TcpStream},
    os::{
        fd::AsRawFd,
        unix::{fs::FileExt, net::UnixStream},
    },
    path::Path,
    thread,
};

use anyhow::Result;
use mio::{Events, Interest, Poll, Token, unix::SourceFd};
use shardwright_testkit::{Cluster, Process, dial_tcp, eventually, free_address};

use super::{
    Distance, VALUE_BYTES,
    resp::{Primaries, Wait},
};

/// A log is written round and round, so a sync never has to allocate.
const LOG_BYTES: usize = 16 << 20;
/// The tokens below this are the logs. This one is the listener, and those above it are clients.
const LISTENER: usize = 3;

pub struct Bare {
    pub nodes: Vec<Process>,
    pub primary: Primaries,
}

impl Bare {
    pub async fn start(cluster: &Cluster, distance: Distance) -> Result<Self> {
        let (mut nodes, mut followers) = (Vec::new(), Vec::new());
        let addresses = [(); 3].map(|()| free_address());
        for (place, address) in addresses.iter().enumerate() {
            let name = format!("bare{place}");
            let mut command = distance.command(cluster, std::env::current_exe()?);
            command
                .args(["--built", ".", "bare", address, &name])
                .args(followers.iter().filter(|_| place == 2));
            nodes.push(cluster.spawn(&name, command));
            eventually("the stand-in listens", async || dial_tcp()(address.clone()).await.ok()).await;
            followers.push(distance.route_to(address));
        }
        let primary = Primaries { addresses: addresses[2..].into(), places: [0].into(), wait: Wait::Never };
        Ok(Self { nodes, primary })
    }
}

/// Runs one node. The one that is given `followers` leads.
pub fn serve(address: &str, log: &Path, followers: &[String]) -> Result<()> {
    let file = File::create(log)?;
    for offset in (0..LOG_BYTES as u64).step_by(4096) {
        file.write_all_at(&[0; 4096], offset)?;
    }
    file.sync_all()?;
    let listener = TcpListener::bind(address)?;
    if followers.is_empty() {
        for leader in listener.incoming() {
            let leader = leader?;
            leader.set_nodelay(true).and_then(|()| keep_log(&leader, &file)).ok();
        }
    }
    let (own, far) = UnixStream::pair()?;
    thread::spawn(move || keep_log(far, &file));
    let mut logs: Vec<Box<dyn Link>> = Vec::new();
    for follower in followers {
        let stream = TcpStream::connect(follower)?;
        stream.set_nodelay(true).and(stream.set_nonblocking(true))?;
        logs.push(Box::new(stream));
    }
    own.set_nonblocking(true)?;
    logs.push(Box::new(own));
    Ok(lead(&listener, logs)?)
}

trait Link: Read + Write + AsRawFd {}
impl<T: Read + Write + AsRawFd> Link for T {}

/// Each message is a length and its bytes, and is answered with one byte. An empty one is not synced.
fn keep_log(link: impl Read + Write, file: &File) -> io::Result<()> {
    let (mut link, mut entry, mut offset) = (io::BufReader::with_capacity(1 << 16, link), Vec::new(), 0);
    loop {
        let mut length = [0; 4];
        link.read_exact(&mut length)?;
        entry.resize(u32::from_be_bytes(length) as usize, 0);
        link.read_exact(&mut entry)?;
        if !entry.is_empty() {
            file.write_all_at(&entry, offset as u64)?;
            file.sync_data()?;
            offset = (offset + entry.len()) % LOG_BYTES;
        }
        link.get_mut().write_all(&[1])?;
    }
}

/// Clients must send one small request at a time, so that each read of a socket gives one.
fn lead(listener: &TcpListener, mut logs: Vec<Box<dyn Link>>) -> io::Result<()> {
    let (mut poll, mut events) = (Poll::new()?, Events::with_capacity(1024));
    let watch = |poll: &Poll, fd, token| {
        poll.registry().register(&mut SourceFd(&fd), Token(token), Interest::READABLE)
    };
    logs.iter().enumerate().try_for_each(|(place, log)| watch(&poll, log.as_raw_fd(), place))?;
    listener.set_nonblocking(true)?;
    watch(&poll, listener.as_raw_fd(), LISTENER)?;

    let value = format!("${VALUE_BYTES}\r\n{}\r\n", "v".repeat(VALUE_BYTES));
    let (mut clients, mut input) = (Vec::<Option<TcpStream>>::new(), [0; 4096]);
    let (mut entry, mut next_round, mut round) = (vec![0; 4], Vec::new(), Vec::new());
    // For each log, how many messages it has not answered. The round waits until `needed` logs are up to date.
    let (mut unanswered, mut asked, mut needed) = ([0; 3], 0, 0);
    loop {
        poll.poll(&mut events, None)?;
        for event in &events {
            match event.token().0 {
                log @ ..LISTENER => match logs[log].read(&mut input) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                    answers => unanswered[log] -= answers?,
                },
                LISTENER => {
                    while let Ok((client, _)) = listener.accept() {
                        client.set_nodelay(true).and(client.set_nonblocking(true))?;
                        watch(&poll, client.as_raw_fd(), LISTENER + 1 + clients.len())?;
                        clients.push(Some(client));
                    }
                }
                token => {
                    let place = token - LISTENER - 1;
                    match clients[place].as_mut().map(|client| client.read(&mut input)) {
                        Some(Ok(1..)) if input.starts_with(b"*2") => {
                            next_round.push((place, value.as_bytes()))
                        }
                        Some(Ok(count @ 1..)) => {
                            entry.extend_from_slice(&input[..count]);
                            next_round.push((place, b"+OK\r\n"));
                        }
                        Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => {}
                        _ => clients[place] = None,
                    }
                }
            }
        }
        if unanswered[..asked].iter().filter(|&&count| count == 0).count() < needed {
            continue;
        }
        let answered = std::mem::replace(&mut round, std::mem::take(&mut next_round));
        (asked, needed) = match (round.len(), entry.len() - 4) {
            (0, _) => (0, 0),
            (_, 0) => (1, 1),
            _ => (3, 2),
        };
        let length = (entry.len() as u32 - 4).to_be_bytes();
        entry[..4].copy_from_slice(&length);
        for (log, count) in logs.iter_mut().zip(&mut unanswered).take(asked) {
            log.write_all(&entry)?;
            *count += 1;
        }
        entry.truncate(4);
        for (place, reply) in answered {
            clients[place].take_if(|client| client.write_all(reply).is_err());
        }
    }
}
