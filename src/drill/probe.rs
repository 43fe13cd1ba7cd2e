//! Asks the copies for keys, and tells the judge of each 2xx.

use std::{cell::RefCell, convert::Infallible, time::Duration};

use anyhow::{Context, Result, ensure};
use axum::http::{Request, header::HOST};
use bytes::Bytes;
use futures::future::join_all;
use http_body_util::{BodyExt, Empty};
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use shardwright_client::shard_of_key;
use tokio::{
    net::TcpStream,
    time::{Instant, sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::judge::{COPIES, Claim, Judge, SHARDS, Time};
use crate::args::DrillArgs;

const PAUSE: Duration = Duration::from_millis(20);
const PATIENCE: Duration = Duration::from_secs(2);
/// How many connections are kept ready for a copy that is about to wake.
const RESERVED: usize = 16;

/// A request, with `{key}` and `{server}` still in it.
pub struct Template {
    method: String,
    target: String,
    headers: Vec<(String, String)>,
}

impl Template {
    pub fn new(args: &DrillArgs) -> Result<Self> {
        let (scheme, target) = args.probe.trim().split_once("{server}").unwrap_or(("none", ""));
        ensure!(
            ["", "http://"].contains(&&*scheme.to_lowercase())
                && (target.is_empty() || target.starts_with(['/', '?'])),
            "--probe must start with http://{{server}}, which stands for each copy's host and port, as in 'http://{{server}}/count?key={{key}}'"
        );
        let header = |text: &String| {
            let (name, value) = text
                .split_once(':')
                .with_context(|| format!("write --header as 'NAME: VALUE', not {text:?}"))?;
            Ok((name.trim().to_owned(), value.trim().to_owned()))
        };
        let headers: Vec<_> = args.header.iter().map(header).collect::<Result<_>>()?;
        ensure!(
            target.contains("{key}") || headers.iter().any(|(_, value)| value.contains("{key}")),
            "--probe, or a --header, must have {{key}} where your service takes its key"
        );
        let target = format!("/{}", target.strip_prefix('/').unwrap_or(target));
        let template = Self { method: args.method.trim().to_uppercase(), target, headers };
        template.fill("localhost", "key").context("--probe, --header and --method do not make a request")?;
        Ok(template)
    }

    fn fill(&self, server: &str, key: &str) -> Result<Request<Empty<Bytes>>> {
        let fill = |text: &str| text.replace("{key}", key).replace("{server}", server);
        let mut request = Request::builder().method(&*self.method).uri(fill(&self.target));
        for (name, value) in &self.headers {
            request = request.header(name, fill(value));
        }
        let mut request = request.body(Empty::new())?;
        request.headers_mut().entry(HOST).or_insert(server.parse()?);
        Ok(request)
    }
}

/// It is closed when this is dropped.
pub struct Connection {
    sender: SendRequest<Empty<Bytes>>,
    _driver: AbortOnDropHandle<hyper::Result<()>>,
}

pub struct Prober<'a> {
    template: Template,
    servers: [String; COPIES],
    keys: [String; SHARDS],
    began: Instant,
    pub judge: &'a RefCell<Judge>,
    /// What each copy last gave in place of a 2xx.
    pub refusals: RefCell<[String; COPIES]>,
}

impl<'a> Prober<'a> {
    pub fn new(template: Template, servers: [String; COPIES], judge: &'a RefCell<Judge>) -> Self {
        let key_of = |shard| {
            let mut keys = (0..).map(|number| format!("key{number}"));
            keys.find(|key| shard_of_key(key.as_bytes(), SHARDS as u32) as usize == shard).unwrap_or_default()
        };
        Self {
            template,
            servers,
            keys: std::array::from_fn(key_of),
            began: Instant::now(),
            judge,
            refusals: RefCell::default(),
        }
    }

    pub fn now(&self) -> Time {
        self.began.elapsed()
    }

    pub fn key(&self, shard: usize) -> &str {
        &self.keys[shard]
    }

    async fn connect(&self, copy: usize) -> Result<Connection> {
        let socket = TcpStream::connect(&self.servers[copy]).await?;
        socket.set_nodelay(true)?;
        let (sender, driver) = http1::handshake(TokioIo::new(socket)).await?;
        Ok(Connection { sender, _driver: AbortOnDropHandle::new(tokio::spawn(driver)) })
    }

    /// Gives the connection back if it can be used again.
    async fn ask(
        &self,
        copy: usize,
        shard: usize,
        kept: Option<Connection>,
        limit: Duration,
    ) -> Option<Connection> {
        let asking = async {
            let mut connection = match kept.filter(|it| !it.sender.is_closed()) {
                Some(connection) => connection,
                None => self.connect(copy).await?,
            };
            connection.sender.ready().await?;
            let (request, sent) = (self.template.fill(&self.servers[copy], &self.keys[shard])?, self.now());
            let response = connection.sender.send_request(request).await?;
            match response.status() {
                status if status.is_success() => {
                    self.judge.borrow_mut().claim(Claim { copy, shard, sent, answered: self.now() })
                }
                status => self.refusals.borrow_mut()[copy] = status.to_string(),
            }
            let mut body = response.into_body();
            while body.frame().await.transpose()?.is_some() {}
            anyhow::Ok(connection)
        };
        let asked = timeout(limit, asking).await.context("no answer in time").flatten();
        asked.map_err(|error| self.refusals.borrow_mut()[copy] = error.to_string()).ok()
    }

    /// Asks every copy for every shard, over and over.
    pub async fn keep_asking(&self) -> Infallible {
        let lane = async |copy| {
            let mut connection = None;
            for shard in (0..SHARDS).cycle() {
                connection = self.ask(copy, shard, connection, PATIENCE).await;
                sleep(PAUSE).await;
            }
        };
        loop {
            join_all((0..COPIES).map(lane)).await;
        }
    }

    /// Connections that the copy has accepted already. A request on one is the first thing that it sees on waking.
    pub async fn reserve(&self, copy: usize, shard: usize) -> Vec<Connection> {
        // Half are left unused, for a server that closes a connection after one request. It accepts them before the rest.
        let mut reserved = Vec::new();
        for _ in 0..RESERVED / 2 {
            reserved.extend(timeout(PAUSE * 5, self.connect(copy)).await.into_iter().flatten());
            sleep(Duration::from_millis(1)).await;
        }
        let asking = (0..RESERVED / 2).map(|_| self.ask(copy, shard, None, PAUSE * 10));
        reserved.extend(join_all(asking).await.into_iter().flatten());
        reserved
    }

    /// Asks for all of `shards` at once: on the `reserved` connections, and on new ones.
    pub async fn burst(&self, copy: usize, shards: &[usize], reserved: Vec<Connection>, limit: Duration) {
        let connections = reserved.into_iter().map(Some).chain(shards.iter().map(|_| None));
        let questions = shards.iter().cycle().zip(connections);
        join_all(questions.map(|(&shard, kept)| self.ask(copy, shard, kept, limit))).await;
    }
}
