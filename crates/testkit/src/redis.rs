//! A Redis client that never sends a command again unless it was told that the command did not run.

use std::{collections::BTreeMap, io, sync::Arc, time::Duration};

use futures::future::BoxFuture;
use shardwright_host::net::Stream;
use shardwright_placement::keys::slot_of_key;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
    time::{Instant, sleep, timeout},
};

use crate::{guarantee, waiting::PATIENCE};

const REPLY_TIMEOUT: Duration = Duration::from_secs(30);

/// A reply, with the byte that marks its type.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Value {
    /// A status, an error, an integer or a null.
    Line(u8, String),
    Blob(u8, Vec<u8>),
    Items(u8, Vec<Value>),
}

impl Value {
    pub fn error(&self) -> Option<&str> {
        if let Self::Line(b'-', text) = self { Some(text) } else { None }
    }

    pub fn bytes(&self) -> Option<&[u8]> {
        if let Self::Blob(_, bytes) = self { Some(bytes) } else { None }
    }

    pub fn is_ok(&self) -> bool {
        matches!(self, Self::Line(b'+', text) if text == "OK")
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Self::Line(b'*' | b'$' | b'_', _))
    }

    pub fn integer(&self) -> Option<i64> {
        if let Self::Line(b':', text) = self { text.parse().ok() } else { None }
    }

    pub fn items(&self) -> &[Self] {
        if let Self::Items(_, items) = self { items } else { &[] }
    }
}

/// Short, for comparing with: `+OK`, `:3`, `$text`, `$-1`, `*[:1, :2]`.
impl std::fmt::Debug for Value {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Line(marker, text) => write!(f, "{}{text}", *marker as char),
            Self::Blob(marker, bytes) => {
                write!(f, "{}{}", *marker as char, bytes[..bytes.len().min(300)].escape_ascii())
            }
            Self::Items(marker, items) => write!(f, "{}{items:?}", *marker as char),
        }
    }
}

impl PartialEq<&str> for Value {
    fn eq(&self, short: &&str) -> bool {
        format!("{self:?}") == *short
    }
}

pub struct Connection(BufReader<Box<dyn Stream>>);

impl Connection {
    pub fn new(stream: impl Stream) -> Self {
        Self(BufReader::new(Box::new(stream)))
    }

    /// Sends commands in one write.
    pub async fn send<A: AsRef<[u8]>>(&mut self, commands: &[impl AsRef<[A]>]) -> io::Result<()> {
        use io::Write;
        let mut encoded = Vec::with_capacity(256);
        for args in commands.iter().map(AsRef::as_ref) {
            write!(encoded, "*{}\r\n", args.len())?;
            for arg in args.iter().map(AsRef::as_ref) {
                write!(encoded, "${}\r\n", arg.len())?;
                encoded.extend_from_slice(arg);
                encoded.extend_from_slice(b"\r\n");
            }
        }
        self.send_raw(&encoded).await
    }

    pub async fn send_raw(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all(bytes).await
    }

    pub async fn receive(&mut self) -> io::Result<Value> {
        let mut line = Vec::new();
        self.0.read_until(b'\n', &mut line).await?;
        let [marker, text @ .., b'\r', b'\n'] = &line[..] else {
            return Err(io::ErrorKind::UnexpectedEof.into());
        };
        let text = String::from_utf8_lossy(text);
        Ok(match (marker, text.parse::<usize>()) {
            (b'$' | b'=', Ok(length)) => {
                let mut blob = vec![0; length + 2];
                self.0.read_exact(&mut blob).await?;
                blob.truncate(length);
                Value::Blob(*marker, blob)
            }
            (b'*' | b'~' | b'%' | b'>', Ok(count)) => {
                let mut items = Vec::new();
                for _ in 0..if *marker == b'%' { 2 * count } else { count } {
                    items.push(Box::pin(self.receive()).await?);
                }
                Value::Items(*marker, items)
            }
            _ => Value::Line(*marker, text.into_owned()),
        })
    }

    pub async fn call<A: AsRef<[u8]>>(&mut self, args: &[A]) -> io::Result<Value> {
        self.send(&[args]).await?;
        self.receive().await
    }

    /// Runs a command whose arguments are separated by spaces.
    pub async fn run(&mut self, words: &str) -> Value {
        self.call(&words.split(' ').collect::<Vec<_>>()).await.unwrap()
    }
}

/// Opens a connection to an address.
pub type Dial = Arc<dyn Fn(String) -> BoxFuture<'static, io::Result<Connection>> + Send + Sync>;

pub fn dial_tcp() -> Dial {
    Arc::new(|address| {
        Box::pin(async move {
            let socket = TcpStream::connect(address).await?;
            socket.set_nodelay(true)?;
            Ok(Connection::new(socket))
        })
    })
}

/// Follows redirects.
pub struct ClusterClient {
    dial: Dial,
    seeds: Vec<String>,
    /// By slot, divided by 64.
    owners: BTreeMap<u16, String>,
    connections: BTreeMap<String, Connection>,
    pub reply_timeout: Duration,
}

impl ClusterClient {
    pub fn new(dial: Dial, seeds: Vec<String>) -> Self {
        Self {
            dial,
            seeds,
            owners: BTreeMap::new(),
            connections: BTreeMap::new(),
            reply_timeout: REPLY_TIMEOUT,
        }
    }

    /// Another client of the same cluster.
    pub fn fork(&self) -> Self {
        Self::new(self.dial.clone(), self.seeds.clone())
    }

    /// The next command starts from the next seed.
    pub fn forget_routes(&mut self) {
        self.owners.clear();
    }

    /// Runs a command on `key`. Gives `None` if its outcome is unknown, and CLUSTERDOWN if it was not run in time.
    pub async fn try_call<A: AsRef<[u8]>>(&mut self, key: &[u8], args: &[A]) -> Option<Value> {
        self.try_all(key, &[args]).await
    }

    /// The same for several commands, such as those of a transaction. Gives the first error, or else the last reply.
    async fn try_all<A: AsRef<[u8]>>(&mut self, key: &[u8], commands: &[&[A]]) -> Option<Value> {
        let range = slot_of_key(key) / 64;
        let deadline = Instant::now() + self.reply_timeout;
        for hops in 0.. {
            let address = self.owners.remove(&range).unwrap_or_else(|| {
                self.seeds.rotate_left(1);
                self.seeds[0].clone()
            });
            let connection = match self.connections.remove(&address) {
                Some(connection) => Ok(connection),
                None => (self.dial)(address.clone()).await,
            };
            if let Ok(mut connection) = connection {
                let exchange = async {
                    connection.send(commands).await?;
                    let mut reply = connection.receive().await?;
                    for _ in 1..commands.len() {
                        let next = connection.receive().await?;
                        reply = if reply.error().is_some() { reply } else { next };
                    }
                    io::Result::Ok(reply)
                };
                let reply = timeout(self.reply_timeout, exchange).await.ok()?.ok()?;
                self.connections.insert(address.clone(), connection);
                match reply.error().unwrap_or_default().split(' ').collect::<Vec<_>>()[..] {
                    ["MOVED", _, owner] => drop(self.owners.insert(range, owner.to_owned())),
                    ["CLUSTERDOWN", ..] => {}
                    ["UNKNOWN", ..] => return None,
                    _ => {
                        self.owners.insert(range, address);
                        return Some(reply);
                    }
                }
            }
            if Instant::now() >= deadline {
                break;
            }
            if hops >= 3 {
                sleep(Duration::from_millis(20)).await;
            }
        }
        Some(Value::Line(b'-', "CLUSTERDOWN".to_owned()))
    }

    /// Runs a command that is safe to repeat, until it has a reply. Its key is its second word, or its fifth in ONCE.
    pub async fn call<A: AsRef<[u8]>>(&mut self, args: &[A]) -> Value {
        let key = args.get(if args[0].as_ref() == b"ONCE" { 4 } else { 1 }).map_or(&[][..], AsRef::as_ref);
        self.call_on(key, args).await
    }

    /// The same, for a command whose key is anywhere else.
    pub async fn call_on<A: AsRef<[u8]>>(&mut self, key: &[u8], args: &[A]) -> Value {
        self.call_all(key, &[args]).await
    }

    /// The same for several commands. Gives the first error, or else the last reply.
    pub async fn call_all<A: AsRef<[u8]>>(&mut self, key: &[u8], commands: &[&[A]]) -> Value {
        let deadline = Instant::now() + PATIENCE;
        loop {
            match self.try_all(key, commands).await {
                Some(reply) if reply != "-CLUSTERDOWN" => return reply,
                _ => guarantee!(
                    "progress",
                    Instant::now() < deadline,
                    "no reply for key {}",
                    key.escape_ascii()
                ),
            }
        }
    }

    /// [`ClusterClient::call`], with the arguments separated by spaces.
    pub async fn run(&mut self, words: &str) -> Value {
        self.call(&words.split(' ').collect::<Vec<_>>()).await
    }
}
